"""One build holds every variant, and each processor gets only those that it can run."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.native import INSTRUCTION_SETS

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64")
    or "SAPWOOD_TEST_NATIVE" in os.environ,
    reason="needs the usual build, on x86 Linux",
)

AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
NEEDS = {
    "amx": AVX512 | {"avx512_vnni", "amx_tile", "amx_int8", "amx_bf16"},
    "avx512_vnni": AVX512 | {"avx512_vnni"},
    "avx512": AVX512,
    "avx_vnni": AVX2 | {"avx_vnni"},
    "avx2": AVX2,
    "portable": set(),
}

# The linker keeps one copy of an inline function, and it may be from any variant. So this runs
# each part of the runtime too.
STEP = """
import numpy as np
from sapwood.core.ops.attention import AttentionSpec
from sapwood.core.ops.experts import RouterSpec
from sapwood.core.ops.products import Linear, Mlp
from sapwood.core.ops.rope import Rope
from tests.support.native import INSTRUCTION_SETS, Chunk, SampleSpec, record, weight

table = np.random.default_rng(0).standard_normal((64, 64))
layers = [Linear(weight(table, dtype)) for dtype in ("Q8_0", "Q4_0", "BF16")]

def body(ops, x):
    x = ops.rope(ops.rms_norm(x, weight(table[0]), 0.1), Rope((0.5,) * 8, 1))
    x = ops.add(x, ops.attention(x, x, x, AttentionSpec(16, 0.2)))
    x = ops.experts(x, ops.route(x, RouterSpec(2, True)), [Mlp(*layers)] * 64)
    return ops.linear(x, layers[0])[0]

draw = SampleSpec(temperature=1, top_p=0.9, top_k=5, num_logprobs=2)
[(token, *_)] = record(INSTRUCTION_SETS[0], body, table).step([Chunk([1, 2, 3], 0, [0], [draw])])
assert token >= 0
print(*INSTRUCTION_SETS)
"""


def test_this_processor_gets_every_variant_that_linux_says_it_has():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert [name for name, needs in NEEDS.items() if needs <= flags] == INSTRUCTION_SETS


# Linux refuses the tile registers to a process whose signal stack is too small to hold them.
SMALL_SIGNAL_STACK = """
import ctypes
stack = ctypes.create_string_buffer(6000)
description = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
assert ctypes.CDLL(None).sigaltstack(description, None) == 0
"""


@pytest.mark.skipif("amx" not in INSTRUCTION_SETS, reason="needs AMX")
def test_a_process_that_is_refused_amx_falls_back():
    command = [sys.executable, "-c", SMALL_SIGNAL_STACK + STEP]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, INSTRUCTION_SETS[1:]), done.stderr


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(
    ("processor", "expected"),
    [("Nehalem", "portable"), ("IvyBridge", "portable"), ("Haswell", "avx2 portable")],
)
@pytest.mark.sweep(3)
def test_an_older_processor_falls_back(processor, expected):
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-c", STEP]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, expected), done.stderr
