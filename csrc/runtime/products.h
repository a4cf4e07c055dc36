// Threaded products of activations and weights. Threads split rows and tokens, never a sum.
#pragma once

#include <span>

#include "runtime/matrix.h"

namespace sapwood {

// Activations in the form and order that a product reads them: [tile][block][token].
class Staged {
 public:
  // Prepares to hold the input of `matrices`, in whichever forms they take.
  void reset(std::span<const MatrixRef> matrices, int num_tokens);
  void put(const Kernels& kernels, int token, int first_block, const float* x, int width);
  const void* tile_inputs(const Matrix& matrix, int tile) const;

  int num_tiles() const { return ceil_div(num_tokens_, tile_tokens_); }
  int first_token(int tile) const { return tile * tile_tokens_; }
  int num_tokens(int tile) const { return std::min(tile_tokens_, num_tokens_ - first_token(tile)); }

 private:
  Region quantized_, floats_;
  bool has_quantized_ = false, has_floats_ = false;
  int num_tokens_ = 0, num_blocks_ = 0, tile_tokens_ = 1;
};

class Products {
 public:
  explicit Products(Device& device) : device_(device) {}

  // outs[i] = x * matrices[i]^T, with x staged once for all.
  void linear(const float* x, int num_tokens, std::span<const MatrixRef> matrices,
              std::span<float* const> outs);
  // out = down(silu(gate(x)) * up(x)), for matrices {gate, up, down}.
  void gated_mlp(const float* x, int num_tokens, std::span<const MatrixRef, 3> matrices,
                 float* out);

 private:
  void stage(const float* x, int num_tokens, std::span<const MatrixRef> matrices);
  void multiply(const Staged& staged, std::span<const MatrixRef> matrices,
                std::span<float* const> outs);

  Device& device_;
  Staged input_, hidden_;
};

}  // namespace sapwood
