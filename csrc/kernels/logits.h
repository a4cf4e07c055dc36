// Passes over a vocabulary-sized row, from which the sampler is built.
#pragma once

#include "simd/vector.h"

namespace sapwood::SAPWOOD_ISA {

inline float maximum(const float* x, int count) {
  F32 largest = splat(-kInfinity);
  I32 magnitudes{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = load_up_to(x + i, count - i, -kInfinity);
    largest = max(largest, value);
    magnitudes = max(magnitudes, I32(value) & 0x7fffffff);
  }
  const bool has_nan = max_lanes<int32_t>(magnitudes) > 0x7f800000;
  return has_nan ? __builtin_nanf("") : max_lanes<float>(largest);
}

// The first index from `begin` whose value is above `floor`, or else `count`.
inline int find_above(const float* x, int begin, int count, float floor) {
  int i = begin;
  while (i + kLanes <= count && !any_greater(load<F32>(x + i), splat(floor))) i += kLanes;
  while (i < count && !(x[i] > floor)) ++i;
  return i;
}

inline int count_above(const float* x, int count, float floor) {
  I32 counts{};
  for (int i = 0; i < count; i += kLanes) counts -= load_up_to(x + i, count - i, floor) > floor;
  return sum_lanes<int32_t>(counts);
}

// Sets each value whose bit is clear to minus infinity.
inline void keep_allowed(float* x, int count, const uint8_t* bits) {
  const I32 own_bit = (I32{} + 1) << lane_ids();
  for (int i = 0; i < count; i += kLanes) {
    int32_t word = bits[i / 8] >> i % 8;
    if (kLanes > 8 && i + 8 < count) word |= bits[i / 8 + 1] << 8;
    const F32 value = load_up_to(x + i, count - i);
    store_up_to(x + i, count - i, (own_bit & word) != 0 ? value : splat(-kInfinity));
  }
}

// Sums in short runs: one long FP32 sum would lose the many small terms behind a large one.
inline float sum_above(const float* x, int count, float floor) {
  constexpr int kRun = 32 * kLanes;
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    F32 sums{};
    for (int i = first; i < min(first + kRun, count); i += kLanes) {
      const F32 value = load_up_to(x + i, count - i);
      sums += value > floor ? value : F32{};
    }
    total += sum_lanes<float>(sums);
  }
  return float(total);
}

// out = e^((x - shift) * scale), for x <= shift.
inline void exponentiate(const float* x, int count, float shift, float scale, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const F32 value = load_up_to(x + i, count - i, shift);
    store_up_to(out + i, count - i, exp2((value - shift) * (scale * kLog2E)));
  }
}

SAPWOOD_INLINE U32 scramble(U32 x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// Gumbel-max among weights above `floor`, in its equivalent form: the largest weight / E wins,
// where E = -log(1 - u) and u is a uniform hash of the key and the index. As E >= u, nearly every
// entry is ruled out without taking a logarithm.
inline int gumbel_max(const float* weights, int count, float floor, uint64_t noise_key) {
  int winner = -1;
  float best = 0;
  for (int i = 0; i < count; i += kLanes) {
    const F32 weight = load_up_to(weights + i, count - i);
    if (!any_greater(weight, splat(floor))) continue;
    const U32 ids = U32(lane_ids() + i);
    const U32 hash = scramble(scramble(ids ^ uint32_t(noise_key)) + uint32_t(noise_key >> 32));
    const F32 uniform = min((to_float(I32(hash >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    if (!any_greater(weight, max(uniform * best, splat(floor)))) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(weight[lane] > floor)) continue;
      const float score = weight[lane] / -__builtin_log1pf(-uniform[lane]);
      if (score > best) {
        best = score;
        winner = i + lane;
      }
    }
  }
  return winner;
}

}  // namespace sapwood::SAPWOOD_ISA
