// Products with weights: their formats, their inputs and LoRA's.
#pragma once

#include "kernels/tables/base.h"

namespace sapwood {

// Activations reach a product in blocks of this many columns.
constexpr int kBlock = 32;
// A product yields this many rows at once: one block of the next product's input.
constexpr int kPanelRows = kBlock;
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

// What a block of a product's input holds: a QuantizedBlock, kBlock floats, or those floats split
// into two BF16 terms each.
enum InputForm { kQuantized, kFloats, kSplit, kNumInputForms };
constexpr size_t kInputBytes[] = {sizeof(QuantizedBlock), 4 * kBlock, 4 * kBlock};

using Codebook = const uint32_t*;
constexpr int kSpareCodebookWords = 4;

// kPanelRows rows of a weight matrix, interleaved.
struct Panel {
  const uint8_t* data;
  int num_units;
  Codebook codebook;
  // Other memory to fetch meanwhile: kPrefetchEntryBytes at each address, until a 0.
  const uintptr_t* prefetch_list = nullptr;
  // For a panel that was packed just now: the bytes from `data` to the rows that are packed next,
  // which are fetched in place of what follows the panel. Otherwise 0.
  size_t next_rows_offset = 0;

  __attribute__((always_inline)) size_t prefetch_distance(size_t usual) const {
    return next_rows_offset ? next_rows_offset : usual;
  }
};
constexpr int kPrefetchEntryBytes = 512;

// How one type of weight is stored, packed and multiplied.
struct Format {
  const char* name;
  InputForm input_form;
  int unit_columns;  // A packed row is a whole number of units,
  int unit_bytes;    // each as large as it is in the file.
  bool takes_part_units;
  int codebook_words;

  // Interleaves up to kPanelRows rows of a file. `panel` must be zero if they do not fill it.
  // The missing rows then stay zero, or repeat the last one.
  void (*pack)(const uint8_t* const* rows, int num_rows, int num_columns, uint8_t* panel);
  // Writes one row of a panel as floats.
  void (*read_row)(const Panel& panel, int row, float* out);
  // inputs: [block][token]; out: [token][kPanelRows].
  void (*multiply)(const Panel& panel, const void* inputs, int num_tokens, float* out);
  // If not null, rewrites the codebook once. It may use kSpareCodebookWords after its end.
  void (*prepare_codebook)(uint32_t* words) = nullptr;
};

struct ProductKernels {
  const Format* formats;
  int num_formats;
  LoraFormat lora_formats[3];  // By LoraDtype.
  bool prefetches_lora_a;      // On Sapphire Rapids, that makes a step with 8 adapters 5% slower.
  size_t tile_bytes;           // The inputs that the L2 cache keeps while weights stream past.
  // Writes a row as blocks that are `stride` blocks apart, with zeros after its end.
  using Stage = void (*)(const float* x, int width, void* blocks, size_t stride);
  Stage stage[kNumInputForms];
  void (*add_bias)(const float* bias, int num_tokens, float* sums);  // To a panel's sums.
};

}  // namespace sapwood
