// Attention over one span of the FP16 cache, for prefill and decode alike.
//
// A lane is a key while scoring and a dimension while weighing values, so every sum grows in one
// order whichever queries share a tile.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/table.h"

namespace sapwood::SAPWOOD_ISA {

// Saturates, since an infinity in the cache would turn every later token into NaN.
SAPWOOD_INLINE void store_saturated(uint16_t* target, F32 value) {
  store_halves(target, min(splat(65504), max(splat(-65504), value)));
}

inline void store_kv(const float* key, const float* value, int dim, int padded_dim, int slot,
                     uint16_t* page) {
  for (int d = 0; d < dim; d += kLanes) {
    uint16_t halves[kLanes];
    store_saturated(halves, load_up_to(key + d, dim - d));
    for (int i = 0; i < min(kLanes, dim - d); ++i) page[(d + i) * kPageTokens + slot] = halves[i];
  }
  uint16_t* row = page + dim * kPageTokens + slot * padded_dim;
  for (int d = 0; d < padded_dim; d += kLanes) {
    store_saturated(row + d, d < dim ? load_up_to(value + d, dim - d) : F32{});
  }
}

constexpr int kTileQueries = 6;

template <int kQueries>
class QueryTile {
 public:
  QueryTile(const Span& span, int first) : span_(span), first_(first) {
    for (int q = first; q < first + kQueries; ++q) {
      begin_ = min(begin_, span.begins[q]);
      end_ = max(end_, span.ends[q]);
    }
  }

  __attribute__((noinline)) void attend() {
    int key = begin_ / kLanes * kLanes;
    for (; key + (kWide - 1) * kLanes < end_; key += kWide * kLanes) score<kWide>(key);
    for (; key < end_; key += kLanes) score<1>(key);
    for (int q = 0; q < kQueries; ++q) exponentiate(q);
    int d = 0;
    for (; d + kWide * kLanes <= span_.padded_dim; d += kWide * kLanes) weigh<kWide>(d);
    for (; d < span_.padded_dim; d += kLanes) weigh<1>(d);
  }

 private:
  static constexpr int kWide = 4 * kQueries <= kRegisters * 3 / 4 ? 4 : 2;

  float* partial(int q) const {
    return span_.partials + (first_ + q) * (span_.padded_dim + kMaxLanes);
  }

  template <int kVectors>
  SAPWOOD_INLINE void score(int first_key) {
    const int dim = span_.dim;
    const float* queries = span_.queries + first_ * dim;
    const uint16_t* keys[kVectors];
    SAPWOOD_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int key = first_key + v * kLanes;
      keys[v] = span_.pages[key / kPageTokens] + key % kPageTokens;
    }
    F32 sums[kQueries][kVectors] = {};
    for (size_t d = 0; d < size_t(dim); ++d) {
      add_outer_product(
          sums, [&](int v) { return load_halves(keys[v] + d * kPageTokens); },
          [&](int q) { return queries[q * size_t(dim) + d]; });
    }
    SAPWOOD_UNROLL for (int q = 0; q < kQueries; ++q) {
      SAPWOOD_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(scores_[q] + first_key + v * kLanes, sums[q][v]);
      }
    }
  }

  // Keys that a query must not see are selected away: their slots may hold anything.
  SAPWOOD_INLINE void exponentiate(int q) {
    const int begin = span_.begins[first_ + q], end = span_.ends[first_ + q];
    const int first_key = begin_ / kLanes * kLanes;
    float* scores = scores_[q];
    F32 largest = splat(-kInfinity);
    for (int key = first_key; key < end_; key += kLanes) {
      F32 score = load<F32>(scores + key);
      if (key < begin || key + kLanes > end) {
        const auto seen = U32(lane_ids() + (key - begin)) < uint32_t(end - begin);
        store(scores + key, score = seen ? score : splat(-kInfinity));
      }
      largest = max(largest, score);
    }
    const float top = max_lanes<float>(largest);
    F32 sums{};
    for (int key = first_key; key < end_; key += kLanes) {
      const F32 weights = exp2(load<F32>(scores + key) - top);
      store(scores + key, weights);
      sums += weights;
    }
    store(partial(q) + span_.padded_dim, PartialTail{top, sum_lanes<float>(sums)});
  }

  // Reads only values that some query of the tile sees, so never an unwritten slot.
  template <int kVectors>
  SAPWOOD_INLINE void weigh(int first_dim) {
    const int padded_dim = span_.padded_dim;
    F32 sums[kQueries][kVectors] = {};
    for (size_t key = begin_; key < size_t(end_);) {
      const uint16_t* values = span_.pages[key / kPageTokens] + span_.dim * kPageTokens +
                               key % kPageTokens * padded_dim + first_dim;
      const size_t page_end = min<size_t>(end_, (key / kPageTokens + 1) * kPageTokens);
      for (; key < page_end; ++key, values += padded_dim) {
        add_outer_product(
            sums, [&](int v) { return load_halves(values + v * kLanes); },
            [&](int q) { return scores_[q][key]; });
      }
    }
    SAPWOOD_UNROLL for (int q = 0; q < kQueries; ++q) {
      SAPWOOD_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(partial(q) + first_dim + v * kLanes, sums[q][v]);
      }
    }
  }

  const Span& span_;
  const int first_;
  int begin_ = kSpanTokens, end_ = 0;  // The keys that any of the queries sees.
  alignas(kVectorBytes) float scores_[kQueries][kSpanTokens];
};

inline void attend(const Span& span) {
  const int num_tiles = (span.num_queries + kTileQueries - 1) / kTileQueries;
  for (int tile = 0; tile < num_tiles; ++tile) {
    const int first = tile * span.num_queries / num_tiles;
    const int end = (tile + 1) * span.num_queries / num_tiles;
    with_constant<kTileQueries>(end - first,
                                [&]<int kQueries>() { QueryTile<kQueries>(span, first).attend(); });
  }
}

inline void fold(float* total, const float* partial, int padded_dim) {
  const auto left = load<PartialTail>(total + padded_dim);
  const auto right = load<PartialTail>(partial + padded_dim);
  const float top = max(left.max, right.max);
  const F32 a = exp2(splat(left.max - top)), b = exp2(splat(right.max - top));
  for (int d = 0; d < padded_dim; d += kLanes) {
    store(total + d, mul_add(load<F32>(total + d), a, load<F32>(partial + d) * b));
  }
  store(total + padded_dim, PartialTail{top, left.sum * a[0] + right.sum * b[0]});
}

}  // namespace sapwood::SAPWOOD_ISA
