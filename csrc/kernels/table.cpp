// Compiled once for each instruction set, into a namespace of that name.
#include "kernels/table.h"

#include "kernels/attention.h"
#include "kernels/dense.h"
#include "kernels/logits.h"
#include "kernels/quantized.h"
#include "kernels/rows.h"

namespace sapwood::SAPWOOD_ISA {

constexpr Format kFormats[] = {
    Dense<F32Column>::format("F32"),   Dense<F16Column>::format("F16"),
    Dense<BF16Column>::format("BF16"), Quantized<Q8_0>::format("Q8_0"),
    Quantized<Q4_0>::format("Q4_0"),   Quantized<Q5_0>::format("Q5_0"),
    Quantized<Q4_K>::format("Q4_K"),   Quantized<Q5_K>::format("Q5_K"),
    Quantized<Q6_K>::format("Q6_K"),
};

extern constexpr Kernels kKernels = {
    .name = SAPWOOD_ISA_NAME,
    .formats = kFormats,
    .num_formats = sizeof kFormats / sizeof kFormats[0],
    .quantize = quantize,
    .rms_norm = rms_norm,
    .add = add,
    .rotate = rotate,
    .silu_gate = silu_gate,
    .caches = {cache_format<HalfCells>(), cache_format<ByteCells>()},
    .fold = fold,
    .maximum = maximum,
    .find_above = find_above,
    .count_above = count_above,
    .keep_allowed = keep_allowed,
    .sum_above = sum_above,
    .exponentiate = exponentiate,
    .race = race,
};

}  // namespace sapwood::SAPWOOD_ISA
