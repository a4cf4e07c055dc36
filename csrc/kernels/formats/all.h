// Every type of weight that the kernels multiply.
#pragma once

#include "kernels/dense.h"
#include "kernels/formats/blocks.h"
#include "kernels/formats/codebooks.h"
#include "kernels/formats/k_quants.h"
#include "kernels/fp8.h"
#include "kernels/lora.h"
#include "kernels/product_inputs.h"
#include "kernels/quantized.h"

namespace sapwood::SAPWOOD_ISA {

template <template <class> class Product, class Bf16Product>
constexpr Format kFormats[] = {
    Dense<F32Column>::format("F32"),
    Dense<F16Column>::format("F16"),
    Bf16Product::format("BF16"),
    Product<Q8_0>::format("Q8_0"),
    Product<Q4_0>::format("Q4_0"),
    Product<Q4_1>::format("Q4_1"),
    Product<Q5_0>::format("Q5_0"),
    Product<Q5_1>::format("Q5_1"),
    Product<Q2_K>::format("Q2_K"),
    Product<Q3_K>::format("Q3_K"),
    Product<Q4_K>::format("Q4_K"),
    Product<Q5_K>::format("Q5_K"),
    Product<Q6_K>::format("Q6_K"),
    Product<IQ1_S>::format("IQ1_S"),
    Product<IQ1_M>::format("IQ1_M"),
    Product<IQ2_XXS>::format("IQ2_XXS"),
    Product<IQ2_XS>::format("IQ2_XS"),
    Product<IQ2_S>::format("IQ2_S"),
    Product<IQ3_XXS>::format("IQ3_XXS"),
    Product<IQ3_S>::format("IQ3_S"),
    Product<IQ4_NL>::format("IQ4_NL"),
    Product<IQ4_XS>::format("IQ4_XS"),
    Product<TQ1_0>::format("TQ1_0"),
    Product<TQ2_0>::format("TQ2_0"),
    Product<MXFP4>::format("MXFP4"),
    Product<NVFP4>::format("NVFP4"),
    Product<Int4Group<32>>::format("INT4_32"),
    Product<Int4Group<64>>::format("INT4_64"),
    Product<Int4Group<128>>::format("INT4_128"),
    Fp8::format("FP8"),
};

// A set with matrix instructions brings its own products.
template <template <class> class Product = Quantized, class Bf16Product = Dense<BF16Column>>
constexpr ProductKernels product_kernels(ProductKernels::Stage split = nullptr,
                                         size_t tile_bytes = 384 << 10) {
  return {.formats = kFormats<Product, Bf16Product>,
          .num_formats = sizeof kFormats<Product, Bf16Product> / sizeof(Format),
          .lora_formats = {kLoraFormat<LoraDtype::kF32>, kLoraFormat<LoraDtype::kF16>,
                           kLoraFormat<LoraDtype::kBF16>},
          .prefetches_lora_a = !kHasAmx,
          .tile_bytes = tile_bytes,
          .stage = {quantize, copy_blocks, split},
          .add_bias = add_bias};
}

}  // namespace sapwood::SAPWOOD_ISA
