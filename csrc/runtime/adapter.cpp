#include "runtime/adapter.h"

#include <algorithm>
#include <cstring>

namespace sapwood {
namespace {

constexpr size_t kMaxRank = 4096;
constexpr int kItemRows = 24;

size_t element_bytes(LoraDtype type) { return type == LoraDtype::kF32 ? 4 : 2; }
size_t padded_width(const Matrix& matrix) {
  return round_up<size_t>(matrix.num_columns(), kMaxLanes);
}
size_t padded_height(const Matrix& matrix) { return size_t(matrix.num_panels()) * kPanelRows; }

// Packs A and B into zeroed memory. The source need not be aligned.
template <size_t kBytes>
void pack(const Adapter::Source& source, size_t rank, uint8_t* a, uint8_t* b) {
  const size_t width = source.matrix->num_columns(), height = source.matrix->num_rows();
  const size_t padded = padded_width(*source.matrix);
  for (size_t r = 0; r < source.rank; ++r) {
    const uint8_t* from = source.a.data() + r * width * kBytes;
    uint8_t* to = a + (r / kRankGroup * kRankGroup * padded + r % kRankGroup * kMaxLanes) * kBytes;
    size_t i = 0;
    for (; i + kMaxLanes <= width; i += kMaxLanes) {
      std::memcpy(to + i * kRankGroup * kBytes, from + i * kBytes, kMaxLanes * kBytes);
    }
    if (i < width)
      std::memcpy(to + i * kRankGroup * kBytes, from + i * kBytes, (width - i) * kBytes);
  }
  const size_t own_rank = source.rank;
  for (size_t row = 0; row < height; ++row) {
    const uint8_t* from = source.b.data() + row * own_rank * kBytes;
    uint8_t* to = b + (row / kPanelRows * rank * kPanelRows + row % kPanelRows) * kBytes;
    for (size_t r = 0; r < own_rank; ++r) {
      std::memcpy(to + r * kPanelRows * kBytes, from + r * kBytes, kBytes);
    }
  }
}

}  // namespace

Adapter::Adapter(std::span<const Source> sources) {
  size_t total_a = 0, total_b = 0;
  for (const auto& [matrix, type, scale, rank, a, b] : sources) {
    const size_t bytes = element_bytes(type);
    require(matrix && rank >= 1 && rank <= kMaxRank &&
                a.size() == rank * matrix->num_columns() * bytes &&
                b.size() == rank * matrix->num_rows() * bytes,
            "an adapter's weights do not match their matrix");
    total_a += round_up<size_t>(rank, kRankGroup) * bytes * padded_width(*matrix);
    total_b += round_up<size_t>(rank, kRankGroup) * bytes * padded_height(*matrix);
  }
  uint8_t *a = memory_.reserve<uint8_t>(total_a + total_b), *b = a + total_a;
  for (const Source& source : sources) {
    const size_t rank = round_up<size_t>(source.rank, kRankGroup),
                 bytes = element_bytes(source.type);
    const size_t a_bytes = rank * bytes * padded_width(*source.matrix);
    (bytes == 4 ? pack<4> : pack<2>)(source, rank, a, b);
    weights_[source.matrix.get()] = {source.matrix,
                                     source.type,
                                     source.scale,
                                     int(rank),
                                     a,
                                     b,
                                     a_bytes,
                                     rank * bytes * kPanelRows};
    a += a_bytes;
    b += rank * bytes * padded_height(*source.matrix);
    max_rank_ = std::max(max_rank_, int(rank));
    largest_a_bytes_ = std::max(largest_a_bytes_, a_bytes);
  }
}

const Adapter::LoraWeights* Adapter::find(const Matrix& matrix) const {
  const auto found = weights_.find(&matrix);
  return found == weights_.end() ? nullptr : &found->second;
}

void RowsByAdapter::clear() {
  groups.clear();
  num_rows = 0;
}

void RowsByAdapter::add_row(const Adapter* adapter) {
  const int row = int(num_rows++);
  if (!adapter) return;
  const size_t index = std::ranges::find(groups, adapter, &Group::adapter) - groups.begin();
  if (index == groups.size()) groups.push_back({adapter, {}});
  groups[index].rows.push_back(row);
}

float* LoraProducts::shrunk(int which, int row) const {
  return shrunk_.data<float>() + (which * by_adapter_->num_rows + row) * max_rank_;
}

void LoraProducts::shrink(const RowsByAdapter& by_adapter, const float* x, size_t stride,
                          std::span<const MatrixRef> matrices) {
  by_adapter_ = &by_adapter;
  const int num_groups = int(by_adapter.groups.size());
  weights_.resize(matrices.size() * num_groups);
  items_.clear();
  max_rank_ = 0;
  for (int group = 0; group < num_groups; ++group) {
    const auto& [adapter, rows] = by_adapter.groups[group];
    max_rank_ = std::max(max_rank_, adapter->max_rank());
    for (int which = 0; which < int(matrices.size()); ++which) {
      if (!(weights_[which * num_groups + group] = adapter->find(*matrices[which]))) continue;
      for (int first = 0; first < int(rows.size()); first += kItemRows) {
        items_.push_back({group, which, first});
      }
    }
  }
  shrunk_.reserve<float>(matrices.size() * by_adapter.num_rows * max_rank_);
  device_.pool.run(int(items_.size()), [&](int index, int) {
    const auto [group, which, first] = items_[index];
    const std::vector<int>& rows = by_adapter.groups[group].rows;
    const Adapter::LoraWeights& lora = *weights_[which * num_groups + group];
    const int count = std::min(kItemRows, int(rows.size()) - first);
    const float* inputs[kItemRows];
    float* outs[kItemRows];
    for (int i = 0; i < count; ++i) {
      inputs[i] = x + rows[first + i] * stride;
      outs[i] = shrunk(which, rows[first + i]);
    }
    device_.kernels.products.lora_formats[int(lora.type)].shrink(
        lora.a, lora.scale, lora.rank, lora.matrix->num_columns(), inputs, count, outs);
  });
}

// LoRA has too little arithmetic to hide its own reads, so the base product hides them. A panel
// fetches its part of each B, and then its share of the As that the next op will want.
bool LoraProducts::list_prefetches(int which, int panel, uintptr_t* prefetch_list) const {
  if (items_.empty()) return false;
  const auto& groups = by_adapter_->groups;
  int count = 0;
  const auto add = [&](const uint8_t* base, size_t begin, size_t end) {
    for (size_t at = round_up<size_t>(begin, kPrefetchEntryBytes);
         at < end && count < kMaxPrefetches; at += kPrefetchEntryBytes) {
      prefetch_list[count++] = reinterpret_cast<uintptr_t>(base) + at;
    }
  };
  const Adapter::LoraWeights* const* loras = &weights_[which * groups.size()];
  for (size_t group = 0; group < groups.size(); ++group) {
    const Adapter::LoraWeights* lora = loras[group];
    if (lora) add(lora->b + panel * lora->panel_bytes, 0, lora->panel_bytes);
  }
  const bool fetches_a = device_.kernels.products.prefetches_lora_a;
  for (size_t group = 0; fetches_a && group < groups.size(); ++group) {
    if (const Adapter::LoraWeights* lora = loras[group]) {
      const size_t share = lora->a_bytes / lora->matrix->num_panels();
      const size_t begin = groups[group].adapter->largest_a_bytes() + panel * share;
      add(lora->a, begin, begin + share);
    }
  }
  prefetch_list[count] = 0;
  return count > 0;
}

void LoraProducts::expand(int which, int panel, int first_token, int num_tokens,
                          float* sums) const {
  if (items_.empty()) return;
  const auto& groups = by_adapter_->groups;
  for (size_t group = 0; group < groups.size(); ++group) {
    const Adapter::LoraWeights* lora = weights_[which * groups.size() + group];
    if (!lora) continue;
    const uint8_t* b = lora->b + panel * lora->panel_bytes;
    const std::vector<int>& rows = groups[group].rows;
    auto row = std::ranges::lower_bound(rows, first_token);
    const auto has_more = [&] { return row != rows.end() && *row < first_token + num_tokens; };
    while (has_more()) {
      const float* inputs[kItemRows];
      float* outs[kItemRows];
      int count = 0;
      for (; count < kItemRows && has_more(); ++count, ++row) {
        inputs[count] = shrunk(which, *row);
        outs[count] = sums + (*row - first_token) * kPanelRows;
      }
      device_.kernels.products.lora_formats[int(lora->type)].expand(b, lora->rank, inputs, count,
                                                                    outs);
    }
  }
}

}  // namespace sapwood
