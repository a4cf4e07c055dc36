// Quantised weight formats. Each is a small unpacker from its packed unit into a common tile.
//
// Packing transposes kLanes rows so that a lane is a row: first each of the unit's FP16 scales,
// then each of its 32-bit words. An unpacker therefore reads like scalar code for one row.
#pragma once

#include "kernels/table.h"
#include "simd/vector.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kSteps = kBlock / 4;  // A lane multiplies four codes at a time.
constexpr uint32_t kNibbles = 0x0f0f0f0f;

// A tile is one block of kLanes rows. `add_product` sums a block exactly, in integers, and scales
// it once; `weight` is the value of one column.

SAPWOOD_INLINE I32 byte_of(U32 word, int index) { return I32(word >> 8 * index & 0xff); }
SAPWOOD_INLINE I32 signed_byte_of(U32 word, int index) {
  return I32(word << (24 - 8 * index)) >> 24;
}

// Sums steps [kFirst, kEnd) in 16 bits for as long as kMaxCode allows, then widens.
template <int kMaxCode, int kFirst = 0, int kEnd = kSteps, class Codes>
SAPWOOD_INLINE I32 dot_steps(const Codes* codes, const QuantizedBlock& input,
                             I16 multiplier = I16{} + 1) {
  constexpr int kChain = 32767 / (2 * 127 * kMaxCode);
  I32 total{};
  SAPWOOD_UNROLL for (int chain = kFirst; chain < kEnd; chain += kChain) {
    I16 sums{};
    SAPWOOD_UNROLL for (int i = 0; i < kChain; ++i) {
      sums += dot_bytes(codes[chain + i], splat_word(input.codes + 4 * (chain + i)));
    }
    total += dot_shorts(sums, multiplier);
  }
  return total;
}

// weight = scale * code, with codes of -128..127.
struct SignedTile {
  static constexpr int kStrips = 1;
  U32 words[kSteps];
  SignedCodes codes[kSteps];
  F32 scale;

  SAPWOOD_INLINE F32 add_product(const QuantizedBlock& input, F32 sum) const {
    return mul_add(to_float(dot_steps<128>(codes, input)), scale * input.scale, sum);
  }
  F32 weight(int column) const {
    return scale * to_float(signed_byte_of(words[column / 4], column % 4));
  }
};

// weight = scale * code + offset, with codes of 0..kMaxCode.
template <int kMaxCode>
struct OffsetTile {
  static constexpr int kStrips = kRegisters / 16;
  U32 codes[kSteps];
  F32 scale, offset;

  SAPWOOD_INLINE F32 add_product(const QuantizedBlock& input, F32 sum) const {
    const F32 dot = to_float(dot_steps<kMaxCode>(codes, input));
    return mul_add(dot, scale * input.scale, mul_add(offset, splat(input.sum), sum));
  }
  F32 weight(int column) const {
    return scale * to_float(byte_of(codes[column / 4], column % 4)) + offset;
  }
};

// weight = scale * (its half block's multiplier) * (code - kZero), with codes under 2 * kZero.
template <int kZero>
struct HalvedTile {
  static constexpr int kStrips = kRegisters / 16;
  U32 codes[kSteps];
  I16 multipliers[2], zeros;
  F32 scale;

  SAPWOOD_INLINE void set_multipliers(I32 first, I32 second) {
    const U32 low = U32(first) & 0xffff, high = U32(second) << 16;
    multipliers[0] = I16(low | low << 16);
    multipliers[1] = I16(high | high >> 16);
    zeros = I16(low | high) * int16_t{-kZero};
  }
  SAPWOOD_INLINE F32 add_product(const QuantizedBlock& input, F32 sum) const {
    const I32 dot = dot_shorts(zeros, I16(splat_word(input.half_sums))) +
                    dot_steps<2 * kZero, 0, kSteps / 2>(codes, input, multipliers[0]) +
                    dot_steps<2 * kZero, kSteps / 2>(codes, input, multipliers[1]);
    return mul_add(to_float(dot), scale * input.scale, sum);
  }
  F32 weight(int column) const {
    const F32 multiplier = to_float(I32(multipliers[column / 16]) >> 16);
    return scale * multiplier * to_float(byte_of(codes[column / 4], column % 4) - kZero);
  }
};

// A unit of kBytes for kColumns weights, with kHalves FP16 scales at kHalvesAt.
template <int kColumns, int kBytes, int kHalves, int kHalvesAt = 0>
struct Unit {
  static constexpr int kUnitColumns = kColumns, kUnitBytes = kBytes;
  static constexpr int kNumHalves = kHalves, kHalvesOffset = kHalvesAt;
  static constexpr int kWordsOffset = kHalvesAt == 0 ? 2 * kHalves : 0;

  static SAPWOOD_INLINE F32 half(const uint8_t* unit, int index) {
    return load_halves(unit + 2 * kLanes * index);
  }
  static SAPWOOD_INLINE U32 word(const uint8_t* unit, int index) {
    return load<U32>(unit + 2 * kLanes * kHalves + kVectorBytes * index);
  }
  // A format may reorder the bits of a word as it is packed.
  static uint32_t rearrange(int, uint32_t bits) { return bits; }
};

struct Q8_0 : Unit<32, 34, 1> {
  using Tile = SignedTile;
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int, Tile& tile) {
    tile.scale = half(unit, 0);
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.words[i] = word(unit, i);
      tile.codes[i] = signed_codes(tile.words[i]);
    }
  }
};

// Low nibbles are columns 0..15, high nibbles 16..31.
struct Q4_0 : Unit<32, 18, 1> {
  using Tile = OffsetTile<15>;
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int, Tile& tile) {
    tile.scale = half(unit, 0);
    tile.offset = tile.scale * -8.0f;
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.codes[i] = word(unit, i % 4) >> 4 * (i / 4) & kNibbles;
    }
  }
};

// Bit `bit` of each byte, moved to bit `target`, with the `mask` of bits from there.
SAPWOOD_INLINE U32 move_bits(U32 bytes, int bit, int target, uint32_t mask) {
  return (bit < target ? bytes << (target - bit) : bytes >> (bit - target)) &
         (mask << target) * 0x01010101;
}

// A word of fifth bits, then nibbles as in Q4_0.
struct Q5_0 : Unit<32, 22, 1> {
  using Tile = OffsetTile<31>;
  // Column 4i + b goes to bit i of byte b, where one shift finds it.
  static uint32_t rearrange(int index, uint32_t bits) {
    if (index > 0) return bits;
    uint32_t moved = 0;
    for (int i = 0; i < kSteps; ++i) moved |= ((bits >> 4 * i & 15) * 0x204081 & 0x01010101) << i;
    return moved;
  }
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int, Tile& tile) {
    tile.scale = half(unit, 0);
    tile.offset = tile.scale * -16.0f;
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      const U32 nibbles = word(unit, 1 + i % 4) >> 4 * (i / 4) & kNibbles;
      tile.codes[i] = nibbles | move_bits(word(unit, 0), i, 4, 1);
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

  static SAPWOOD_INLINE F32 six_bits(const uint8_t* unit, int block, int which) {
    const U32 own = word(unit, which) >> 8 * (block % 4);
    if (block < 4) return to_float(I32(own & 63));
    return to_float(I32((word(unit, 2) >> (8 * (block % 4) + 4 * which) & 15) | (own >> 2 & 48)));
  }
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Tile& tile) {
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
  static SAPWOOD_INLINE void unpack(const uint8_t* unit, int block, Tile& tile) {
    const int run = block / 4, part = block % 4;
    const U32 multipliers = word(unit, 48 + block / 2);
    tile.scale = half(unit, 0);
    tile.set_multipliers(signed_byte_of(multipliers, block % 2 * 2),
                         signed_byte_of(multipliers, block % 2 * 2 + 1));
    SAPWOOD_UNROLL for (int i = 0; i < kSteps; ++i) {
      const U32 nibbles = word(unit, 16 * run + part % 2 * 8 + i) >> 4 * (part / 2) & kNibbles;
      tile.codes[i] = nibbles | move_bits(word(unit, 32 + 8 * run + i), 2 * part, 4, 3);
    }
  }
};

}  // namespace sapwood::SAPWOOD_ISA
