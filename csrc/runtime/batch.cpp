#include "runtime/batch.h"

#include <algorithm>

#include "runtime/paged_cache.h"

namespace sapwood {
namespace {

void check_tables(const Chunk& chunk, const PagedCache& cache) {
  const size_t end = size_t(chunk.start) + chunk.token_ids.size();
  require(chunk.window_page_ids.size() + 1 == size_t(cache.num_groups()),
          "a chunk needs a page table for each group of window layers");
  for (int group = 0; group < cache.num_groups(); ++group) {
    const std::span<const int> table = chunk.table(group);
    require(chunk.start >= 0 && end <= table.size() * kPageTokens,
            "a chunk lies outside its pages");
    const size_t first_key = group > 0 ? std::max(0, chunk.start - cache.window(group) + 1) : 0;
    for (size_t i = 0; i < table.size(); ++i) {
      const bool is_unseen = group > 0 && (i < first_key / kPageTokens || i * kPageTokens >= end);
      require(cache.has_page(table[i]) || (is_unseen && table[i] == -1),
              "a chunk names a page outside the cache");
    }
  }
}

void check_states(const Chunk& chunk, const PagedCache& cache) {
  const auto check_state = [&](std::span<const int> page_ids) {
    require(page_ids.size() == size_t(cache.state_pages()),
            "a state has the wrong number of pages");
    for (int id : page_ids) require(cache.has_page(id), "a state names a page outside the cache");
  };
  if (!chunk.state_in.empty()) check_state(chunk.state_in);
  require(
      chunk.num_replayed >= 0 && chunk.num_replayed <= (chunk.state_in.empty() ? 0 : kMaxPending),
      "a chunk replays more tokens than its state can hold");
  int position = chunk.start;
  for (const StateOut& state : chunk.state_out) {
    require(state.position >= position && state.position - chunk.start <= chunk.num_tokens(),
            "a state's position is out of order or outside its chunk");
    check_state(state.page_ids);
    position = state.position;
  }
  require(chunk.state_out.empty() || chunk.num_tokens() - (position - chunk.start) <= kMaxPending,
          "a chunk leaves more tokens pending than its state can hold");
}

// Chunks run side by side, so none may write a state's page that any reads or writes.
void check_no_aliases(const Batch& batch, const PagedCache& cache) {
  std::vector<bool> is_used(cache.num_pages());
  for (const Chunk& chunk : batch) {
    for (int id : chunk.state_in) is_used[id] = true;
  }
  for (const Chunk& chunk : batch) {
    for (const StateOut& state : chunk.state_out) {
      for (int id : state.page_ids) {
        require(!is_used[id], "a state would overwrite another state of the same step");
        is_used[id] = true;
      }
    }
  }
}

}  // namespace

void check_pages(const Batch& batch, const PagedCache& cache) {
  for (const Chunk& chunk : batch) {
    check_tables(chunk, cache);
    check_states(chunk, cache);
  }
  if (cache.state_pages() > 0) check_no_aliases(batch, cache);
}

}  // namespace sapwood
