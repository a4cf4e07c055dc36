#include "runtime/products.h"

#include <algorithm>
#include <cstring>

namespace sapwood {
namespace {

// A tile of tokens stays in the L2 cache while the weights stream past it.
constexpr size_t kTileBytes = 384 << 10;
constexpr int kMinTileTokens = 36, kMaxTileTokens = 96;

}  // namespace

void Staged::reset(std::span<const MatrixRef> matrices, int num_tokens) {
  has_quantized_ = has_floats_ = false;
  for (const MatrixRef& m : matrices) (m->quantized() ? has_quantized_ : has_floats_) = true;
  num_tokens_ = num_tokens;
  num_blocks_ = ceil_div(matrices[0]->num_columns(), kBlock);
  const size_t count = size_t(num_tokens) * num_blocks_;
  if (has_quantized_) quantized_.reserve<QuantizedBlock>(count);
  if (has_floats_) floats_.reserve<float>(count * kBlock);

  const size_t block_bytes = has_floats_ ? kBlock * sizeof(float) : sizeof(QuantizedBlock);
  const int most =
      std::clamp(int(kTileBytes / (num_blocks_ * block_bytes)), kMinTileTokens, kMaxTileTokens);
  tile_tokens_ = num_tokens == 0 ? 1 : ceil_div(num_tokens, ceil_div(num_tokens, most));
}

void Staged::put(const Kernels& kernels, int token, int first_block, const float* x, int width) {
  const int tile = token / tile_tokens_;
  const size_t stride = num_tokens(tile);
  size_t at = size_t(first_token(tile)) * num_blocks_ + first_block * stride + token % tile_tokens_;
  if (has_quantized_) kernels.quantize(x, width, quantized_.data<QuantizedBlock>() + at, stride);
  if (!has_floats_) return;
  for (int i = 0; i < width; i += kBlock, at += stride) {
    float* block = floats_.data<float>() + at * kBlock;
    if (width - i >= kBlock) {
      std::memcpy(block, x + i, kBlock * sizeof(float));
    } else {
      std::fill(std::copy(x + i, x + width, block), block + kBlock, 0.0f);
    }
  }
}

const void* Staged::tile_inputs(const Matrix& matrix, int tile) const {
  const size_t at = size_t(first_token(tile)) * num_blocks_;
  if (matrix.quantized()) return quantized_.data<QuantizedBlock>() + at;
  return floats_.data<float>() + at * kBlock;
}

void Products::stage(const float* x, int num_tokens, std::span<const MatrixRef> matrices) {
  const int width = matrices[0]->num_columns();
  input_.reset(matrices, num_tokens);
  device_.for_rows(num_tokens, [&](int token) {
    input_.put(device_.kernels, token, 0, x + size_t(token) * width, width);
  });
}

void Products::multiply(const Staged& staged, std::span<const MatrixRef> matrices,
                        std::span<float* const> outs) {
  int num_panels = 0;
  for (const MatrixRef& matrix : matrices) num_panels += matrix->num_panels();
  device_.pool.run(staged.num_tiles() * num_panels, [&](int item, int) {
    const int tile = item / num_panels, num_tokens = staged.num_tokens(tile);
    int panel = item % num_panels, which = 0;
    while (panel >= matrices[which]->num_panels()) panel -= matrices[which++]->num_panels();
    const Matrix& matrix = *matrices[which];

    alignas(64) float sums[kMaxTileTokens][kPanelRows];
    matrix.multiply(panel, staged.tile_inputs(matrix, tile), num_tokens, sums[0]);
    const size_t width = matrix.num_rows(), first_row = panel * kPanelRows;
    float* out = outs[which] + staged.first_token(tile) * width + first_row;
    for (int t = 0; t < num_tokens; ++t) {
      std::memcpy(out + t * width, sums[t],
                  std::min<size_t>(kPanelRows, width - first_row) * sizeof(float));
    }
  });
}

void Products::linear(const float* x, int num_tokens, std::span<const MatrixRef> matrices,
                      std::span<float* const> outs) {
  stage(x, num_tokens, matrices);
  multiply(input_, matrices, outs);
}

// The hidden activations go from the L1 cache straight into the form that `down` reads.
void Products::gated_mlp(const float* x, int num_tokens, std::span<const MatrixRef, 3> matrices,
                         float* out) {
  const Matrix &gate = *matrices[0], &up = *matrices[1];
  const int num_panels = gate.num_panels();
  stage(x, num_tokens, matrices.first(2));
  hidden_.reset(matrices.last(1), num_tokens);
  device_.pool.run(input_.num_tiles() * num_panels, [&](int item, int) {
    const int tile = item / num_panels, panel = item % num_panels;
    const int count = input_.num_tokens(tile), first = input_.first_token(tile);
    alignas(64) float gates[kMaxTileTokens * kPanelRows], ups[kMaxTileTokens * kPanelRows];
    gate.multiply(panel, input_.tile_inputs(gate, tile), count, gates);
    up.multiply(panel, input_.tile_inputs(up, tile), count, ups);
    device_.kernels.silu_gate(gates, ups, count * kPanelRows);
    for (int t = 0; t < count; ++t) {
      hidden_.put(device_.kernels, first + t, panel, gates + t * kPanelRows, kBlock);
    }
  });
  multiply(hidden_, matrices.last(1), {&out, 1});
}

}  // namespace sapwood
