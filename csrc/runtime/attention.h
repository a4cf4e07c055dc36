// Threaded attention over the paged cache. Queries that share a span of keys, in one
// sequence or in several, go through it together.
#pragma once

#include <span>
#include <vector>

#include "runtime/batch.h"
#include "runtime/device.h"
#include "runtime/paged_cache.h"

namespace sapwood {

struct AttentionLayer {
  KvLayer kv;
  int group_size;         // Query heads per KV head.
  float scale, soft_cap;  // 0 for no cap.
  int window;             // A token sees this many keys, its own included; 0 for all.
  bool is_bidirectional;  // The window also limits the keys after a token, as in an encoder.
};

class Attention {
 public:
  Attention(Device& device, const PagedCache& cache) : device_(device), cache_(cache) {}

  // `batch` must last until the step ends.
  void begin_step(const Batch& batch, std::span<const Token> tokens);
  void store(const KvLayer& kv, const float* keys, const float* values);
  void attend(const AttentionLayer& layer, const float* queries, float* out);

 private:
  // A token, in an order that puts sequences with the same beginning side by side.
  struct QueryToken {
    int row, position, last_visible;
    const int* page_ids;
    int shared_spans;  // How many of the first spans have the same pages as the token before.
  };
  // Neighbouring query tokens, which one thread takes through their keys together.
  struct Group {
    int first, num_tokens, first_span, end_span;
  };
  class Task;

  void form_groups(const AttentionLayer& layer);

  Device& device_;
  const PagedCache& cache_;
  std::vector<std::vector<QueryToken>> query_tokens_;  // For each of the cache's groups of layers.
  std::vector<Group> groups_;
  Region scratch_, partials_;
};

}  // namespace sapwood
