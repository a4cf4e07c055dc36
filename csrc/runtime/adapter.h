// LoRA: adds x * A^T * B^T to a product, with the A and B of each token's own adapter.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/matrix.h"

namespace sapwood {

// One LoRA adapter's A and B for each matrix that it changes, packed for the kernels.
class Adapter {
 public:
  // One matrix's A and B, as a file stores them.
  struct Source {
    MatrixRef matrix;
    LoraDtype type;
    float scale;
    size_t rank;
    std::span<const uint8_t> a, b;  // [rank][input] and [output][rank]
  };
  struct LoraWeights {
    MatrixRef matrix;  // Kept alive, since its address is the key.
    LoraDtype type;
    float scale;
    int rank;  // Padded with zeros.
    const uint8_t *a, *b;
    size_t a_bytes, panel_bytes;  // All of A, and a panel of B.
  };

  // Packs copies, without the device's threads. The As lie end to end, in the order given.
  explicit Adapter(std::span<const Source> sources);

  const LoraWeights* find(const Matrix& matrix) const;
  int max_rank() const { return max_rank_; }
  size_t largest_a_bytes() const { return largest_a_bytes_; }

 private:
  Region memory_;
  std::unordered_map<const Matrix*, LoraWeights> weights_;
  int max_rank_ = 0;
  size_t largest_a_bytes_ = 0;
};

// An activation's rows, grouped by adapter.
struct RowsByAdapter {
  struct Group {
    const Adapter* adapter;
    std::vector<int> rows;
  };

  void clear();
  void add_row(const Adapter* adapter);

  std::vector<Group> groups;
  size_t num_rows = 0;  // Includes the rows that have no adapter.
};

// The LoRA part of one op. `shrink` multiplies by A before the op's base products, and `expand`
// multiplies by B and adds the result to each of their panels.
class LoraProducts {
 public:
  static constexpr int kMaxPrefetches = 128;

  explicit LoraProducts(Device& device) : device_(device) {}

  void shrink(const RowsByAdapter& by_adapter, const float* x, size_t stride,
              std::span<const MatrixRef> matrices);
  // Lists what the base product should prefetch while it computes a panel. False if nothing.
  bool list_prefetches(int which, int panel, uintptr_t* prefetch_list) const;
  // sums: [token][kPanelRows], of matrices[which].
  void expand(int which, int panel, int first_token, int num_tokens, float* sums) const;

 private:
  struct Item {
    int group, which, first;
  };

  float* shrunk(int which, int row) const;

  Device& device_;
  const RowsByAdapter* by_adapter_ = nullptr;
  std::vector<const Adapter::LoraWeights*> weights_;  // [matrix][group]
  std::vector<Item> items_;
  int max_rank_ = 0;
  Region shrunk_;
};

}  // namespace sapwood
