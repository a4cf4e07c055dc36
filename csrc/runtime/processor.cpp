#include "runtime/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace sapwood {

// clang-format off
namespace avx512_vnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

#if defined(__x86_64__)

namespace {

// Older compilers' built-ins know neither F16C nor AVX-VNNI.
bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && c >> 29 & 1;
}
bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

}  // namespace

std::vector<const Kernels*> supported_kernels() {
#ifdef SAPWOOD_SIMDE
  constexpr bool kIsEmulated = true;
#else
  constexpr bool kIsEmulated = false;
#endif
  std::vector<const Kernels*> found;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c()) {
    if (kIsEmulated || (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))) {
      if (kIsEmulated || __builtin_cpu_supports("avx512vnni"))
        found.push_back(&avx512_vnni::kKernels);
      found.push_back(&avx512::kKernels);
    }
    if (kIsEmulated || has_avx_vnni()) found.push_back(&avx_vnni::kKernels);
    found.push_back(&avx2::kKernels);
  }
  found.push_back(&portable::kKernels);
  return found;
}

#else

std::vector<const Kernels*> supported_kernels() {
#if defined(__aarch64__) && defined(__APPLE__)
  return {&neon::kKernels, &portable::kKernels};
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return {&neon::kKernels, &portable::kKernels};
#endif
  return {&portable::kKernels};
}

#endif

}  // namespace sapwood
