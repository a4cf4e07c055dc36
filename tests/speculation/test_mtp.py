"""Heads inside a model's own checkpoint, against transformers' `MtpModel`."""

import json
import logging
import random
from dataclasses import dataclass, field, replace

import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from sapwood import LoadError, SamplingParams
from sapwood.backends import sizing
from sapwood.backends.choice import Backend
from sapwood.core.options import EngineOptions
from sapwood.engine.speculation import loading
from sapwood.engine.speculation.lookup import LookupDrafter
from sapwood.engine.speculation.models import HeadDrafter
from sapwood.engine.startup.checkpoints import open_checkpoint
from sapwood.models.registry import build_model
from tests.speculation.draft_logits import check_draft_logits
from tests.support.adapters import save_adapter
from tests.support.data import public_files
from tests.support.fake import real_engine
from tests.support.families import all_families
from tests.support.jobs import results, run_with_preemption
from tests.support.runs import TOKENS, random_ids
from tests.support.tiny import reference_model, with_tensors

MTP = {"method": "mtp"}
TWO_TOKENS = SamplingParams(max_tokens=24, logprobs=2, allowed_token_ids=[60, 51], seed=0)


@dataclass(frozen=True)
class Layout:
    """The names under which a family publishes its head. N is the number of the model's layers."""

    layer: str = "model.layers.{N}."
    merge: str = "model.layers.{N}.eh_proj"
    norms: tuple = tuple(f"model.layers.{{N}}.{x}" for x in ("enorm", "hnorm", "shared_head.norm"))
    config: dict = field(default_factory=lambda: {"num_nextn_predict_layers": 1})


QWEN_NORMS = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
QWEN = Layout("mtp.layers.0.", "mtp.fc", QWEN_NORMS, {"mtp_num_hidden_layers": 1})
# By the name of the family's row.
LAYOUTS = {"qwen3.5": QWEN, "qwen3.5-moe": QWEN, "qwen3-next": QWEN}


def shuffled(tensor):
    return tensor.flatten()[torch.randperm(tensor.numel())].view_as(tensor)


def with_head(saved, target, layout):
    """A copy of a model, with a head whose layer has the shapes of the model's last."""
    tensors = load_file(saved / "model.safetensors")
    count = json.loads((saved / "config.json").read_text())["num_hidden_layers"]
    last, norm = f"model.layers.{count - 1}.", tensors["model.norm.weight"]
    own = {k.replace(last, layout.layer): shuffled(x) for k, x in tensors.items() if last in k}
    own |= {f"{name}.weight": shuffled(norm) for name in layout.norms}
    own[f"{layout.merge}.weight"] = torch.randn(len(norm), 2 * len(norm)) * len(norm) ** -0.5
    with_tensors(saved, target, {name.format(N=count): x for name, x in own.items()})
    (target / "config.json").write_text(
        json.dumps(json.loads((saved / "config.json").read_text()) | layout.config)
    )
    return target


class Reference:
    """transformers' head, which finds its own tensors in the folder, for `check_draft_logits`."""

    def __init__(self, folder):
        self.model = model = reference_model(folder)
        config = model.config
        config.num_mtp_layers = 1
        for key in ("layer_types", "mlp_layer_types"):
            setattr(config, f"mtp_{key}", (getattr(config, key, None) or [None])[-1:])
        model._keys_to_ignore_on_load_unexpected = ["^mtp", rf"layers\.{config.num_hidden_layers}"]
        self.head = MtpModel.from_pretrained(model)

    def states(self, ids):
        return self.model.model(ids).last_hidden_state

    def step(self, states, next_ids):
        positions = torch.arange(next_ids.shape[1])[None]
        own = self.head.forward_layer(0, states, positions, None, input_ids=next_ids)
        return own, self.model.lm_head(own)


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    """By a row's name: the folder of its model with a head."""
    made = {}

    def get(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("mtp")
            saved = all_families()[name].save(folder / "bare")
            made[name] = with_head(saved, folder / "whole", LAYOUTS[name])
        return made[name]

    return get


@pytest.mark.parametrize("name", LAYOUTS)
def test_draft_logits_match_transformers(headed, name):
    reference = Reference(headed(name))
    for backend in ("native", "torch") if name == "qwen3.5" else ("native",):
        check_draft_logits(reference, headed(name), MTP, backend, 0.01)


@pytest.mark.parametrize("folder", public_files("gguf-converted/qwen3.5*-published"))
def test_draft_logits_from_the_converters_file(folder):
    check_draft_logits(Reference(folder), folder / "model.gguf", MTP, "native")


def drafters(engine):
    policy = engine.core.draft_policy
    return [type(x.drafter) for x in policy.sources] if policy else []


def test_by_default_the_head_drafts_beside_the_usual_lookup(headed):
    folder = headed("qwen3.5")
    assert drafters(real_engine(folder)) == [LookupDrafter, HeadDrafter]
    assert drafters(real_engine(folder, backend="torch")) == [HeadDrafter]
    assert drafters(real_engine(folder, speculative_config=MTP)) == [HeadDrafter]
    assert drafters(real_engine(folder, speculative_algorithm="NGRAM")) == [LookupDrafter]
    assert drafters(real_engine(folder.with_name("bare"))) == [LookupDrafter]
    assert drafters(real_engine(folder, load_format="dummy")) == [LookupDrafter]


def test_a_model_whose_layers_are_cut_short_starts(headed):
    engine = real_engine(headed("qwen3.5"), hf_overrides={"num_hidden_layers": 3})
    assert len(engine.run(TOKENS[:9], 4).token_ids) == 4


def test_off_loads_no_head(headed, monkeypatch):
    monkeypatch.delattr(Backend, "open_beside")
    assert drafters(real_engine(headed("qwen3.5"), speculative_config="off")) == []


def test_same_bits_and_the_same_stored_pages_as_with_drafting_off(headed, tmp_path):
    folder, rng = headed("qwen3.5-moe"), random.Random(0)
    prompts = [[*TOKENS[:n], *random_ids(more, n)] for n, more in [(200, 0), (190, 9), (0, 5)]]
    plain = real_engine(folder, speculative_config="off", cache_storage=tmp_path)
    for prompt in prompts:
        plain.run(prompt, TWO_TOKENS)
    plain.core.close(flushes=True)

    options = {"cache_storage": tmp_path, "max_num_batched_tokens": 37}
    engine = real_engine(folder, always_drafts=True, **options)
    guessed = set()
    for source in engine.core.draft_policy.sources:
        source.drafter.guess = noting(source.drafter, guessed)
    run_with_preemption(engine, [(x, TWO_TOKENS) for x in prompts * 2], rng, [3, 12, 30], 0.5)
    assert results(engine) == results(plain) * 2
    assert any(x.admission.num_restored for x in engine.outputs)
    assert guessed == {LookupDrafter, HeadDrafter}
    assert 20 < engine.core.draft_policy.num_accepted < engine.core.draft_policy.num_drafted


def noting(drafter, kinds):
    """Notes the drafter's type once it has been asked to lengthen a draft that it began."""

    def guess(drafts, guess=drafter.guess):
        kinds.update(type(drafter) for x in drafts if x.token_ids)
        return guess(drafts)

    return guess


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mtp.norm.weight": None}, "lacks the tensor"),
        ({"mtp.fc.weight": torch.zeros(96, 96)}, "has shape"),
        ({"mtp.fc.weight": torch.zeros(96, 192).double()}, "F64"),
        ({"mtp.layers.0.self_attn.sinks": torch.zeros(6)}, "sinks"),
    ],
)
def test_an_unusable_head_stops_the_start_only_if_it_was_asked_for(
    headed, tmp_path, caplog, changes, cause
):
    folder = with_tensors(headed("qwen3.5"), tmp_path, changes)
    with caplog.at_level(logging.WARNING):
        engine = real_engine(folder)
    assert drafters(engine) == [LookupDrafter] and cause in caplog.text
    assert len(engine.run(TOKENS[:9], 4).token_ids) == 4
    with pytest.raises(LoadError, match=cause):
        real_engine(folder, speculative_config=MTP)


def test_a_head_gives_way_if_the_model_needs_its_memory(headed, monkeypatch):
    folder = headed("qwen3.5")
    model_bytes = (folder.with_name("bare") / "model.safetensors").stat().st_size
    spare = sizing.WORKING_BYTES + model_bytes + (16 << 20) + 1000
    monkeypatch.setattr(sizing.machine, "available_bytes", lambda: spare)
    assert drafters(real_engine(folder, kv_cache_memory_bytes=16 << 20)) == [LookupDrafter]


def test_a_head_takes_nothing_from_the_cache_and_gives_way_if_it_fails_to_load(headed, monkeypatch):
    opened, open_main = [], Backend.open

    def refuse(*_):
        assert opened
        raise LoadError("the model is too large")

    monkeypatch.setattr(Backend, "open", lambda *x, **k: opened.append(1) or open_main(*x, **k))
    monkeypatch.setattr(Backend, "open_beside", refuse)
    for backend, expected in [("native", [LookupDrafter]), ("torch", [])]:
        engine = real_engine(headed("qwen3.5"), backend=backend)
        assert drafters(engine) == expected and len(engine.run(TOKENS[:9], 4).token_ids) == 4


def test_several_ranks_start_no_head_unasked(headed):
    model = build_model(open_checkpoint(options := EngineOptions(str(headed("qwen3.5"))))[1])
    assert loading._default_head(model, options)
    assert not loading._default_head(model, replace(options, tensor_parallel_size=2))
    assert not loading._default_head(model, replace(options, pipeline_parallel_size=2))


def test_same_bits_under_an_adapter_with_a_quantised_cache(headed, tmp_path):
    folder = headed("qwen3.5")
    save_adapter(folder, tmp_path)
    options = {"lora_modules": {"a": str(tmp_path)}, "kv_cache_dtype": "int8"}
    plain = real_engine(folder, speculative_config="off", **options)
    engine = real_engine(folder, always_drafts=True, **options)
    for each in (plain, engine):
        for adapter in (each.input_processor.adapters.get("a"), None):
            each.add(TOKENS[:90], TWO_TOKENS, adapter=adapter)
        each.finish()
    assert results(engine) == results(plain) and results(plain)[0] != results(plain)[1]
    assert drafters(engine)[-1] is HeadDrafter and engine.core.draft_policy.num_accepted
