import importlib.machinery
import importlib.util
import os
import sys
from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

# Tests run side by side, and PyTorch's threads would spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Another build of the native module to test. It must load before any other conftest imports ours.
if folder := os.environ.get("SAPWOOD_TEST_NATIVE"):
    name = "sapwood.backends.cpu._native"
    assert name not in sys.modules
    spec = importlib.machinery.PathFinder.find_spec(name, [folder])
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
else:
    importlib.import_module("tests.support.device")  # Before anything imports Triton.


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="run every case of each sweep")


def pytest_collection_modifyitems(config, items):
    """A sweep repeats a check over families, sets or seeds. All of them would take too long."""
    if config.getoption("all_cases") or config.getoption("keyword"):
        return
    seen, kept, dropped = Counter(), [], []
    for item in items:
        sweep, test = item.get_closest_marker("sweep"), item.nodeid.partition("[")[0]
        stride = sweep.args[0] if sweep else 1
        (kept if stride and seen[test] % stride == 0 else dropped).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    from tests.support.tiny import save_model

    return save_model(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def tiny_gguf(tiny, tmp_path_factory):
    from tests.support.gguf_writer import convert

    return convert(tiny, tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", "Q8_0")


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real model, downloaded once."""
    from sapwood.weights.hub import locate

    return locate("HuggingFaceTB/SmolLM2-135M-Instruct")
