#include "runtime/passages.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numbers>

namespace sapwood {
namespace {

// A task adds up this many queries' weights in 32 bits.
constexpr int kWeighingTaskQueries = 4 * kWeighedQueries;

void check_range(const PagedCache& cache, KvRange range, int count) {
  require(range.start >= 0 && count >= 0 &&
              size_t(range.start) + count <= range.page_ids.size() * kPageTokens &&
              std::ranges::all_of(range.page_ids, [&](int id) { return cache.has_page(id); }),
          "a move lies outside its pages");
}

void weigh_chunk(Device& device, const PagedCache& cache, const AttentionLayer& layer,
                 const Chunk& chunk, const float* queries) {
  const KvLayer& kv = layer.kv;
  const int group_size = layer.num_query_heads / kv.num_heads;
  const int num_keys = chunk.start + chunk.num_tokens(), row = round_up(num_keys, kPageTokens);
  const int num_queries = chunk.num_tokens() * group_size;
  const int head_tasks = ceil_div(num_queries, kWeighingTaskQueries);
  std::mutex adding;
  device.pool.run(kv.num_heads * head_tasks, [&](int task, int) {
    const int head = task / head_tasks, first = task % head_tasks * kWeighingTaskQueries;
    const int end = std::min(num_queries, first + kWeighingTaskQueries);
    std::vector<const uint8_t*> pages(row / kPageTokens);
    for (size_t i = 0; i < pages.size(); ++i) pages[i] = cache.head(chunk.page_ids[i], kv, head);
    std::vector<float> scores(size_t(kWeighedQueries) * row);
    std::vector<uint32_t> weights(row);
    KeyWeighing job{pages.data(), kv.dims,       layer.scale * std::numbers::log2e_v<float>,
                    size_t(row),  scores.data(), weights.data()};
    for (int at = first; at < end; at += kWeighedQueries) {
      job.num_queries = std::min(kWeighedQueries, end - at);
      for (int q = 0; q < kWeighedQueries; ++q) {
        const int query = std::min(at + q, end - 1), token = query / group_size;
        const size_t index = size_t(token * kv.num_heads + head) * group_size + query % group_size;
        job.queries[q] = queries + index * kv.dims.key;
        job.ends[q] = chunk.start + token + 1;
      }
      cache.format.weigh_keys(job);
    }
    const std::lock_guard lock(adding);
    for (int key = 0; key < num_keys; ++key) chunk.key_weights[key] += weights[key];
  });
}

}  // namespace

void move_kv(Device& device, const PagedCache& cache, std::span<const KvLayer> layers,
             std::span<const std::vector<float>> frequencies, KvRange source, KvRange target,
             int count) {
  check_range(cache, source, count), check_range(cache, target, count);
  require(cache.num_groups() == 1 && frequencies.size() == layers.size(),
          "a move needs frequencies for each layer, and no window groups");
  std::vector<std::vector<float>> turns;  // For each layer, its cosines and then its sines.
  std::vector<std::pair<int, int>> heads;
  for (size_t i = 0; i < layers.size(); ++i) {
    const size_t half = frequencies[i].size();
    require(2 * half == size_t(layers[i].dims.key), "a move needs a frequency for each pair");
    std::vector<float>& turn = turns.emplace_back(4 * half);
    for (size_t j = 0; j < half; ++j) {
      const double angle = double(target.start - source.start) * frequencies[i][j];
      turn[j] = turn[half + j] = float(std::cos(angle));
      turn[2 * half + j] = -(turn[3 * half + j] = float(std::sin(angle)));
    }
    for (int head = 0; head < layers[i].num_heads; ++head) heads.emplace_back(int(i), head);
  }
  // Each run of tokens lies within one page of the source and one of the target.
  std::vector<int> ends{0};
  while (ends.back() < count) {
    const auto room = [&](KvRange x) {
      return kPageTokens - (x.start + ends.back()) % kPageTokens;
    };
    ends.push_back(std::min(count, ends.back() + std::min(room(source), room(target))));
  }
  device.pool.run(int(heads.size()), [&](int item, int) {
    const auto [index, head] = heads[item];
    const KvLayer& kv = layers[index];
    for (size_t run = 1; run < ends.size(); ++run) {
      const int from = source.start + ends[run - 1], to = target.start + ends[run - 1];
      cache.format.move({cache.head(source.page_ids[from / kPageTokens], kv, head),
                         cache.head(target.page_ids[to / kPageTokens], kv, head),
                         from % kPageTokens, to % kPageTokens, ends[run] - ends[run - 1], kv.dims,
                         turns[index].data(), turns[index].data() + kv.dims.key});
    }
  });
}

void weigh_keys(Device& device, const PagedCache& cache, const AttentionLayer& layer,
                const Batch& batch, const float* queries) {
  for (const Chunk& chunk : batch) {
    if (!chunk.key_weights.empty()) weigh_chunk(device, cache, layer, chunk, queries);
    queries += size_t(chunk.num_tokens()) * layer.num_query_heads * layer.kv.dims.key;
  }
}

}  // namespace sapwood
