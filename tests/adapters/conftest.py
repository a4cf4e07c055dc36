import pytest

from tests.support.adapters import save_adapter

KINDS = {
    "a": {},
    "b": {"r": 3, "target_modules": ["q_proj", "v_proj"], "size": 1},
    "c": {"r": 40, "use_rslora": True, "target_modules": ["up_proj", "down_proj", "k_proj"]},
}


@pytest.fixture(scope="session")
def shelf(tiny, tmp_path_factory):
    """A folder of adapters for the tiny model."""
    folder = tmp_path_factory.mktemp("adapters")
    for seed, (name, settings) in enumerate(KINDS.items()):
        save_adapter(tiny, folder / name, seed, **settings)
    return folder


@pytest.fixture
def modules(shelf):
    return [f"{name}={shelf / name}" for name in KINDS]
