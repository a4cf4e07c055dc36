// A mixture of experts. Tokens are grouped by expert, and each token adds its own in order of rank.
#pragma once

#include "runtime/products.h"

namespace sapwood {

// Writes a token's routing: the ids of its top_k experts, as floats, and then their weights, which
// sum to 1 if it `renormalizes`.
void choose_experts(const float* logits, int num_experts, int top_k, bool renormalizes,
                    float* routing);

class Experts {
 public:
  Experts(Device& device, Products& products) : device_(device), products_(products) {}

  // `routings` has a row from choose_experts for each token.
  void run(const float* x, const float* routings, int num_tokens, int top_k, const Mlps& mlps,
           float* out);

 private:
  Device& device_;
  Products& products_;
  std::vector<int> slots_;  // [token][rank]: the row of `results_`.
  std::vector<int> group_sizes_, next_slots_, rows_;
  Region results_;
};

}  // namespace sapwood
