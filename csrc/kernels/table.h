// The boundary between the runtime, compiled once, and the kernels, compiled per instruction set.
// Kernels are single-threaded, allocate nothing and trust their arguments.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sapwood {

// Activations last_visible a product in blocks of this many columns.
constexpr int kBlock = 32;
// A product yields this many rows at once: one block of the next product's input.
constexpr int kPanelRows = kBlock;
// Tokens in a page of the KV cache.
constexpr int kPageTokens = 16;
// Attention folds spans of this many keys, fixed by position. Changing it changes the bits.
constexpr int kSpanTokens = 256;
constexpr int kSpanPages = kSpanTokens / kPageTokens;
// A cached value is padded to a multiple of the widest vector.
constexpr int kMaxLanes = 16;
// A convolution takes this many channels at once.
constexpr int kConvChannels = 256;
// The delta rule takes this many value columns of a head's state at once: a strip.
constexpr int kStripColumns = 32;
// An adapter's rank is padded to a multiple of this.
constexpr int kRankGroup = 4;

enum class LoraDtype { kF32, kF16, kBF16 };
consteval int lora_bytes(LoraDtype type) { return type == LoraDtype::kF32 ? 4 : 2; }

// The kernels for one type of LoRA weight.
// a is [rank / kRankGroup][column / kMaxLanes][kRankGroup][kMaxLanes], and b is one panel's
// [rank][kPanelRows].
struct LoraFormat {
  void (*shrink)(const uint8_t* a, float scale, int rank, int width, const float* const* inputs,
                 int num_tokens, float* const* outs);
  void (*expand)(const uint8_t* b, int rank, const float* const* shrunk, int num_tokens,
                 float* const* sums);
};

// One token's block for a product with quantised weights.
struct QuantizedBlock {
  int8_t codes[kBlock];  // -127..127
  float scale;
  float sum;               // scale * (sum of codes)
  int16_t half_sums[2];    // sums of codes 0..15 and 16..31
  int32_t half_starts[2];  // -128 * each of those
};

using Codebook = const uint32_t*;

// kPanelRows rows of a weight matrix, interleaved.
struct Panel {
  const uint8_t* data;
  int num_units;
  Codebook codebook;
  // Other memory to fetch meanwhile: kPrefetchEntryBytes at each address, until a 0.
  const uintptr_t* prefetch_list = nullptr;
};
constexpr int kPrefetchEntryBytes = 512;

// How one type of weight is stored, packed and multiplied.
struct Format {
  const char* name;
  bool quantized;    // Takes QuantizedBlock inputs, or else blocks of plain floats.
  int unit_columns;  // A packed row is a whole number of units,
  int unit_bytes;    // each as large as it is in the file.
  bool takes_part_units;
  int codebook_words;

  // Interleaves up to kPanelRows rows of a file. Whatever they do not cover must be zero.
  void (*pack)(const uint8_t* const* rows, int num_rows, int num_columns, uint8_t* panel);
  // Writes one row of a panel as floats.
  void (*read_row)(const Panel& panel, int row, float* out);
  // inputs: [block][token]; out: [token][kPanelRows].
  void (*multiply)(const Panel& panel, const void* inputs, int num_tokens, float* out);
};

enum class Nonlinearity { kSilu, kGeluTanh, kGelu, kSigmoid };

// The softmax of one query over some keys, not yet normalised. `padded_dim` floats of weighted
// values come first, so a record is padded_dim + kMaxLanes floats.
struct PartialTail {
  float max;  // In base 2.
  float sum;
};

// Queries of one KV head against one span of keys.
struct KeySpan {
  // One head's part of each page: keys [dim][token], then values [token][padded_dim], then, if the
  // format has them, FP32 scales [key or value][token].
  const uint8_t* pages[kSpanPages];
  const uint8_t* next_pages[kSpanPages];  // The pages to prefetch meanwhile.
  int dim, padded_dim;
  float soft_cap;  // The limit of scores; 0 for none.
  int num_queries;
  const float* queries;  // [query][dim], scaled so that scores are in base 2.
  const int* begins;     // Query i sees keys begins[i] <= key < ends[i] of the span: at least one.
  const int* ends;
  float* partials;  // [query] records.
};

// How keys and values are stored.
struct CacheFormat {
  int element_bytes, scale_bytes;  // For each dimension, and for each token of a head.
  void (*store)(const float* key, const float* value, int dim, int padded_dim, int slot,
                uint8_t* page);
  void (*attend)(const KeySpan& span);
};

// Where one token's inputs to one head of the delta rule lie, in floats from its key.
struct DeltaToken {
  int value;  // Padded to whole strips. The output takes its place.
  int gates;  // The decay, then beta.
  int query;
  int stride;  // To the next token.
};

// Some tokens to fold into one strip of key_dim * kStripColumns floats, in the kernels' own order.
struct DeltaStrip {
  const float* source;
  float* target;  // May be `source`.
  float* saved;   // If not null, also gets the result, around the caches: see `end_streaming`.
  const float* upcoming;  // A strip to fetch meanwhile.
  int key_dim, first_column;
  DeltaToken layout;
  float* tokens;
  int num_tokens;  // At least one.
};

// One instruction set's kernels.
struct Kernels {
  const char* name;
  const Format* formats;
  int num_formats;

  // Rows.
  void (*quantize)(const float* x, int width, QuantizedBlock* blocks, size_t block_stride);
  void (*rms_norm)(const float* x, const float* weight, int width, float eps, float* out);
  void (*add)(const float* a, const float* b, int width, float* out);
  void (*add_bias)(const float* bias, int num_tokens, float* sums);  // To a panel's sums.
  void (*rotate)(const float* x, const float* cos_sin, int half_width, float* out);
  void (*multiply)(const float* a, const float* b, int width, float* out);
  void (*activate)(Nonlinearity kind, const float* x, const float* up, int width, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, int width, float eps,
                     float* out);
  void (*add_scaled)(const float* x, float factor, const float* base, int width, float* out);
  void (*cap)(const float* x, float limit, int width, float* out);

  LoraFormat lora_formats[3];  // By LoraDtype.

  // Attention.
  CacheFormat caches[2];  // FP16, and 8 bits.
  void (*fold)(float* total, const float* partial, int padded_dim);

  // Recurrences. `convolve` takes a row for each tap, weights as [tap][kConvChannels], and a
  // nonlinearity or null.
  void (*convolve)(const float* const* rows, const float* weights, int num_taps, int width,
                   const Nonlinearity* kind, float* out);
  void (*l2_norm)(const float* x, int width, float eps, float factor, float* out);
  void (*delta_rule)(const DeltaStrip& strip);
  void (*end_streaming)();  // Lets other threads see what this one wrote around the caches.

  // Logits. `count` is any length.
  float (*maximum)(const float* x, int count);  // NaN if any value is.
  int (*find_above)(const float* x, int begin, int count, float floor);
  int (*count_above)(const float* x, int count, float floor);
  void (*keep_allowed)(float* x, int count, const uint8_t* bits);
  float (*sum_above)(const float* x, int count, float floor);
  void (*exponentiate)(const float* x, int count, float shift, float scale, float* out);
  int (*gumbel_max)(const float* weights, int count, float floor, uint64_t noise_key);
};

}  // namespace sapwood
