// Formats whose units of 256 have a small scale for each block or half block.
#pragma once

#include "kernels/formats/tiles.h"

namespace sapwood::SAPWOOD_ISA {

// With AVX2 on Zen 3, Q5_K decodes 15% faster without, and Q6_K 30%.
constexpr bool kUnrollsLongLoops = kLanes > 8;

// Four words of nibble pairs (multiplier, count), then 16 words of bit pairs in two runs of 4
// blocks.
struct Q2_K : Unit<256, 84, 2, 80> {
  using Tile = HalvedOffsetTile;
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    const U32 both = field<16>(unit, 0, block), spread = both | both << 8;
    const U32 first = both & 15, second = both >> 8 & 15;
    tile.scale = half(unit, 0);
    tile.offset = -half(unit, 1);
    tile.multipliers[0] = I16(first | first << 16);
    tile.multipliers[1] = I16(second | second << 16);
    tile.counts = I16(spread >> 4 & 0x000f000f);
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.codes[i] = move_bits(word(unit, 4 + block / 4 * 8 + i), block % 4 * 2, 0, 3);
    }
  }
};

// Eight words of third bits, 16 of bit pairs, and three of 6-bit multipliers.
struct Q3_K : Unit<256, 110, 1, 108> {
  using Tile = HalvedTile<4>;
  static SAPWOOD_INLINE I32 multiplier(const uint8_t* unit, int index) {
    const U32 low = field<4>(unit, 24, index % 8 * 2 + index / 8);
    return I32(low | field<2>(unit, 26, index % 4 * 4 + index / 4) << 4) - 32;
  }
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    tile.scale = half(unit, 0);
    tile.set_multipliers(multiplier(unit, 2 * block), multiplier(unit, 2 * block + 1));
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      const U32 pairs = move_bits(word(unit, 8 + block / 4 * 8 + i), block % 4 * 2, 0, 3);
      tile.codes[i] = pairs | move_bits(word(unit, i), block, 2, 1);
    }
  }
};

// Q4_K and Q5_K: three words of 6-bit scales and minimums, eight words of fifth bits if there are
// any, then nibbles, where eight words hold two blocks.
template <int kBits>
struct ScaledNibbles : Unit<256, 16 + 32 * kBits, 2> {
  using Base = Unit<256, 16 + 32 * kBits, 2>;
  using Base::half, Base::word;
  using Tile = OffsetTile<(1 << kBits) - 1>;
  static constexpr bool kUnrolls = kBits == 4 || kUnrollsLongLoops;

  static SAPWOOD_INLINE F32 six_bits(const uint8_t* unit, int block, int which) {
    const U32 own = word(unit, which) >> 8 * (block % 4);
    if (block < 4) return to_float(I32(own & 63));
    return to_float(I32((word(unit, 2) >> (8 * (block % 4) + 4 * which) & 15) | (own >> 2 & 48)));
  }
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    constexpr int kFirstNibbles = kBits == 5 ? 11 : 3;
    tile.scale = half(unit, 0) * six_bits(unit, block, 0);
    tile.offset = -half(unit, 1) * six_bits(unit, block, 1);
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.codes[i] = word(unit, kFirstNibbles + block / 2 * 8 + i) >> 4 * (block % 2) & kNibbles;
      if constexpr (kBits == 5) tile.codes[i] |= move_bits(word(unit, 3 + i), block, 4, 1);
    }
  }
};
using Q4_K = ScaledNibbles<4>;
using Q5_K = ScaledNibbles<5>;

// 32 words of nibbles, 16 of top bit pairs and 4 of signed multipliers, in two runs of 4 blocks.
struct Q6_K : Unit<256, 210, 1, 208> {
  using Tile = HalvedTile<32>;
  static constexpr bool kUnrolls = kUnrollsLongLoops;
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    const int run = block / 4, part = block % 4;
    const U32 multipliers = word(unit, 48 + block / 2);
    tile.scale = half(unit, 0);
    tile.set_multipliers(signed_byte_of(multipliers, block % 2 * 2),
                         signed_byte_of(multipliers, block % 2 * 2 + 1));
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      const U32 low = word(unit, 16 * run + part % 2 * 8 + i) >> 4 * (part / 2) & kNibbles;
      tile.codes[i] = low | move_bits(word(unit, 32 + 8 * run + i), 2 * part, 4, 3);
    }
  }
};

}  // namespace sapwood::SAPWOOD_ISA
