#include "runtime/device.h"

#include "runtime/base.h"

namespace sapwood {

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
