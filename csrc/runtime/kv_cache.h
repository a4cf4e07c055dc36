// Where keys and values live. A page holds kPageTokens tokens of every layer, contiguously.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/table.h"
#include "runtime/base.h"
#include "runtime/memory.h"

namespace sapwood {

// One layer's place within a page.
struct KvLayer {
  int num_heads, dim, padded_dim;
  size_t offset, head_bytes;
};

class KvCache {
 public:
  // Unless it `lasts` beyond a layer, as an encoder's need not, every layer has the same place.
  KvCache(const CacheFormat& format, bool lasts) : format(format), lasts_(lasts) {}

  KvLayer add_layer(int num_heads, int dim) {
    require(num_pages_ == 0, "the cache is already allocated");
    const int padded_dim = round_up(dim, kMaxLanes);
    const size_t token_bytes = size_t(dim + padded_dim) * format.cell_bytes + format.scale_bytes;
    const KvLayer layer{num_heads, dim, padded_dim, lasts_ ? used_ : 0, token_bytes * kPageTokens};
    used_ = std::max(used_, layer.offset + num_heads * layer.head_bytes);
    return layer;
  }

  // An odd multiple of 4 KiB: at an even one, a head's pages would share a few L2 cache sets.
  size_t page_bytes() const { return (ceil_div<size_t>(used_, 4096) | 1) * 4096; }
  bool lasts() const { return lasts_; }
  bool has_page(int page_id) const { return page_id >= 0 && page_id < num_pages_; }

  void allocate(int num_pages) {
    require(num_pages > 0, "the cache needs at least one page");
    pages_ = Region(num_pages * page_bytes());
    num_pages_ = num_pages;
  }

  uint8_t* page(int page_id) const { return pages_.data() + page_id * page_bytes(); }
  uint8_t* head(int page_id, const KvLayer& layer, int index) const {
    return page(page_id) + layer.offset + index * layer.head_bytes;
  }
  void copy_page(int source, int target) {
    require(has_page(source) && has_page(target), "a copy names a page outside the cache");
    if (source != target) std::memcpy(page(target), page(source), page_bytes());
  }
  void write_page(int page_id, std::span<const uint8_t> bytes) {
    require(has_page(page_id) && bytes.size() == page_bytes(), "no such page, or the wrong size");
    std::memcpy(page(page_id), bytes.data(), bytes.size());
  }

  const CacheFormat& format;

 private:
  const bool lasts_;
  Region pages_;
  size_t used_ = 0;
  int num_pages_ = 0;
};

}  // namespace sapwood
