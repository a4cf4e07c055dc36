// Products with quantised weights.
//
// A tile is unpacked into registers once and every token then passes over it, so one loop serves
// one token or a hundred, and each sum grows block by block in the same order either way.
#pragma once

#include "kernels/formats.h"
#include "kernels/prefetch.h"

namespace sapwood::SAPWOOD_ISA {

// A strip is kLanes rows, and a group is the strips that fit in registers together. A panel is
// laid out in the order that it is read: [group][unit][strip].
template <class Q>
struct Quantized {
  using Tile = typename Q::Tile;
  static constexpr int kStrips = Tile::kStrips;
  static constexpr int kGroupRows = kStrips * kLanes;
  static constexpr int kStripBytes = Q::kUnitBytes * kLanes;
  static constexpr int kUnitBlocks = Q::kUnitColumns / kBlock;

  static size_t unit_offset(int num_units, int row, int unit) {
    const size_t group = row / kGroupRows;
    return ((group * num_units + unit) * kStrips + row % kGroupRows / kLanes) * kStripBytes;
  }

  static void pack(const uint8_t* rows, int num_rows, size_t row_bytes, int num_units,
                   uint8_t* panel) {
    constexpr int kNumWords = (Q::kUnitBytes - 2 * Q::kNumHalves) / 4;
    for (int unit = 0; unit < num_units; ++unit) {
      for (int row = 0; row < num_rows; ++row) {
        const uint8_t* source = rows + row * row_bytes + size_t(unit) * Q::kUnitBytes;
        uint8_t* halves = panel + unit_offset(num_units, row, unit);
        uint8_t* words = halves + 2 * kLanes * Q::kNumHalves;
        const int lane = row % kLanes;
        for (int i = 0; i < Q::kNumHalves; ++i) {
          store(halves + 2 * (i * kLanes + lane),
                load<uint16_t>(source + Q::kHalvesOffset + 2 * i));
        }
        for (int i = 0; i < kNumWords; ++i) {
          const uint32_t word = load<uint32_t>(source + Q::kWordsOffset + 4 * i);
          store(words + 4 * (i * kLanes + lane), Q::rearrange(i, word));
        }
      }
    }
  }

  static void read_row(const uint8_t* panel, int num_units, int row, float* out) {
    for (int block = 0; block < num_units * kUnitBlocks; ++block) {
      Tile tile;
      const uint8_t* unit = panel + unit_offset(num_units, row, block / kUnitBlocks);
      Q::unpack(unit, block % kUnitBlocks, tile);
      SAPWOOD_UNROLL for (int i = 0; i < kBlock; ++i)* out++ = tile.weight(i)[row % kLanes];
    }
  }

  static SAPWOOD_INLINE void multiply_group(const uint8_t* weights, int num_units,
                                            const QuantizedBlock* input, int num_tokens,
                                            float* __restrict out) {
    constexpr int kBlockBytes = kStrips * kStripBytes / kUnitBlocks;
    for (int unit = 0; unit < num_units; ++unit, weights += kStrips * kStripBytes) {
      SAPWOOD_UNROLL for (int block = 0; block < kUnitBlocks; ++block) {
        prefetch(weights, kPrefetchBytes + block * kBlockBytes, kBlockBytes);
        Tile tiles[kStrips];
        SAPWOOD_UNROLL for (int s = 0; s < kStrips; ++s) {
          Q::unpack(weights + s * kStripBytes, block, tiles[s]);
        }
        for (int t = 0; t < num_tokens; ++t, ++input) {
          SAPWOOD_UNROLL for (int s = 0; s < kStrips; ++s) {
            float* sums = out + t * kPanelRows + s * kLanes;
            store(sums, tiles[s].add_product(*input, load<F32>(sums)));
          }
        }
      }
    }
  }

  static void multiply(const uint8_t* panel, int num_units, const void* inputs, int num_tokens,
                       float* out) {
    const auto* blocks = static_cast<const QuantizedBlock*>(inputs);
    std::memset(out, 0, sizeof(float) * num_tokens * kPanelRows);
    for (int row = 0; row < kPanelRows; row += kGroupRows) {
      const uint8_t* group = panel + unit_offset(num_units, row, 0);
      if (num_tokens == 1) {  // The same loop, which the compiler can now keep in registers.
        multiply_group(group, num_units, blocks, 1, out + row);
      } else {
        multiply_group(group, num_units, blocks, num_tokens, out + row);
      }
    }
  }

  static constexpr Format format(const char* name) {
    return {name, true, Q::kUnitColumns, Q::kUnitBytes, pack, read_row, multiply};
  }
};

}  // namespace sapwood::SAPWOOD_ISA
