// AVX2 with AVX-VNNI. portable.h states the contract.
#pragma once

#define SAPWOOD_QUADS true
#include "simd/avx2.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kSignedZero = 128;

SAPWOOD_INLINE I32 add_quads(I32 sums, U32 codes, const int8_t* inputs, int step) {
  const U32 four = splat_word(inputs + 4 * step);
  return I32(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(four)));
}

}  // namespace sapwood::SAPWOOD_ISA
