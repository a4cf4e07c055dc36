#include "runtime/adapter.h"

#include <algorithm>

namespace sapwood {
namespace {

constexpr size_t kMaxRank = 4096;
constexpr int kItemRows = 24;

size_t padded_rank(const Adapter::Source& source) {
  return round_up<size_t>(source.a.num_rows, kRankGroup);
}
size_t padded_width(const Adapter::Source& source) {
  return round_up<size_t>(source.a.num_columns, kMaxLanes);
}
size_t padded_height(const Adapter::Source& source) {
  return round_up<size_t>(source.b.num_rows, kPanelRows);
}

void pack_a(const Floats& a, size_t width, float* packed) {
  for (size_t r = 0; r < a.num_rows; ++r) {
    float* row = packed + r / kRankGroup * kRankGroup * width + r % kRankGroup * kMaxLanes;
    for (size_t i = 0; i < a.num_columns; i += kMaxLanes) {
      std::copy_n(a.data + r * a.num_columns + i, std::min<size_t>(kMaxLanes, a.num_columns - i),
                  row + i * kRankGroup);
    }
  }
}

void pack_b(const Floats& b, size_t rank, float* packed) {
  for (size_t row = 0; row < b.num_rows; ++row) {
    float* lane = packed + row / kPanelRows * rank * kPanelRows + row % kPanelRows;
    for (size_t r = 0; r < b.num_columns; ++r) {
      lane[r * kPanelRows] = b.data[row * b.num_columns + r];
    }
  }
}

}  // namespace

Adapter::Adapter(std::span<const Source> sources) {
  size_t total = 0;
  for (const Source& source : sources) {
    const auto& [matrix, a, b] = source;
    require(matrix && a.num_columns == size_t(matrix->num_columns()) &&
                b.num_rows == size_t(matrix->num_rows()) && a.num_rows == b.num_columns &&
                a.num_rows >= 1 && a.num_rows <= kMaxRank,
            "a term does not match its matrix");
    total += padded_rank(source) * (padded_width(source) + padded_height(source));
  }
  float* next = memory_.reserve<float>(total);
  for (const Source& source : sources) {
    const size_t rank = padded_rank(source);
    float *a = next, *b = a + rank * padded_width(source);
    next = b + rank * padded_height(source);
    pack_a(source.a, padded_width(source), a);
    pack_b(source.b, rank, b);
    terms_[source.matrix.get()] = {source.matrix, int(rank), a, b};
    max_rank_ = std::max(max_rank_, int(rank));
  }
}

const Adapter::Term* Adapter::find(const Matrix& matrix) const {
  const auto found = terms_.find(&matrix);
  return found == terms_.end() ? nullptr : &found->second;
}

void Grouping::clear() {
  groups.clear();
  group_of.clear();
}

void Grouping::add_row(const Adapter* adapter) {
  if (!adapter) return group_of.push_back(-1);
  const size_t index = std::ranges::find(groups, adapter, &Group::adapter) - groups.begin();
  if (index == groups.size()) groups.push_back({adapter, {}});
  groups[index].rows.push_back(int(group_of.size()));
  group_of.push_back(int(index));
}

float* LowRank::shrunk(int which, int row) const {
  return shrunk_.data<float>() + (which * grouping_->group_of.size() + row) * max_rank_;
}

void LowRank::shrink(const Grouping& grouping, const float* x, size_t stride,
                     std::span<const MatrixRef> matrices) {
  grouping_ = &grouping;
  const int num_groups = int(grouping.groups.size());
  terms_.resize(matrices.size() * num_groups);
  items_.clear();
  max_rank_ = 0;
  for (int group = 0; group < num_groups; ++group) {
    const auto& [adapter, rows] = grouping.groups[group];
    max_rank_ = std::max(max_rank_, adapter->max_rank());
    for (int which = 0; which < int(matrices.size()); ++which) {
      if (!(terms_[which * num_groups + group] = adapter->find(*matrices[which]))) continue;
      for (int first = 0; first < int(rows.size()); first += kItemRows) {
        items_.push_back({group, which, first});
      }
    }
  }
  shrunk_.reserve<float>(matrices.size() * grouping.group_of.size() * max_rank_);
  device_.pool.run(int(items_.size()), [&](int index, int) {
    const auto [group, which, first] = items_[index];
    const std::vector<int>& rows = grouping.groups[group].rows;
    const Adapter::Term& term = *terms_[which * num_groups + group];
    const int count = std::min(kItemRows, int(rows.size()) - first);
    const float* inputs[kItemRows];
    float* outs[kItemRows];
    for (int i = 0; i < count; ++i) {
      inputs[i] = x + rows[first + i] * stride;
      outs[i] = shrunk(which, rows[first + i]);
    }
    device_.kernels.shrink(term.a, term.rank, term.matrix->num_columns(), inputs, count, outs);
  });
}

void LowRank::expand(int which, int panel, int first_token, int num_tokens, float* sums) const {
  if (items_.empty()) return;
  for (int t = 0; t < num_tokens; ++t) {
    const int group = grouping_->group_of[first_token + t];
    if (group < 0) continue;
    if (const Adapter::Term* term = terms_[which * grouping_->groups.size() + group]) {
      device_.kernels.expand(term->b + size_t(panel) * term->rank * kPanelRows, term->rank,
                             shrunk(which, first_token + t), sums + t * kPanelRows);
    }
  }
}

}  // namespace sapwood
