// One step's tokens, as runs of consecutive positions.
#pragma once

#include <span>
#include <vector>

namespace sapwood {

struct Chunk {
  std::vector<int> token_ids;
  int start = 0;              // The position of the first token.
  std::vector<int> page_ids;  // From position 0 to at least the last token.
  int num_outputs = 0;        // This many of the last tokens need outputs.
};

using Batch = std::vector<Chunk>;

// A token of a batch. Activations have a row for each, in the batch's order.
struct Token {
  int id, position;
  std::span<const int> page_ids;
};

}  // namespace sapwood
