// AVX-512 with VNNI. portable.h states the contract.
#pragma once

#define SAPWOOD_QUADS true
#include "simd/avx512.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kSignedZero = 128;

SAPWOOD_INLINE I32 add_quads(I32 sums, U32 codes, const int8_t* inputs, int step) {
#ifdef __AVX512VNNI__
  // GCC 12 leaves the broadcast as an instruction of its own, which nearly doubles a loop's length.
  using Four = const int8_t[4];
  asm("vpdpbusd %2%{1to16%}, %1, %0"
      : "+v"(sums)
      : "v"(codes), "m"(reinterpret_cast<Four*>(inputs)[step]));
  return sums;
#else  // Emulated.
  const U32 four = splat_word(inputs + 4 * step);
  return I32(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(four)));
#endif
}

}  // namespace sapwood::SAPWOOD_ISA
