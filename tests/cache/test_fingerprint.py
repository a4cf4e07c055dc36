"""The fingerprint names stored pages, so it must change exactly when their bits may."""

import hashlib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from sapwood.core.ops import trace
from sapwood.core.options import EngineOptions
from sapwood.engine.startup.checkpoints import open_checkpoint
from sapwood.engine.startup.fingerprint import fingerprint
from sapwood.engine.startup.graph_description import describe
from sapwood.models.registry import build_model
from tests.support import graphs
from tests.support.architectures import CASES
from tests.support.graphs import Stack, open_executor, poison
from tests.support.tiny import save_model, with_tensors

# Computed by release 32499bf. If one changes, the pages that users have stored no longer hit.
RELEASED_DESCRIPTIONS = {
    "gpt2": "9c2d926adb3f3378",
    "gemma2": "f8e65930dcb6b157",
    "qwen3-moe": "f74e538abd36cc3b",
}


def save_with_fixed_weights(folder, name):
    """PyTorch's random numbers may differ between machines."""
    saved = save_model(folder / "random", CASES[name][0], **CASES[name][1])
    tensors = sorted(load_file(saved / "model.safetensors").items())
    fixed = {
        key: ((torch.arange(x.numel()) + i) % 251 / 256).view(x.shape)
        for i, (key, x) in enumerate(tensors)
    }
    return with_tensors(saved, folder / "fixed", fixed)


@pytest.mark.parametrize("name", RELEASED_DESCRIPTIONS)
def test_a_model_is_described_as_when_its_pages_were_stored(tmp_path, name):
    _, checkpoint = open_checkpoint(EngineOptions(str(save_with_fixed_weights(tmp_path, name))))
    description = "".join(describe(trace(build_model(checkpoint))))
    assert hashlib.sha256(description.encode()).hexdigest()[:16] == RELEASED_DESCRIPTIONS[name]


def test_the_settings_of_a_new_op_are_described():
    layers = [partial(graphs.delta_net, key_heads=x) for x in ((0, 0, 1, 1), (0, 1, 0, 1))]
    grouped, tiled = (list(describe(trace(Stack([layer])))) for layer in layers)
    assert grouped != tiled


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_window_groups_leave_it_unchanged(backend, kv_cache_dtype):
    model = Stack([partial(graphs.gated_attention, window=x) for x in (9, 9, None, 40, None)])
    options = {"backend": backend, "kv_cache_dtype": kv_cache_dtype}
    grouped, ungrouped = (open_executor(model, window_groups=x, **options) for x in (True, False))
    assert grouped.page_bytes < ungrouped.page_bytes == grouped.ungrouped_page.num_bytes
    assert fingerprint(model, grouped) == fingerprint(model, ungrouped)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_recurrent_models_depends_on_no_unused_byte_and_no_step_size(backend):
    model = Stack([graphs.delta_net, graphs.gated_attention, graphs.delta_net])
    dirty = open_executor(model, backend=backend, max_num_batched_tokens=5)
    poison(dirty, range(2 + dirty.state_layout.state_pages))
    assert fingerprint(model, dirty) == fingerprint(model, open_executor(model, backend=backend))
