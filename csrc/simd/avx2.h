// Primitives for AVX2 with FMA and F16C. portable.h states their contract.
#pragma once

#include <immintrin.h>

#define SAPWOOD_LANES 8
#include "simd/types.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kRegisters = 16;

SAPWOOD_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
SAPWOOD_INLINE F32 load_halves(const void* source) {
  return _mm256_cvtph_ps(load<__m128i>(source));
}
SAPWOOD_INLINE void store_halves(void* target, F32 value) {
  store(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

SAPWOOD_INLINE I32 load_signed_bytes(const void* source) {
  return I32(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
}

SAPWOOD_INLINE U32 look_up_bytes(const void* table, U32 nibbles) {
  const __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return U32(_mm256_shuffle_epi8(both, __m256i(nibbles)));
}
// The words for lanes 2 * pair and the next, repeated.
SAPWOOD_INLINE __m256i look_up_pair(const uint32_t* table, U32 indices, int pair) {
  const uint64_t both = Vector<uint64_t, kLanes / 2>(indices)[pair];
  return _mm256_blend_epi32(_mm256_set1_epi32(int(table[uint32_t(both)])),
                            _mm256_set1_epi32(int(table[both >> 32])), 0xaa);
}
// On Zen 3, IQ3_S decodes 18% faster this way than with the gather instruction.
SAPWOOD_INLINE U32 look_up_words(const uint32_t* table, U32 indices) {
  const __m256i low =
      _mm256_blend_epi32(look_up_pair(table, indices, 0), look_up_pair(table, indices, 1), 0xcc);
  const __m256i high =
      _mm256_blend_epi32(look_up_pair(table, indices, 2), look_up_pair(table, indices, 3), 0xcc);
  return U32(_mm256_blend_epi32(low, high, 0xf0));
}

SAPWOOD_INLINE I16 dot_bytes(U32 codes, U32 inputs) {
  return I16(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
}

// The instruction wants one side unsigned, so the weights' signs move to the inputs.
struct SignedCodes {
  U32 magnitudes, signs;
};
SAPWOOD_INLINE SignedCodes signed_codes(U32 codes) {
  return {U32(_mm256_abs_epi8(__m256i(codes))), codes};
}
SAPWOOD_INLINE I16 dot_bytes(SignedCodes weights, U32 inputs) {
  const __m256i flipped = _mm256_sign_epi8(__m256i(inputs), __m256i(weights.signs));
  return dot_bytes(weights.magnitudes, U32(flipped));
}

SAPWOOD_INLINE I32 dot_shorts(I16 a, I16 b) {
  return I32(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

SAPWOOD_INLINE void stream(float* target, F32 value) { _mm256_stream_ps(target, value); }
SAPWOOD_INLINE void end_streaming() { _mm_sfence(); }

SAPWOOD_INLINE bool any_greater(F32 a, F32 b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}

}  // namespace sapwood::SAPWOOD_ISA
