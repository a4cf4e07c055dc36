// The two thin products of an adapter's term. A token's sums are the same in any company.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/table.h"

namespace sapwood::SAPWOOD_ISA {

template <int kTokens>
void shrink_tile(const float* a, int width, const float* const* inputs, float* const* outs,
                 int first_rank) {
  F32 sums[kTokens][kRankGroup] = {};
  for (size_t i = 0; i < size_t(width); i += kLanes) {
    const float* own = a + i / kMaxLanes * kMaxLanes * kRankGroup + i % kMaxLanes;
    prefetch(a + i * kRankGroup, kPrefetchBytes / 2, kRankGroup * kVectorBytes);
    SAPWOOD_UNROLL for (int t = 0; t < kTokens; ++t) {
      const F32 x = load_up_to(inputs[t] + i, int(width - i));
      SAPWOOD_UNROLL for (int r = 0; r < kRankGroup; ++r) {
        sums[t][r] = mul_add(load<F32>(own + r * kMaxLanes), x, sums[t][r]);
      }
    }
  }
  SAPWOOD_UNROLL for (int t = 0; t < kTokens; ++t) {
    SAPWOOD_UNROLL for (int r = 0; r < kRankGroup; ++r) {
      outs[t][first_rank + r] = sum_lanes<float>(sums[t][r]);
    }
  }
}

inline void shrink(const float* a, int rank, int width, const float* const* inputs, int num_tokens,
                   float* const* outs) {
  constexpr int kTileTokens = kRegisters / 8;
  const size_t padded = (width + kMaxLanes - 1) / kMaxLanes * kMaxLanes;
  for (int r = 0; r < rank; r += kRankGroup) {
    for (int t = 0; t < num_tokens; t += kTileTokens) {
      with_constant<kTileTokens>(num_tokens - t, [&]<int kTokens>() {
        shrink_tile<kTokens>(a + r * padded, width, inputs + t, outs + t, r);
      });
    }
  }
}

inline void expand(const float* b, int rank, const float* shrunk, float* sums) {
  constexpr int kVectors = kPanelRows / kLanes, kRowBytes = kPanelRows * sizeof(float);
  F32 terms[1][kVectors] = {};
  for (int r = 0; r < rank; ++r, b += kPanelRows) {
    prefetch<kToL2>(b, rank * kRowBytes, kRowBytes);  // The next panel's.
    add_outer_product(
        terms, [&](int v) { return load<F32>(b + v * kLanes); }, [&](int) { return shrunk[r]; });
  }
  SAPWOOD_UNROLL for (int v = 0; v < kVectors; ++v) {
    store(sums + v * kLanes, load<F32>(sums + v * kLanes) + terms[0][v]);
  }
}

}  // namespace sapwood::SAPWOOD_ISA
