// Threaded causal attention over the paged cache.
#pragma once

#include <span>
#include <vector>

#include "runtime/batch.h"
#include "runtime/device.h"
#include "runtime/kv_cache.h"

namespace sapwood {

struct AttentionLayer {
  KvLayer kv;
  int group_size;  // Query heads per KV head.
  float scale;
  int window;  // A token sees this many keys, its own included; 0 for all.
};

class Attention {
 public:
  Attention(Device& device, const KvCache& cache) : device_(device), cache_(cache) {}

  void store(const KvLayer& kv, std::span<const Token> tokens, const float* keys,
             const float* values);
  void attend(const AttentionLayer& layer, std::span<const Token> tokens, const float* queries,
              float* out);

 private:
  // Consecutive tokens of one sequence, whose queries go through the keys together.
  struct Group {
    int first_row, num_tokens, first_span, end_span;
  };
  class Task;

  void form_groups(const AttentionLayer& layer, std::span<const Token> tokens);

  Device& device_;
  const KvCache& cache_;
  std::vector<Group> groups_;
  Region scratch_, partials_;
};

}  // namespace sapwood
