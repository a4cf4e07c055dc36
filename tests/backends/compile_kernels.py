"""Compiles every Triton kernel for one target, with no GPU: `python -m ... cuda 90 bfloat16`.

The launchers are run with their kernels stubbed out, so what compiles is what they would launch,
with the same constants, alignment and options. Prints each kernel's name and shared memory.
"""

import sys
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from benchmarks.synthetic import random_quantized
from sapwood.backends.gpu.adapters import StackedLora
from sapwood.backends.gpu.inputs import BatchInputs
from sapwood.backends.gpu.kernels.fused import FusedKernels
from sapwood.backends.gpu.kernels.plain import RopeTable, SamplingSettings
from sapwood.backends.gpu.kernels.plain_recurrent import DeltaRule
from sapwood.backends.gpu.matrix import Matrix
from sapwood.backends.gpu.pages import Pages
from sapwood.backends.packing import pack_batch
from sapwood.core.batch import Chunk


def launch_everything(dtype):
    fast, invariant = (FusedKernels(invariant=x, num_processors=132) for x in (False, True))
    x, weight = torch.zeros(64, 4096, dtype=dtype), torch.zeros(4096)
    fast.rms_norm(x, weight[:128], 1e-5)
    fast.add_norm(x, x, weight, 1e-5)
    fast.activate("silu", x, x)
    fast.activate("gelu_tanh", x)
    fast.activate("gelu", x)
    fast.activate("sigmoid", x)
    slots = x.view(2, 32, 4096)
    fast.add_lora(x, x, StackedLora(slots, slots, torch.zeros(2).int()), torch.zeros(1, 17).int())
    for kind in ("Q8_0", "Q5_1", "INT4_128", "Q2_K", "Q4_K", "Q6_K"):  # Every branch between them.
        stored = random_quantized(np.random.default_rng(0), kind, 64, 4096)
        fast.multiply(x[:1], matrix := Matrix.load([stored], dtype, x.device))
    fast.multiply(x, matrix)
    fast.multiply_groups(x[:4], matrix, torch.tensor([1, 3]))
    invariant.multiply(x, Matrix(64, 4096, None, {"dense": x}))

    for kernels, num_tokens, rope, cells in (
        (fast, 1, RopeTable(weight[:64], 1.0), torch.int8),
        (invariant, 16, None, dtype),
    ):
        pages = Pages(cells, x.device)
        pages.add_layer(8, 128)
        pages.allocate(4)
        [cache] = pages.layers
        packed = pack_batch([Chunk([0] * num_tokens, 0, [0])], num_tokens)
        inputs = BatchInputs.from_views(packed.views(torch.from_numpy(packed.words)), num_tokens)
        inputs = replace(inputs, shared_tiles=inputs.tiles) if kernels is fast else inputs
        q = x[:num_tokens]
        kernels.rope_and_store(q, q[:, :1024], q[:, :1024], rope, cache, inputs)
        kernels.attend(q, cache, inputs, 0.1, None, 50.0 if kernels is invariant else None)

    inputs = replace(inputs, chunks=inputs.tiles)
    fast.causal_conv(x, torch.zeros(4, 4096), pages.state(0), inputs)
    rule = DeltaRule(128, 128, torch.zeros(32).int(), weight[:32], weight[:32])
    fast.gated_delta_rule([x, x, x, x[:, :32], x[:, :32]], rule, pages.state(0), inputs)

    logits = torch.zeros(1, 128256)
    fast.sample(
        logits, logits.clone(), SamplingSettings(torch.zeros(1, 5).int(), torch.zeros(1, 3))
    )


def main(family, architecture, dtype):
    is_cuda = family == "cuda"
    target = GPUTarget(
        family, int(architecture) if is_cuda else architecture, 32 if is_cuda else 64
    )
    backend = make_backend(target)

    def compile_instead(kernel, *arguments, grid, warmup, **keywords):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
        compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        assert compiled.asm["cubin" if is_cuda else "hsaco"]
        print(kernel.__name__, compiled.metadata.shared, flush=True)

    JITFunction.run = compile_instead
    launch_everything(getattr(torch, dtype))


if __name__ == "__main__":
    main(*sys.argv[1:])
