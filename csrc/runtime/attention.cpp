#include "runtime/attention.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace sapwood {
namespace {

// A group has about this many queries for each KV head, and more only if one token does.
constexpr int kGroupQueries = 48;
// With fewer tasks than this for each thread, spans are shared out too.
constexpr int kMinTasksPerThread = 4;

int first_key(const AttentionLayer& layer, int position) {
  return layer.window > 0 ? std::max(0, position - layer.window + 1) : 0;
}

int group_tokens(const AttentionLayer& layer) {
  return std::max(1, kGroupQueries / layer.group_size);
}

}  // namespace

// One group's queries for one KV head, in a thread's scratch memory.
class Attention::Task {
 public:
  static size_t record_floats(const AttentionLayer& layer) {
    return layer.kv.padded_dim + kMaxLanes;
  }
  static size_t scratch_floats(const AttentionLayer& layer) {
    return group_tokens(layer) * layer.group_size * 4 * record_floats(layer);
  }

  Task(const Attention& owner, const AttentionLayer& layer, std::span<const Token> tokens,
       int index, int thread)
      : group(owner.groups_[index % owner.groups_.size()]),
        owner_(owner),
        layer_(layer),
        tokens_(tokens.subspan(group.first_row, group.num_tokens)),
        head_(int(index / owner.groups_.size())),
        num_queries_(group.num_tokens * layer.group_size),
        record_(record_floats(layer)),
        totals_(owner.scratch_.data<float>() + thread * scratch_floats(layer)),
        partials_(totals_ + num_queries_ * record_),
        queries_(partials_ + num_queries_ * record_),
        bounds_(reinterpret_cast<int*>(queries_ + num_queries_ * record_)) {}

  void load_queries(const float* queries) {
    const float scale = layer_.scale * std::numbers::log2e_v<float>;
    const int width = layer_.group_size * layer_.kv.dim;
    for (int t = 0; t < group.num_tokens; ++t) {
      const float* source = queries + row_offset(t);
      for (int i = 0; i < width; ++i) queries_[t * width + i] = source[i] * scale;
    }
  }

  // Writes a record for each query that sees some of the span.
  void attend(int span_index, float* partials) {
    const KvLayer& kv = layer_.kv;
    const auto [first, end] = queries_seeing(span_index);
    const int base = span_index * kSpanTokens;
    int *begins = bounds_, *ends = bounds_ + num_queries_;
    for (int q = first; q < end; ++q) {
      const int position = tokens_[q / layer_.group_size].position;
      begins[q] = std::max(0, first_key(layer_, position) - base);
      ends[q] = std::min(kSpanTokens, position + 1 - base);
    }
    Span span{.pages = {},
              .dim = kv.dim,
              .padded_dim = kv.padded_dim,
              .num_queries = end - first,
              .queries = queries_ + first * kv.dim,
              .begins = begins + first,
              .ends = ends + first,
              .partials = partials + first * record_};
    const int* page_ids = tokens_[0].page_ids + span_index * kSpanPages;
    for (int i = 0; i < ceil_div(ends[end - 1], kPageTokens); ++i) {
      span.pages[i] = owner_.cache_.head(page_ids[i], kv, head_);
    }
    owner_.device_.kernels.attend(span);
  }

  const float* attend(int span_index) {
    attend(span_index, partials_);
    return partials_;
  }

  // Folds the spans from the left. records(span_index) supplies each one's partial results.
  template <class Records>
  void finish(const Records& records, float* out) {
    const int dim = layer_.kv.dim, padded_dim = layer_.kv.padded_dim;
    std::fill_n(totals_, num_queries_ * record_, 0.0f);
    for (int q = 0; q < num_queries_; ++q) totals_[q * record_ + padded_dim] = -INFINITY;
    for (int span_index = group.first_span; span_index < group.end_span; ++span_index) {
      const float* partials = records(span_index);
      const auto [first, end] = queries_seeing(span_index);
      for (int q = first; q < end; ++q) {
        owner_.device_.kernels.fold(totals_ + q * record_, partials + q * record_, padded_dim);
      }
    }
    for (int q = 0; q < num_queries_; ++q) {
      const float* total = totals_ + q * record_;
      const float inverse = 1 / total[padded_dim + 1];
      float* target = out + row_offset(q / layer_.group_size) + q % layer_.group_size * dim;
      for (int d = 0; d < dim; ++d) target[d] = total[d] * inverse;
    }
  }

  const Group& group;

 private:
  size_t row_offset(int t) const {
    const size_t head = size_t(group.first_row + t) * layer_.kv.num_heads + head_;
    return head * layer_.group_size * layer_.kv.dim;
  }

  std::pair<int, int> queries_seeing(int span_index) const {
    const int base = span_index * kSpanTokens;
    int first = std::max(0, base - tokens_[0].position), end = group.num_tokens;
    while (first_key(layer_, tokens_[end - 1].position) >= base + kSpanTokens) --end;
    return {first * layer_.group_size, end * layer_.group_size};
  }

  const Attention& owner_;
  const AttentionLayer& layer_;
  const std::span<const Token> tokens_;
  const int head_, num_queries_;
  const size_t record_;
  float *const totals_, *const partials_, *const queries_;
  int* const bounds_;
};

void Attention::store(const KvLayer& kv, std::span<const Token> tokens, const float* keys,
                      const float* values) {
  device_.for_rows(int(tokens.size()), [&](int row) {
    const Token& token = tokens[row];
    const int page_id = token.page_ids[token.position / kPageTokens];
    for (int head = 0; head < kv.num_heads; ++head) {
      const size_t at = (size_t(row) * kv.num_heads + head) * kv.dim;
      device_.kernels.store_kv(keys + at, values + at, kv.dim, kv.padded_dim,
                               token.position % kPageTokens, cache_.head(page_id, kv, head));
    }
  });
}

void Attention::form_groups(const AttentionLayer& layer, std::span<const Token> tokens) {
  groups_.clear();
  for (int row = 0; row < int(tokens.size()); ++row) {
    const Token& token = tokens[row];
    if (row == 0 || token.page_ids != tokens[row - 1].page_ids ||
        groups_.back().num_tokens == group_tokens(layer)) {
      groups_.push_back({row, 0, first_key(layer, token.position) / kSpanTokens, 0});
    }
    ++groups_.back().num_tokens;
    groups_.back().end_span = token.position / kSpanTokens + 1;
  }
}

// Tasks are ordered by head, so that a thread finds a shared prefix's keys still in its cache.
void Attention::attend(const AttentionLayer& layer, std::span<const Token> tokens,
                       const float* queries, float* out) {
  Pool& pool = device_.pool;
  form_groups(layer, tokens);
  scratch_.reserve<float>(pool.num_threads() * Task::scratch_floats(layer));
  const int num_tasks = int(groups_.size()) * layer.kv.num_heads;
  int most_spans = 0, most_tokens = 0;
  for (const Group& group : groups_) {
    most_spans = std::max(most_spans, group.end_span - group.first_span);
    most_tokens = std::max(most_tokens, group.num_tokens);
  }

  if (most_spans <= 1 || num_tasks >= kMinTasksPerThread * pool.num_threads()) {
    pool.run(num_tasks, [&](int index, int thread) {
      Task task(*this, layer, tokens, index, thread);
      task.load_queries(queries);
      task.finish([&](int span_index) { return task.attend(span_index); }, out);
    });
    return;
  }

  const size_t span_floats = most_tokens * layer.group_size * Task::record_floats(layer);
  float* partials = partials_.reserve<float>(size_t(num_tasks) * most_spans * span_floats);
  pool.run(num_tasks * most_spans, [&](int item, int thread) {
    Task task(*this, layer, tokens, item / most_spans, thread);
    const int span_index = task.group.first_span + item % most_spans;
    if (span_index >= task.group.end_span) return;
    task.load_queries(queries);
    task.attend(span_index, partials + item * span_floats);
  });
  pool.run(num_tasks, [&](int index, int thread) {
    Task task(*this, layer, tokens, index, thread);
    const float* own = partials + size_t(index) * most_spans * span_floats;
    const int first = task.group.first_span;
    task.finish([&](int span_index) { return own + (span_index - first) * span_floats; }, out);
  });
}

}  // namespace sapwood
