// Joining passages that were computed apart: moving their keys and values to other positions, and
// finding the keys to which some queries attend most.
#pragma once

#include "kernels/kv_formats.h"

namespace sapwood::SAPWOOD_ISA {

// A lane is a token. Lanes past the last token read on into the same head, and are dropped.
template <class Kv>
void move_kv(const KvMove& move) {
  using Element = typename Kv::Element;
  const HeadDims dims = move.dims;
  const Element* source = reinterpret_cast<const Element*>(move.source);
  Element* target = reinterpret_cast<Element*>(move.target);
  const auto copy_row = [&](size_t at, size_t bytes) {
    std::memcpy(move.target + at + move.target_slot * bytes,
                move.source + at + move.source_slot * bytes, move.count * bytes);
  };
  copy_row(dims.key * kPageTokens * sizeof(Element), dims.padded * sizeof(Element));
  if constexpr (Kv::kIsScaled) copy_row(scale_offset<Element>(dims, 1, 0), sizeof(float));

  for (int done = 0; done < move.count; done += kLanes) {
    const int from = move.source_slot + done, to = move.target_slot + done;
    const int count = min(kLanes, move.count - done), half = dims.key / 2;
    const auto turned = [&](int d) {
      const int other = d < half ? d + half : d - half;
      return mul_add(Kv::load(source + other * kPageTokens + from), splat(move.sines[d]),
                     Kv::load(source + d * kPageTokens + from) * move.cosines[d]);
    };
    F32 factor = splat(1);
    if constexpr (Kv::kIsScaled) {
      F32 limit = splat(1);
      for (int d = 0; d < dims.key; ++d) limit = max(limit, F32(I32(turned(d)) & 0x7fffffff));
      factor = 127.0f / limit;
      const F32 scales = load<F32>(move.source + scale_offset<Element>(dims, 0, from)) / factor;
      std::memcpy(move.target + scale_offset<Element>(dims, 0, to), &scales, count * sizeof(float));
    }
    for (int d = 0; d < dims.key; ++d) {
      Element elements[kLanes];
      Kv::store(elements, turned(d) * factor);
      std::memcpy(target + d * kPageTokens + to, elements, count * sizeof(Element));
    }
  }
}

// Each weight is rounded to an integer before it is added, so that sums do not depend on the order.
template <class Kv>
void weigh_keys(const KeyWeighing& job) {
  using Element = typename Kv::Element;
  const int num_keys = job.ends[job.num_queries - 1];
  for (int key = 0; key < num_keys; key += kLanes) {
    const uint8_t* page = job.pages[key / kPageTokens];
    const Element* keys = reinterpret_cast<const Element*>(page) + key % kPageTokens;
    F32 sums[kWeighedQueries][1] = {}, scale = splat(job.scale);
    for (int d = 0; d < job.dims.key; ++d) {
      add_outer_product(
          sums, [&](int) { return Kv::load(keys + d * kPageTokens); },
          [&](int q) { return job.queries[q][d]; });
    }
    if constexpr (Kv::kIsScaled) {
      scale *= load<F32>(page + scale_offset<Element>(job.dims, 0, key % kPageTokens));
    }
    SAPWOOD_UNROLL for (int q = 0; q < kWeighedQueries; ++q) {
      const F32 scores = lane_ids() + key < job.ends[q] ? sums[q][0] * scale : splat(-kInfinity);
      store(job.scores + q * job.row_floats + key, scores);
    }
  }
  for (int q = 0; q < job.num_queries; ++q) {
    float* scores = job.scores + q * job.row_floats;
    F32 tops = splat(-kInfinity), sums{};
    for (int key = 0; key < job.ends[q]; key += kLanes) tops = max(tops, load<F32>(scores + key));
    const float top = max_lanes<float>(tops);
    for (int key = 0; key < job.ends[q]; key += kLanes) {
      const F32 weights = exp2(load<F32>(scores + key) - top);
      store(scores + key, weights);
      sums += weights;
    }
    const float unit = kWeightUnit / sum_lanes<float>(sums);
    for (int key = 0; key < job.ends[q]; key += kLanes) {
      const U32 weights = U32(load<F32>(scores + key) * unit + kRounder) - U32(splat(kRounder));
      store(job.weights + key, load<U32>(job.weights + key) + weights);
    }
  }
}

}  // namespace sapwood::SAPWOOD_ISA
