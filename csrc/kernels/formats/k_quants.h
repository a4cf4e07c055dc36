// Formats whose units of 256 have a small scale for each block or half block.
//
// The common ones are packed in the order of use, which a processor's own prefetcher can follow.
#pragma once

#include "kernels/formats/tiles.h"

namespace sapwood::SAPWOOD_ISA {

// With AVX2 on Zen 3, Q5_K decodes 15% faster without unrolling, and Q6_K 30%.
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
    tile.set_scales(half(unit, 0), multiplier(unit, 2 * block), multiplier(unit, 2 * block + 1));
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      const U32 pairs = move_bits(word(unit, 8 + block / 4 * 8 + i), block % 4 * 2, 0, 3);
      tile.codes[i] = pairs | move_bits(word(unit, i), block, 2, 1);
    }
  }
};

// Q4_K and Q5_K: three words of 6-bit scales and minimums, eight words of fifth bits if there are
// any, then nibbles, where eight words hold two blocks. Packed, each block has its own kBits words.
template <int kBits>
struct ScaledNibbles : Unit<256, 16 + 32 * kBits, 2> {
  using Base = Unit<256, 16 + 32 * kBits, 2>;
  using Base::half, Base::word;
  using Tile = OffsetTile<(1 << kBits) - 1>;
  static constexpr bool kUnrolls = kBits == 4 || kUnrollsLongLoops;

  static void rearrange(U32* words) {
    U32 stored[8 * kBits];
    std::memcpy(stored, words + 3, sizeof stored);
    for (int block = 0; block < 8; ++block) {
      const U32* both = stored + 8 * (kBits - 4 + block / 2);
      U32* own = words + 3 + kBits * block;
      for (int i = 0; i < 4; ++i) {
        const int shift = block % 2 * 4;
        own[i] = (both[i] >> shift & kNibbles) | (both[4 + i] >> shift & kNibbles) << 4;
      }
      if constexpr (kBits == 5) {
        own[4] = U32{};
        for (int i = 0; i < kSteps; ++i) own[4] |= (stored[i] >> block & 0x01010101) << i;
      }
    }
  }
  static SAPWOOD_INLINE F32 six_bits(const uint8_t* unit, int block, int which) {
    const U32 own = word(unit, which) >> 8 * (block % 4);
    if (block < 4) return to_float(I32(own & 63));
    return to_float(I32((word(unit, 2) >> (8 * (block % 4) + 4 * which) & 15) | (own >> 2 & 48)));
  }
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    const int first = 3 + kBits * block;
    tile.scale = half(unit, 0) * six_bits(unit, block, 0);
    tile.offset = -half(unit, 1) * six_bits(unit, block, 1);
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.codes[i] = nibbles<Base>(unit, first, i);
      if constexpr (kBits == 5) tile.codes[i] |= move_bits(word(unit, first + 4), i, 4, 1);
    }
  }
};
using Q4_K = ScaledNibbles<4>;
using Q5_K = ScaledNibbles<5>;

// A file has 32 words of nibbles, 16 of top bit pairs and 4 of signed multipliers, in two runs of 4
// blocks. Packed, they lie in the order of use: a word of multipliers, then two blocks of 6 words.
// Each of those has a step in its bytes' low bits, and a third of step 6 or 7 above that.
struct Q6_K : Unit<256, 210, 1, 208> {
  using Tile = HalvedTile<32>;
  static constexpr bool kUnrolls = kUnrollsLongLoops;
  static constexpr int first_word(int block) { return 1 + block / 2 + 6 * block; }

  static void rearrange(U32* words) {
    U32 stored[52];
    std::memcpy(stored, words, sizeof stored);
    for (int block = 0; block < 8; ++block) {
      const int run = block / 4, part = block % 4;
      U32 steps[kSteps];
      for (int i = 0; i < kSteps; ++i) {
        steps[i] = (stored[16 * run + part % 2 * 8 + i] >> 4 * (part / 2) & kNibbles) |
                   (stored[32 + 8 * run + i] >> 2 * part & 0x03030303) << 4;
      }
      words[block / 2 * 13] = stored[48 + block / 2];
      for (int i = 0; i < 6; ++i) {
        words[first_word(block) + i] =
            steps[i] | (steps[6 + i / 3] << (6 - i % 3 * 2) & 0xc0c0c0c0);
      }
    }
  }
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    const U32 multipliers = word(unit, block / 2 * 13);
    tile.set_scales(half(unit, 0), signed_byte_of(multipliers, block % 2 * 2),
                    signed_byte_of(multipliers, block % 2 * 2 + 1));
    tile.codes[6] = tile.codes[7] = U32{};
    SAPWOOD_UNROLL for (int i = 0; i < 6; ++i) {
      const U32 bits = word(unit, first_word(block) + i);
      tile.codes[i] = bits & 0x3f3f3f3f;
      tile.codes[6 + i / 3] |= move_bits(bits, 6, i % 3 * 2, 3);
    }
  }
};

}  // namespace sapwood::SAPWOOD_ISA
