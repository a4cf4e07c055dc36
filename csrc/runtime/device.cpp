#include "runtime/device.h"

#include "runtime/base.h"

namespace sapwood {

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
// clang-format on

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#ifdef SAPWOOD_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512::kKernels);
  }
  // F16C is older than either of these, and older compilers cannot ask for it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back(&avx2::kKernels);
  }
#endif
  found.push_back(&portable::kKernels);
  return found;
}

namespace {

const Kernels& find_kernels(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run " + name + " kernels");
}

int checked_threads(int num_threads) {
  require(num_threads >= 1 && num_threads <= 1024, "the thread count must be from 1 to 1024");
  return num_threads;
}

}  // namespace

Device::Device(const std::string& instruction_set, int num_threads)
    : kernels(find_kernels(instruction_set)), pool(checked_threads(num_threads)) {}

}  // namespace sapwood
