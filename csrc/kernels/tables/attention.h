// Attention over spans of the paged cache.
#pragma once

#include "kernels/tables/base.h"

namespace sapwood {

// Tokens in a page of the KV cache.
constexpr int kPageTokens = 16;
// Attention folds spans of this many keys, fixed by position. Changing it changes the bits.
constexpr int kSpanTokens = 256;
constexpr int kSpanPages = kSpanTokens / kPageTokens;

// The sizes of one head.
struct HeadDims {
  int key, value;
  int padded;  // A cached value's, which ends in zeros up to a multiple of kMaxLanes.
};

// The softmax of one query over some keys, not yet normalised. The weighted values come first, so
// a record is HeadDims::padded + kMaxLanes floats.
struct PartialTail {
  float max;  // In base 2.
  float sum;
};

// Queries of one KV head against one span of keys.
struct KeySpan {
  // One head's part of each page: keys [dim][token], then values [token][dim], then, if the
  // format has them, FP32 scales [key or value][token].
  const uint8_t* pages[kSpanPages];
  const uint8_t* next_pages[kSpanPages];  // The pages to prefetch meanwhile.
  HeadDims dims;
  float soft_cap;  // The limit of scores; 0 for none.
  int num_queries;
  const float* queries;        // [query][dim], scaled so that scores are in base 2.
  const float* value_queries;  // [query][padded dim], scaled likewise; or null.
  const float* const* biases;  // [query][key], in base 2; or null.
  const int* begins;  // Query i sees keys begins[i] <= key < ends[i] of the span: at least one.
  const int* ends;
  float* partials;  // [query] records.
  void* scratch;    // AttentionKernels::scratch_bytes, aligned to a cache line.
};

// Tokens of one head to copy from one page to another, with their keys turned on the way.
struct KvMove {
  const uint8_t* source;
  uint8_t* target;
  int source_slot, target_slot, count;
  HeadDims dims;
  const float *cosines, *sines;  // For each dimension. The first half's sines are negated.
};

constexpr int kWeighedQueries = 8;
constexpr float kWeightUnit = 1 << 20;  // What a query's attention weights add up to.

// Queries of one KV head, whose softmax over all of a sequence's keys is added to `weights`.
struct KeyWeighing {
  const uint8_t* const* pages;
  HeadDims dims;
  float scale;        // Of scores, into base 2.
  size_t row_floats;  // The keys, rounded up to whole pages.
  float* scores;      // Scratch: a row for each query.
  uint32_t* weights;  // One row.
  int num_queries = 0;
  const float* queries[kWeighedQueries] = {};  // Those past num_queries are read, and not counted.
  int ends[kWeighedQueries] = {};              // Ascending. Query i sees the keys before ends[i].
};

// How keys and values are stored.
struct CacheFormat {
  int element_bytes, scale_bytes;  // For each dimension, and for each token of a head.
  void (*store)(const float* key, const float* value, HeadDims dims, int slot, uint8_t* page);
  void (*attend)(const KeySpan& span);
  void (*move)(const KvMove& move);
  void (*weigh_keys)(const KeyWeighing& job);
};

struct AttentionKernels {
  CacheFormat caches[2];  // FP16, and 8 bits.
  int group_queries;      // How many queries of a KV head go through a span together.
  size_t scratch_bytes;
  void (*fold)(float* total, const float* partial, int padded_dim);
};

}  // namespace sapwood
