"""JAX gets four CPU devices and no other platform, and an empty compilation cache."""

import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
# Tiny models run for less time than LLVM takes to optimise them.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
)


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """The first device that starts chooses the folder of JAX's cache."""
    from sapwood.backends.jax.device import JaxDevice
    from sapwood.core.options import EngineOptions

    home = tmp_path_factory.mktemp("xdg")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home))
        JaxDevice(EngineOptions("none", device="cpu", backend="jax"))
    return home
