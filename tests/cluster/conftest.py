import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.cluster.isolation import Island, NoNamespaceError


@pytest.fixture
def island():
    try:
        made = Island()
    except NoNamespaceError as error:
        pytest.skip(str(error))
    with made:
        yield made


@pytest.fixture
def adapters(tmp_path):
    """A folder with two, and an empty one."""
    (tmp_path / "empty").mkdir()
    for seed, name in enumerate("xy"):
        (folder := tmp_path / "full" / name).mkdir(parents=True)
        (folder / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 16}')
        a, b = np.random.default_rng(seed).normal(size=(2, 4, 96)).astype(np.float32)
        module = "base_model.model.model.layers.0.self_attn.o_proj"
        tensors = {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.T.copy()}
        save_file(tensors, folder / "adapter_model.safetensors")
    return tmp_path
