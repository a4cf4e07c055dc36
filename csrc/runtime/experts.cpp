#include "runtime/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sapwood {

// Ties go to the lowest index. Even a NaN chooses experts that exist.
void Experts::choose(const float* logits, int num_experts, Routing routing, Choice* choices) const {
  const int count = routing.top_k;
  for (int expert = 0; expert < num_experts; ++expert) {
    int at = std::min(expert, count);
    for (; at > 0 && logits[expert] > logits[choices[at - 1].expert]; --at) {
      if (at < count) choices[at] = choices[at - 1];
    }
    if (at < count) choices[at].expert = expert;
  }
  const float top = logits[choices[0].expert];
  float total = 0;
  for (int i = 0; i < (routing.renormalizes ? count : num_experts); ++i) {
    total += std::exp(logits[routing.renormalizes ? choices[i].expert : i] - top);
  }
  for (int i = 0; i < count; ++i)
    choices[i].weight = std::exp(logits[choices[i].expert] - top) / total;
}

void Experts::run(const float* x, const float* logits, int num_tokens, Routing routing,
                  const Mlps& mlps, float* out) {
  const size_t num_experts = mlps.downs.size(), top_k = routing.top_k;
  const size_t width = mlps.downs[0]->num_rows();
  choices_.resize(num_tokens * top_k);
  device_.for_rows(num_tokens, [&](int token) {
    choose(logits + token * num_experts, int(num_experts), routing, &choices_[token * top_k]);
  });

  group_sizes_.assign(num_experts, 0);
  for (const Choice& choice : choices_) ++group_sizes_[choice.expert];
  next_slots_.resize(num_experts);
  std::exclusive_scan(group_sizes_.begin(), group_sizes_.end(), next_slots_.begin(), 0);
  rows_.resize(choices_.size());
  for (size_t i = 0; i < choices_.size(); ++i) {
    rows_[choices_[i].slot = next_slots_[choices_[i].expert]++] = int(i / top_k);
  }

  float* results = results_.reserve<float>(choices_.size() * width);
  products_.mlps(x, rows_, group_sizes_, mlps, results, {});
  device_.for_rows(num_tokens, [&](int token) {
    float* own = out + token * width;
    for (size_t i = 0; i < top_k; ++i) {
      const Choice& choice = choices_[token * top_k + i];
      device_.kernels.add_scaled(results + choice.slot * width, choice.weight, i ? own : nullptr,
                                 int(width), own);
    }
  });
}

}  // namespace sapwood
