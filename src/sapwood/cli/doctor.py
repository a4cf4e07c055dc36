"""`sapwood doctor`. It is run when something is broken, so it assumes that nothing loads."""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from pathlib import Path

from sapwood.backends import machine, sizing
from sapwood.core.errors import first_line

SUMMARY = "report this machine's instruction set, threads, memory, GPUs and extras"
EXTRAS = {
    "gpu": ["torch", "triton"],
    "tpu": ["jax", "libtpu"],
    "cluster": ["ray"],
    "otel": ["opentelemetry-sdk"],
    "redis": ["redis"],
    "vision": ["pillow"],
}
PROBE_TIMEOUT_S = 60
NVIDIA_QUERY = ["--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
TORCH_PROBE = """
import torch
cuda, hip = torch.version.cuda, torch.version.hip
built = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "the CPU only"
count = torch.cuda.device_count() if torch.cuda.is_available() else 0
cards = map(torch.cuda.get_device_properties, range(count))
names = ", ".join(f"{x.name} ({x.total_memory / 1e9:.0f} GB)" for x in cards)
print(f"{torch.__version__}, built for {built}, sees {names or 'no GPU'}")
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`sapwood doctor` takes no arguments."""


def run(arguments: argparse.Namespace) -> None:
    for name, text in report():
        print(f"{name:17}{''.join(c if c.isprintable() else '?' for c in text)}", flush=True)


def report(root: Path = machine.ROOT) -> Iterator[tuple[str, str]]:
    total_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    yield "Sapwood", _version("sapwood") or "not installed: running from its source"
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "Processor", _processor(root)
    yield "Instruction set", _instruction_set()
    yield "Threads", _threads(root)
    available = sizing.size(machine.available_bytes(root))
    yield "Memory", f"{available} available to this process, of {sizing.size(total_bytes)}"
    yield from _gpus(root)
    for extra, packages in EXTRAS.items():
        versions = {name: _version(name) for name in packages}
        if missing := [name for name, version in versions.items() if not version]:
            text = f'needs {" and ".join(missing)}: pip install ".[{extra}]"'
        else:
            text = ", ".join(f"{name} {version}" for name, version in versions.items())
        yield f"Extra {extra}", text


def _processor(root: Path) -> str:
    rows = (
        line.partition(":") for line in machine.read_setting(root / "proc/cpuinfo").splitlines()
    )
    names = (value.strip() for key, _, value in rows if key.strip() == "model name")
    return next(names, platform.machine())


def _instruction_set() -> str:
    try:
        best, *others = import_module("sapwood.backends.cpu._native").instruction_sets()
    except ImportError as error:
        return f"unknown: the native module does not load ({first_line(error)}); pip install ."
    return f"{best} (can also run {', '.join(others)})" if others else best


def _threads(root: Path) -> str:
    num_threads, num_cpus = machine.default_threads(root), os.cpu_count() or 1
    cpus, num_cores = machine.allowed_cpus(), machine.count_cores(root)
    cause = "the cgroup's CPU quota" if num_threads < num_cores else "one for each physical core"
    return (
        f"{num_threads}, {cause} (this process may use {len(cpus)} of {num_cpus} logical CPUs, "
        f"on {num_cores} physical)"
    )


def _gpus(root: Path) -> Iterator[tuple[str, str]]:
    from sapwood.backends.choice import GPU_DEVICE_FILES

    found = [file for file in GPU_DEVICE_FILES if (root / file.lstrip("/")).exists()]
    if not found:
        yield "GPU", f"none: there is no {' or '.join(GPU_DEVICE_FILES)}"
        return
    if "/dev/kfd" in found:
        version = machine.read_setting(root / "sys/module/amdgpu/version") or "from the kernel"
        yield "GPU, driver", f"AMD, amdgpu {version}"
    if found != ["/dev/kfd"]:
        for line in _output("nvidia-smi", ["nvidia-smi", *NVIDIA_QUERY]).splitlines():
            yield "GPU, driver", line
    # PyTorch is probed in another process, since a broken driver can crash or hang its loader.
    probe = [sys.executable, "-c", TORCH_PROBE]
    yield "PyTorch", _output("PyTorch", probe) if _version("torch") else "not installed"


def _output(name: str, command: list[str]) -> str:
    """What a command prints, or else why it failed."""
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", timeout=PROBE_TIMEOUT_S
        )
    except OSError as error:
        return f"cannot run {name}: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"{name} gave no answer in {PROBE_TIMEOUT_S} s"
    if not done.returncode:
        return done.stdout.strip()
    lines = (done.stderr.strip() or done.stdout.strip()).splitlines()
    return f"{name} failed: {lines[-1] if lines else f'exit status {done.returncode}'}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
