// What the processor that we are running on can do.
#pragma once

#include <vector>

#include "kernels/table.h"

namespace sapwood {

// The kernel sets that this processor can run, fastest first.
std::vector<const Kernels*> supported_kernels();

}  // namespace sapwood
