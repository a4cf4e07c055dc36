// Primitives for AVX-512 F, BW, DQ and VL. portable.h states their contract.
#pragma once

#include <immintrin.h>

#define SAPWOOD_LANES 16
#include "simd/types.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kRegisters = 32;

SAPWOOD_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

// The all-lanes mask costs nothing, and GCC 12 warns about the unmasked forms' own headers.
SAPWOOD_INLINE F32 load_halves(const void* source) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(source));
}
SAPWOOD_INLINE void store_halves(void* target, F32 value) {
  store(target, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}

SAPWOOD_INLINE I32 load_signed_bytes(const void* source) {
  return I32(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(source)));
}

SAPWOOD_INLINE U32 look_up_bytes(const void* table, U32 nibbles) {
  const __m512i all = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return U32(_mm512_shuffle_epi8(all, __m512i(nibbles)));
}
SAPWOOD_INLINE U32 look_up_words(const uint32_t* table, U32 indices) {
  return U32(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, __m512i(indices), table, 4));
}

SAPWOOD_INLINE I16 dot_bytes(U32 codes, U32 inputs) {
  return I16(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
}

// The instruction wants one side unsigned, so the weights' signs move to the inputs.
struct SignedCodes {
  U32 magnitudes;
  __mmask64 negative;
};
SAPWOOD_INLINE SignedCodes signed_codes(U32 codes) {
  return {U32(_mm512_abs_epi8(__m512i(codes))), _mm512_movepi8_mask(__m512i(codes))};
}
SAPWOOD_INLINE I16 dot_bytes(SignedCodes weights, U32 inputs) {
  const __m512i bytes = __m512i(inputs);
  const __m512i flipped = _mm512_mask_sub_epi8(bytes, weights.negative, __m512i{}, bytes);
  return dot_bytes(weights.magnitudes, U32(flipped));
}

SAPWOOD_INLINE I32 dot_shorts(I16 a, I16 b) {
  return I32(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

SAPWOOD_INLINE void stream(float* target, F32 value) { _mm512_stream_ps(target, value); }
SAPWOOD_INLINE void end_streaming() { _mm_sfence(); }

SAPWOOD_INLINE bool any_greater(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

}  // namespace sapwood::SAPWOOD_ISA
