// Goes before a set's kernels in `make emulate-x86`, so that they need only AVX2.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512.h>

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

#undef _mm512_madd_epi16  // SIMDe 0.7's own alias has the wrong parameters.
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm512_stream_ps
#define _mm512_stream_ps simde_mm512_store_ps

// SIMDe 0.7 lacks these four. The kernels only ever select all lanes.
#undef _mm512_maskz_cvtph_ps
#undef _mm512_maskz_cvtps_ph
#undef _mm512_maskz_cvtepi8_epi32
#undef _mm512_mask_i32gather_epi32
#define _mm512_maskz_cvtph_ps(all, x) \
  by_halves<__m512, __m128i>(x, [](auto h) { return _mm256_cvtph_ps(h); })
#define _mm512_maskz_cvtps_ph(all, x, mode) \
  by_halves<__m256i, __m256>(x, [](auto h) { return _mm256_cvtps_ph(h, mode); })
#define _mm512_maskz_cvtepi8_epi32(all, x) \
  by_halves<__m512i, int64_t>(x, [](auto h) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(h)); })
#define _mm512_mask_i32gather_epi32(unused, all, x, table, scale) \
  by_halves<__m512i, __m256i>(                                    \
      x, [=](auto h) { return _mm256_i32gather_epi32((const int*)table, h, scale); })

template <class Result, class Half, class Whole, class Function>
static Result by_halves(Whole whole, Function function) {
  Half halves[2];
  __builtin_memcpy(halves, &whole, sizeof halves);
  const decltype(function(halves[0])) results[] = {function(halves[0]), function(halves[1])};
  return __builtin_bit_cast(Result, results);
}
