// A mixture of experts. Tokens are grouped by expert, and each token adds its own in order of rank.
#pragma once

#include "runtime/products.h"

namespace sapwood {

struct Routing {
  int top_k;
  bool renormalizes;  // The chosen experts' weights sum to 1.
};

class Experts {
 public:
  Experts(Device& device, Products& products) : device_(device), products_(products) {}

  // logits: [token][expert]
  void run(const float* x, const float* logits, int num_tokens, Routing routing, const Mlps& mlps,
           float* out);

 private:
  struct Choice {
    int expert, slot;
    float weight;
  };

  void choose(const float* logits, int num_experts, Routing routing, Choice* choices) const;

  Device& device_;
  Products& products_;
  std::vector<Choice> choices_;  // [token][rank]
  std::vector<int> group_sizes_, next_slots_, rows_;
  Region results_;
};

}  // namespace sapwood
