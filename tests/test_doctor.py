import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from sapwood.backends.cpu import _native
from sapwood.cli import doctor

REPOSITORY = Path(__file__).parent.parent


def write(root, name, text=""):
    (path := root / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def gpu_machine(tmp_path, monkeypatch):
    """Describes a machine with a GPU, given the text of its nvidia-smi and its PyTorch."""

    def report(device, smi, torch):
        write(tmp_path, device)
        write(tmp_path, "lib/torch.py", torch)
        if smi:
            write(tmp_path, "bin/nvidia-smi", f"#!/bin/sh\n{smi}").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
        return [text for name, text in doctor.report(tmp_path) if name.startswith(("GPU", "PyT"))]

    return report


def test_it_names_the_kernels_and_the_limits_that_apply(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    for cpu in range(8):
        name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        write(tmp_path, name, f"{cpu % 4},{cpu % 4 + 4}")
    write(tmp_path, "proc/meminfo", "MemAvailable: 500000 kB")
    found = dict(doctor.report(tmp_path))
    assert found["Instruction set"].split()[0] == _native.instruction_sets()[0]
    assert found["Threads"].startswith("4, one for each physical core")
    assert "8 of 16 logical CPUs" in found["Threads"]
    assert found["Memory"].startswith("512 MB available")
    assert found["GPU"].startswith("none")
    assert found["Extra redis"].startswith("redis ")

    write(tmp_path, "proc/self/cgroup", "0::/")
    write(tmp_path, "sys/fs/cgroup/cpu.max", "250000 100000")
    assert dict(doctor.report(tmp_path))["Threads"].startswith("2, the cgroup's CPU quota")


def test_it_lists_cards_and_what_pytorch_makes_of_them(gpu_machine):
    torch = """
from types import SimpleNamespace as Bag
__version__, version = "2.13.0", Bag(cuda="13.0", hip=None)
cuda = Bag(is_available=lambda: True, device_count=lambda: 1)
cuda.get_device_properties = lambda _: Bag(name="H100", total_memory=85e9)
"""
    assert gpu_machine("dev/nvidiactl", "echo H100, 580.1; echo L4, 580.1", torch) == [
        "H100, 580.1",
        "L4, 580.1",
        "2.13.0, built for CUDA 13.0, sees H100 (85 GB)",
    ]


@pytest.mark.parametrize(
    ("device", "smi", "expected"),
    [
        ("dev/nvidiactl", "echo version mismatch; exit 18", "nvidia-smi failed: version mismatch"),
        ("dev/nvidiactl", None, "cannot run nvidia-smi: No such file or directory"),
        ("dev/kfd", None, "AMD, amdgpu from the kernel"),
    ],
)
def test_a_broken_driver_is_reported(gpu_machine, device, smi, expected):
    found = gpu_machine(device, smi, "import os; os._exit(139)")
    assert found == [expected, "PyTorch failed: exit status 139"]


def test_it_runs_with_neither_the_native_module_nor_any_extra(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(REPOSITORY / "src/sapwood", tmp_path / "sapwood", ignore=unbuilt)
    (tmp_path / "numpy").symlink_to(Path(sys.modules["numpy"].__file__).parent)
    code = "from sapwood.cli import doctor; doctor.run(None)"
    text = subprocess.check_output([sys.executable, "-SE", "-c", code], cwd=tmp_path, text=True)
    assert "the native module does not load" in text
    assert 'needs torch and triton: pip install ".[gpu]"' in text


def test_it_knows_every_extra():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"].keys() - {"dev"} <= doctor.EXTRAS.keys()
