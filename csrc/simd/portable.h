// Primitives for any processor, in plain 128-bit vector arithmetic. Their contract is stated here.
#pragma once

#define SAPWOOD_LANES 4
#include "simd/types.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kRegisters = 16;

// Rounds twice here and once elsewhere: bits are promised per instruction set.
SAPWOOD_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return a * b + c; }

// Widens one IEEE half per lane.
SAPWOOD_INLINE F32 load_halves(const void* source) {
  const U32 bits = __builtin_convertvector(load<Vector<uint16_t, kLanes>>(source), U32);
  const I32 magnitude = I32(bits & 0x7fff);
  const I32 normal = (magnitude << 13) + (112 << 23);
  const I32 subnormal = I32(to_float(magnitude) * 0x1p-24f);
  const I32 finite = magnitude < 0x400 ? subnormal : normal;
  return F32(U32(magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

// Rounds to the nearest half, ties to even. Finite values must lie within a half's range.
SAPWOOD_INLINE void store_halves(void* target, F32 value) {
  const U32 magnitude = U32(value) & 0x7fffffff;
  const U32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 subnormal = U32(F32(magnitude) + 0.5f) - 0x3f000000;  // The adder does the rounding.
  const U32 finite = magnitude < (113u << 23) ? subnormal : normal;
  const U32 bits = (magnitude > 0x7f800000 ? U32{} + 0x7e00 : finite) | (U32(value) >> 16 & 0x8000);
  store(target, __builtin_convertvector(bits, Vector<uint16_t, kLanes>));
}

// Widens one byte per lane.
SAPWOOD_INLINE I32 load_signed_bytes(const void* source) {
  return __builtin_convertvector(load<Vector<int8_t, kLanes>>(source), I32);
}

// Replaces each byte, of 0..15, by that byte of a table.
inline U32 look_up_bytes(const void* table, U32 nibbles) {
  auto bytes = Vector<uint8_t>(nibbles);
  for (int i = 0; i < kVectorBytes; ++i) bytes[i] = static_cast<const uint8_t*>(table)[bytes[i]];
  return U32(bytes);
}
SAPWOOD_INLINE U32 look_up_words(const uint32_t* table, U32 indices) {
  return U32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

SAPWOOD_INLINE I16 even_bytes(U32 bytes) { return I16(Vector<uint16_t>(bytes) << 8) >> 8; }
SAPWOOD_INLINE I16 odd_bytes(U32 bytes) { return I16(bytes) >> 8; }

// A set that has quads may leave out dot_bytes and SignedCodes, and supplies these:
//   add_quads(sums, codes, inputs, step)  adds to each lane the products of its four codes with
//                                         inputs[4 * step] and the next three.
//   kSignedZero                           is the code for 0 where codes may be any byte: 128 if
//                                         add_quads takes them as unsigned, or else 0.

// Multiplies bytes and adds neighbours. Codes are 0..127 and inputs -127..127.
SAPWOOD_INLINE I16 dot_bytes(U32 codes, U32 inputs) {
  return even_bytes(codes) * even_bytes(inputs) + odd_bytes(codes) * odd_bytes(inputs);
}

// Codes of -128..127, in the form that this instruction set multiplies fastest.
struct SignedCodes {
  U32 codes;
};
SAPWOOD_INLINE SignedCodes signed_codes(U32 codes) { return {codes}; }
SAPWOOD_INLINE I16 dot_bytes(SignedCodes weights, U32 inputs) {
  return dot_bytes(weights.codes, inputs);
}

// Multiplies 16-bit integers and adds neighbours.
SAPWOOD_INLINE I32 dot_shorts(I16 a, I16 b) {
  return (I32(U32(a) << 16) >> 16) * (I32(U32(b) << 16) >> 16) + (I32(a) >> 16) * (I32(b) >> 16);
}

// Stores an aligned vector, around the caches if that is possible. Other threads may not see it
// until end_streaming().
SAPWOOD_INLINE void stream(float* target, F32 value) { store(target, value); }
SAPWOOD_INLINE void end_streaming() {}

// Whether any lane of `a` is greater than that of `b`.
SAPWOOD_INLINE bool any_greater(F32 a, F32 b) {
  const I32 greater = a > b;
  return greater[0] | greater[1] | greater[2] | greater[3];
}

}  // namespace sapwood::SAPWOOD_ISA
