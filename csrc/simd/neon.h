// Primitives for 64-bit Arm with the dot-product instructions. portable.h states their contract.
#pragma once

#include <arm_neon.h>

#define SAPWOOD_LANES 4
#define SAPWOOD_QUADS true
#include "simd/types.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kRegisters = 32;

SAPWOOD_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
SAPWOOD_INLINE F32 load_halves(const void* source) {
  return vcvt_f32_f16(load<float16x4_t>(source));
}
SAPWOOD_INLINE void store_halves(void* target, F32 value) { store(target, vcvt_f16_f32(value)); }

SAPWOOD_INLINE I32 load_signed_bytes(const void* source) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(source)))));
}

SAPWOOD_INLINE U32 look_up_bytes(const void* table, U32 nibbles) {
  return U32(vqtbl1q_u8(load<uint8x16_t>(table), uint8x16_t(nibbles)));
}
SAPWOOD_INLINE U32 look_up_words(const uint32_t* table, U32 indices) {
  return U32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

constexpr int kSignedZero = 0;

// One load serves four steps. The lane has to be a literal.
SAPWOOD_INLINE I32 add_quads(I32 sums, U32 codes, const int8_t* inputs, int step) {
  const int8x16_t weights = int8x16_t(codes), sixteen = vld1q_s8(inputs + step / 4 * 16);
  return step % 4 == 0   ? vdotq_laneq_s32(sums, weights, sixteen, 0)
         : step % 4 == 1 ? vdotq_laneq_s32(sums, weights, sixteen, 1)
         : step % 4 == 2 ? vdotq_laneq_s32(sums, weights, sixteen, 2)
                         : vdotq_laneq_s32(sums, weights, sixteen, 3);
}

SAPWOOD_INLINE I32 dot_shorts(I16 a, I16 b) {
  return vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

// Arm cores notice a run of whole lines, and stop reading them in by themselves.
SAPWOOD_INLINE void stream(float* target, F32 value) { store(target, value); }
SAPWOOD_INLINE void end_streaming() {}

SAPWOOD_INLINE bool any_greater(F32 a, F32 b) { return vmaxvq_u32(vcgtq_f32(a, b)); }

}  // namespace sapwood::SAPWOOD_ISA
