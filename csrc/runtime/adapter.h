// Low-rank terms that are added to products: x * A^T * B^T, with each token's own A and B.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/matrix.h"

namespace sapwood {

class Adapter {
 public:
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
  std::unordered_map<const Matrix*, LoraWeights> terms_;
  int max_rank_ = 0;
  size_t largest_a_bytes_ = 0;
};

// An activation's rows, grouped by adapter.
struct Grouping {
  struct Group {
    const Adapter* adapter;
    std::vector<int> rows;
  };

  void clear();
  void add_row(const Adapter* adapter);

  std::vector<Group> groups;
  size_t num_rows = 0;  // With those that have no adapter.
};

// The terms of one op: `shrink` before its products, and `expand` on each panel of theirs.
class LowRank {
 public:
  static constexpr int kMaxPrefetches = 128;

  explicit LowRank(Device& device) : device_(device) {}

  void shrink(const Grouping& grouping, const float* x, size_t stride,
              std::span<const MatrixRef> matrices);
  // What the base's product should fetch while it computes a panel. False if there is nothing.
  bool list_prefetches(int which, int panel, uintptr_t* prefetch_list) const;
  // sums: [token][kPanelRows], of matrices[which].
  void expand(int which, int panel, int first_token, int num_tokens, float* sums) const;

 private:
  struct Item {
    int group, which, first;
  };

  float* shrunk(int which, int row) const;

  Device& device_;
  const Grouping* grouping_ = nullptr;
  std::vector<const Adapter::LoraWeights*> terms_;  // [matrix][group]
  std::vector<Item> items_;
  int max_rank_ = 0;
  Region shrunk_;
};

}  // namespace sapwood
