// One step's tokens, as runs of consecutive positions.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace sapwood {

class PagedCache;

// A recurrent state can carry the inputs of this many tokens that it has not folded in.
constexpr int kMaxPending = 16;

// A token's position on each axis of a multi-axis RoPE.
using RopePosition = std::array<int, 3>;

// Embeddings that replace those of some of a chunk's tokens, such as an image's.
struct InputEmbeddings {
  int position;
  size_t count, width;
  const float* data;
};

// Where to write the recurrent state that follows all tokens before `position`.
struct StateOut {
  int position;
  std::vector<int> page_ids;
};

// Consecutive tokens of one sequence. sapwood.core.batch.Chunk documents the fields.
struct Chunk {
  std::vector<int> token_ids;
  int start = 0;              // The position of the first token.
  std::vector<int> page_ids;  // From position 0 to at least the last token.
  int num_outputs = 0;        // This many of the last tokens need outputs.
  int adapter = -1;           // The adapter's slot, or -1.
  std::vector<InputEmbeddings> input_embeddings;
  std::vector<std::pair<int, int>> spans;  // Positions that attend both ways.
  std::vector<std::vector<int>> window_page_ids;
  std::vector<int> state_in;
  int num_replayed = 0;
  std::vector<StateOut> state_out;
  std::vector<RopePosition> rope_positions;
  std::vector<int> positions;
  std::span<int64_t> key_weights;

  int num_tokens() const { return int(token_ids.size()); }
  std::span<const int> table(int group) const {
    return group == 0 ? page_ids : window_page_ids[group - 1];
  }
};

using Batch = std::vector<Chunk>;

// Throws unless every page that the batch would read or write is one of the cache's.
void check_pages(const Batch& batch, const PagedCache& cache);

// A token of a batch. Activations have a row for each, in the batch's order.
struct Token {
  int id, position;
  int last_visible;               // The last position that this token attends to.
  const float* input_embeddings;  // Null unless the caller supplied this token's.
  RopePosition rope_position;
};

}  // namespace sapwood
