#include "runtime/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "runtime/self_check.h"
#include "runtime/system.h"

namespace sapwood {

// clang-format off
namespace avx512_vnni { extern const Kernels kKernels; }
namespace amx { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon_i8mm { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

#if defined(__x86_64__)

namespace {

// Older compilers' built-ins know none of F16C, AVX-VNNI and AMX.
bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
}
[[maybe_unused]] bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
[[maybe_unused]] bool has_amx() {
#ifdef SAPWOOD_AMX_MODEL
  return true;
#else
  constexpr unsigned kBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kBf16TileInt8) == kBf16TileInt8 &&
         system::request_amx();
#endif
}

}  // namespace

std::vector<const Kernels*> supported_kernels([[maybe_unused]] bool tries_matrices) {
#ifdef SAPWOOD_SIMDE
  constexpr bool kIsEmulated = true;
#else
  [[maybe_unused]] constexpr bool kIsEmulated = false;
#endif
  std::vector<const Kernels*> found;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
#ifndef SAPWOOD_AVX2_ONLY
    if (kIsEmulated || (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))) {
      if (kIsEmulated || __builtin_cpu_supports("avx512vnni")) {
        if (tries_matrices && has_amx() && products_agree(amx::kKernels, avx512_vnni::kKernels)) {
          found.push_back(&amx::kKernels);
        }
        found.push_back(&avx512_vnni::kKernels);
      }
      found.push_back(&avx512::kKernels);
    }
    if (kIsEmulated || has_avx_vnni()) found.push_back(&avx_vnni::kKernels);
#endif
    found.push_back(&avx2::kKernels);
  }
  found.push_back(&portable::kKernels);
  return found;
}

#else

std::vector<const Kernels*> supported_kernels([[maybe_unused]] bool tries_matrices) {
  std::vector<const Kernels*> found;
#if defined(__aarch64__)
  if (system::has_arm_dot_products()) {
    if (tries_matrices && system::has_arm_matrix_products() &&
        products_agree(neon_i8mm::kKernels, neon::kKernels)) {
      found.push_back(&neon_i8mm::kKernels);
    }
    found.push_back(&neon::kKernels);
  }
#endif
  found.push_back(&portable::kKernels);
  return found;
}

#endif

}  // namespace sapwood
