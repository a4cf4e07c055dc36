// Asks for weights before they are needed. One stream of decoding is bound by this.
#pragma once

#include "simd/vector.h"

namespace sapwood::SAPWOOD_ISA {

constexpr int kLineBytes = 64;
#ifndef PF_DIST
#define PF_DIST 4096
#endif
#ifndef PF_HINT
#define PF_HINT 2
#endif
constexpr int kPrefetchBytes = PF_DIST;

// A prefetch never faults, so the address may lie past the end of the weights.
SAPWOOD_INLINE void prefetch(const void* base, size_t offset, int bytes) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + offset;
  SAPWOOD_UNROLL for (int i = 0; i < bytes; i += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + i), 0, PF_HINT);
  }
}

}  // namespace sapwood::SAPWOOD_ISA
