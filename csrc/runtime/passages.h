// What joining passages that were computed apart needs of the paged cache.
#pragma once

#include "runtime/attention.h"

namespace sapwood {

// Consecutive positions of one sequence.
struct KvRange {
  std::span<const int> page_ids;  // From position 0.
  int start;
};

// Copies `count` tokens' keys and values, and turns the keys to their new positions. `frequencies`
// has RoPE's for each layer, which are zeros for a layer that has no RoPE.
void move_kv(Device& device, const PagedCache& cache, std::span<const KvLayer> layers,
             std::span<const std::vector<float>> frequencies, KvRange source, KvRange target,
             int count);

// Adds one layer's attention weights to the `key_weights` of each chunk that has them.
void weigh_keys(Device& device, const PagedCache& cache, const AttentionLayer& layer,
                const Batch& batch, const float* queries);

}  // namespace sapwood
