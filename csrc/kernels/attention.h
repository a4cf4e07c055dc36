// Attention over one span of the cache, for prefill and decode alike.
//
// A lane is a key while scoring and a dimension while weighing values, so every sum grows in one
// order whichever queries share a tile.
#pragma once

#include "kernels/kv_formats.h"
#include "kernels/passages.h"
#include "kernels/prefetch.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kTileQueries = 6;

// Applies an 8-bit cache's scales for a vector of keys (which = 0) or values (1).
template <class Kv>
SAPWOOD_INLINE F32 scaled(const KeySpan& span, F32 x, size_t key, int which) {
  if constexpr (!Kv::kIsScaled) return x;
  const size_t at = scale_offset<typename Kv::Element>(span.dims, which, key % kPageTokens);
  return x * load<F32>(span.pages[key / kPageTokens] + at);
}

// Takes kQueries queries through one span of keys, with their sums in registers.
// These gained nothing on Zen 3: widening the cache once for all tiles, unrolling, interleaving
// exponentials.
template <class Kv, int kQueries>
class QueryTile {
  using Element = typename Kv::Element;

 public:
  // Each of a span's tiles fetches its share of the next pages, keys as it scores and values as it
  // weighs, so that memory is busy throughout.
  QueryTile(const KeySpan& span, int first, int index, int num_tiles)
      : span_(span),
        first_(first),
        fetch_step_(kDimensionBytes / num_tiles),
        fetch_start_(index * fetch_step_) {
    for (int q = first; q < first + kQueries; ++q) {
      begin_ = min(begin_, span.begins[q]);
      end_ = max(end_, span.ends[q]);
    }
  }

  __attribute__((noinline)) void attend() {
    int key = begin_ / kLanes * kLanes;
    for (; key + (kWide - 1) * kLanes < end_; key += kWide * kLanes) score<kWide>(key);
    for (; key < end_; key += kLanes) score<1>(key);
    if (span_.value_queries) score_values();
    if (span_.soft_cap > 0) adjust([&](F32 x, int, int) { return soft_cap(x, span_.soft_cap); });
    if (span_.biases) {
      adjust([&](F32 x, int q, int at) { return x + load<F32>(span_.biases[first_ + q] + at); });
    }
    hide_unseen();
    exponentiate();
    int d = 0;
    for (; d + kWide * kLanes <= span_.dims.padded; d += kWide * kLanes) weigh<kWide>(d);
    for (; d + 2 * kLanes <= span_.dims.padded; d += 2 * kLanes) weigh<2>(d);
    for (; d < span_.dims.padded; d += kLanes) weigh<1>(d);
  }

 private:
  static constexpr int kWide = 4 * kQueries <= kRegisters * 3 / 4 ? 4 : 2;
  static constexpr size_t kDimensionBytes =
      kPageTokens * sizeof(Element);  // One dimension of a page.

  float* partial(int q) const {
    return span_.partials + (first_ + q) * (span_.dims.padded + kMaxLanes);
  }

  const Element* page(size_t key) const {
    return reinterpret_cast<const Element*>(span_.pages[key / kPageTokens]);
  }

  const Element* value(size_t key) const {
    return page(key) + span_.dims.key * kPageTokens + key % kPageTokens * span_.dims.padded;
  }

  template <int kVectors>
  SAPWOOD_INLINE void score(int first_key) {
    constexpr int kPages = (kVectors * kLanes + kPageTokens - 1) / kPageTokens;
    const size_t dim = span_.dims.key;
    const float* queries = span_.queries + first_ * dim;
    const uint8_t* const* next = span_.next_pages + first_key / kPageTokens;
    const Element* keys[kVectors];
    SAPWOOD_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int key = first_key + v * kLanes;
      keys[v] = page(key) + key % kPageTokens;
    }
    F32 sums[kQueries][kVectors] = {};
    for (size_t d = 0, at = fetch_start_ * dim; d < dim; ++d, at += fetch_step_) {
      SAPWOOD_UNROLL for (int i = 0; i < kPages; ++i) prefetch<kToL2>(next[i], at, 1);
      add_outer_product(
          sums, [&](int v) { return Kv::load(keys[v] + d * kPageTokens); },
          [&](int q) { return queries[q * dim + d]; });
    }
    SAPWOOD_UNROLL for (int q = 0; q < kQueries; ++q) {
      SAPWOOD_UNROLL for (int v = 0; v < kVectors; ++v) {
        const int key = first_key + v * kLanes;
        store(scores_[q] + key, scaled<Kv>(span_, sums[q][v], key, 0));
      }
    }
  }

  // Adds each value query's products with the values. A value's dimensions lie side by side, so
  // here a lane is a dimension, and each product ends by adding its lanes up as a fixed tree.
  __attribute__((noinline)) void score_values() {
    const size_t dim = span_.dims.padded;
    const float* queries = span_.value_queries + first_ * dim;
    for (int first_key = begin_ / kLanes * kLanes; first_key < end_; first_key += kLanes) {
      F32 lanes[kQueries][kLanes];
      for (int i = 0; i < kLanes; i += kWide) {
        const Element* values = value(first_key + i);
        F32 sums[kQueries][kWide] = {};
        for (size_t d = 0; d < dim; d += kLanes) {
          F32 parts[kWide];
          SAPWOOD_UNROLL for (int k = 0; k < kWide; ++k) parts[k] = Kv::load(values + k * dim + d);
          SAPWOOD_UNROLL for (int q = 0; q < kQueries; ++q) {
            const F32 query = load<F32>(queries + q * dim + d);
            SAPWOOD_UNROLL for (int k = 0; k < kWide; ++k) {
              sums[q][k] = mul_add(parts[k], query, sums[q][k]);
            }
          }
        }
        SAPWOOD_UNROLL for (int q = 0; q < kQueries; ++q) {
          SAPWOOD_UNROLL for (int k = 0; k < kWide; ++k) lanes[q][i + k] = sums[q][k];
        }
      }
      for (int q = 0; q < kQueries; ++q) {
        const F32 products = F32(reduce_each([&](int k) { return I32(lanes[q][k]); },
                                             [](I32 a, I32 b) { return I32(F32(a) + F32(b)); }));
        float* scores = scores_[q] + first_key;
        store(scores, load<F32>(scores) + scaled<Kv>(span_, products, first_key, 1));
      }
    }
  }

  // Replaces each vector of scores by change(scores, query, first key).
  template <class Change>
  SAPWOOD_INLINE void adjust(Change change) {
    for (int q = 0; q < kQueries; ++q) {
      for (int key = begin_ / kLanes * kLanes; key < end_; key += kLanes) {
        store(scores_[q] + key, change(load<F32>(scores_[q] + key), q, key));
      }
    }
  }

  // Keys that a query must not see are overwritten: their slots may hold anything.
  SAPWOOD_INLINE void hide_unseen() {
    const int first_key = begin_ / kLanes * kLanes, end_key = (end_ + kLanes - 1) / kLanes * kLanes;
    for (int q = 0; q < kQueries; ++q) {
      for (int key = first_key; key < span_.begins[first_ + q]; ++key) scores_[q][key] = -kInfinity;
      for (int key = span_.ends[first_ + q]; key < end_key; ++key) scores_[q][key] = -kInfinity;
    }
  }

  SAPWOOD_INLINE void exponentiate() {
    const int first_key = begin_ / kLanes * kLanes, end_key = end_;
    F32 tops[kQueries];
    SAPWOOD_UNROLL for (int q = 0; q < kQueries; ++q) tops[q] = splat(-kInfinity);
    for (int key = first_key; key < end_key; key += kLanes) {
      SAPWOOD_UNROLL for (int q = 0; q < kQueries; ++q) {
        tops[q] = max(tops[q], load<F32>(scores_[q] + key));
      }
    }
    for (int q = 0; q < kQueries; ++q) {
      const float top = max_lanes<float>(tops[q]);
      F32 sums{};
      for (int key = first_key; key < end_key; key += kLanes) {
        const F32 weights = exp2(load<F32>(scores_[q] + key) - top);
        store(scores_[q] + key, scaled<Kv>(span_, weights, key, 1));
        sums += weights;
      }
      store(partial(q) + span_.dims.padded, PartialTail{top, sum_lanes<float>(sums)});
    }
  }

  // Reads only values that some query of the tile sees, so never an unwritten slot.
  template <int kVectors>
  SAPWOOD_INLINE void weigh(int first_dim) {
    const int padded_dim = span_.dims.padded;
    F32 sums[kQueries][kVectors] = {};
    for (size_t key = begin_; key < size_t(end_);) {
      const Element* values = value(key) + first_dim;
      const size_t page_end = min<size_t>(end_, (key / kPageTokens + 1) * kPageTokens);
      const uint8_t* next = span_.next_pages[key / kPageTokens] + span_.dims.key * kDimensionBytes;
      size_t at = fetch_start_ * padded_dim + first_dim * fetch_step_;
      const size_t step = kVectors * kLanes * fetch_step_ / kPageTokens;
      for (; key < page_end; ++key, values += padded_dim, at += step) {
        prefetch<kToL2>(next, at, kVectors * kLanes * sizeof(Element));
        add_outer_product(
            sums, [&](int v) { return Kv::load(values + v * kLanes); },
            [&](int q) { return scores_[q][key]; });
      }
    }
    SAPWOOD_UNROLL for (int q = 0; q < kQueries; ++q) {
      SAPWOOD_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(partial(q) + first_dim + v * kLanes, sums[q][v]);
      }
    }
  }

  const KeySpan& span_;
  const int first_;
  const size_t fetch_step_, fetch_start_;  // In bytes, for each dimension.
  int begin_ = kSpanTokens, end_ = 0;      // The keys that any of the queries sees.
  alignas(kVectorBytes) float scores_[kQueries][kSpanTokens];
};

template <class Kv>
void attend(const KeySpan& span) {
  const int num_tiles = (span.num_queries + kTileQueries - 1) / kTileQueries;
  // Each page is another miss in the TLB. Asked for together, their walks overlap.
  for (const uint8_t* page : span.next_pages) prefetch<kToL2>(page, 0, 1);
  for (int tile = 0; tile < num_tiles; ++tile) {
    const int first = tile * span.num_queries / num_tiles;
    const int end = (tile + 1) * span.num_queries / num_tiles;
    with_constant<kTileQueries>(end - first, [&]<int kQueries>() {
      QueryTile<Kv, kQueries>(span, first, tile, num_tiles).attend();
    });
  }
}

template <class Kv>
constexpr CacheFormat cache_format(void (*attend)(const KeySpan&)) {
  return {sizeof(typename Kv::Element),
          Kv::kIsScaled * 2 * sizeof(float),
          store_kv<Kv>,
          attend,
          move_kv<Kv>,
          weigh_keys<Kv>};
}

// Merges a span's partial softmax into a query's running total.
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
