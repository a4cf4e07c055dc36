// One step's tokens, as runs of consecutive positions.
#pragma once

#include <span>
#include <utility>
#include <vector>

namespace sapwood {

class Adapter;

// Rows that a caller brings for some of a chunk's tokens.
struct InputEmbeddings {
  int position;
  size_t count, width;
  const float* data;
};

struct Chunk {
  std::vector<int> token_ids;
  int start = 0;              // The position of the first token.
  std::vector<int> page_ids;  // From position 0 to at least the last token.
  int num_outputs = 0;        // This many of the last tokens need outputs.
  int adapter = -1;           // Its slot, if there is one.
  std::vector<InputEmbeddings> input_embeddings;
  std::vector<std::pair<int, int>> spans;  // Of positions that see each other both ways.
};

using Batch = std::vector<Chunk>;

// A token of a batch. Activations have a row for each, in the batch's order.
struct Token {
  int id, position;
  std::span<const int> page_ids;
  int reach;                      // The last position that it sees.
  const float* input_embeddings;  // Or null.
};

}  // namespace sapwood
