// Formats with one scale, and perhaps one offset, for all of a unit.
#pragma once

#include "kernels/formats/tiles.h"

namespace sapwood::SAPWOOD_ISA {

struct Q8_0 : Unit<32, 34, 1> {
  using Tile = SignedTile;
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int, Codebook, Tile& tile) {
    tile.scale = half(unit, 0);
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) tile.set(i, word(unit, i));
  }
};

// A scale, a minimum or else a zero half way up, a word of fifth bits if there are any, and
// nibbles.
template <int kBits, bool kHasMinimum>
struct Legacy : Unit<32, 2 + 2 * kHasMinimum + 4 * kBits, 1 + kHasMinimum> {
  using Tile = OffsetTile<(1 << kBits) - 1>;
  static void rearrange(U32* words)
    requires(kBits == 5)
  {
    words[0] = bits_by_step(words[0]);
  }
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int, Codebook, Tile& tile) {
    tile.scale = Legacy::half(unit, 0);
    tile.offset = kHasMinimum ? Legacy::half(unit, 1) : tile.scale * -float(1 << (kBits - 1));
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.codes[i] = nibbles<Legacy>(unit, kBits - 4, i);
      if constexpr (kBits == 5) tile.codes[i] |= move_bits(Legacy::word(unit, 0), i, 4, 1);
    }
  }
};
using Q4_0 = Legacy<4, false>;
using Q4_1 = Legacy<4, true>;
using Q5_0 = Legacy<5, false>;
using Q5_1 = Legacy<5, true>;

// Our own form of a group of AWQ or GPTQ: an FP32 scale whose lowest byte is the zero, and nibbles.
template <int kColumns>
struct Int4Group : Unit<kColumns, 4 + kColumns / 2, 0> {
  using Tile = OffsetTile<15>;
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    tile.scale = F32(Int4Group::word(unit, 0) & ~0xffu);
    tile.offset = -tile.scale * to_float(byte_of(Int4Group::word(unit, 0), 0));
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.codes[i] = nibbles<Int4Group>(unit, 1 + 4 * block, i);
    }
  }
};

// Eight words hold four blocks of bit pairs.
struct TQ2_0 : Unit<256, 66, 1, 64> {
  using Tile = OffsetTile<3>;
  static constexpr bool kUnrolls = false;
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    tile.offset = -(tile.scale = half(unit, 0));
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.codes[i] = word(unit, block / 4 * 8 + i) >> block % 4 * 2 & 0x03030303;
    }
  }
};

// Runs of 32, 16 and 4 bytes. A byte is a fraction, whose digits in base 3 are the codes.
struct TQ1_0 : Unit<256, 54, 1, 52> {
  using Tile = OffsetTile<3>;
  static constexpr bool kUnrolls = false;
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Codebook, Tile& tile) {
    using U16 = Vector<uint16_t>;
    constexpr uint16_t kPowers[] = {1, 3, 9, 27, 81};
    tile.offset = -(tile.scale = half(unit, 0));
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      const int step = block * kSteps + i;
      const int at = step < 40 ? i : step < 60 ? 8 + i % 4 : 12;
      const uint16_t power = kPowers[step < 40 ? block : step < 60 ? step / 4 - 10 : step - 60];
      const U16 bytes = U16(word(unit, at));
      const U16 even = (bytes * power & 0xff) * 3, odd = ((bytes >> 8) * power & 0xff) * 3;
      tile.codes[i] = U32(even >> 8 | (odd & 0x300));
    }
  }
};

}  // namespace sapwood::SAPWOOD_ISA
