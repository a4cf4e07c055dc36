"""A wrong head is merely rejected, so equal output shows nothing of how one is wired."""

import copy
import json
from pathlib import Path

import pytest
import torch

from sapwood import LoadError, SamplingParams
from tests.speculation.draft_logits import check_draft_logits
from tests.support.fake import real_engine
from tests.support.heads import Eagle, make_head
from tests.support.runs import edited_copy, random_ids
from tests.support.tiny import VOCAB_SIZE, save_model, with_tensors

METHODS = ["eagle", "eagle3", "mtp"]
GREEDY = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.sweep(5)
def test_draft_logits_match_pytorch(fitted, method, backend):
    check_draft_logits(*fitted(method)[1:], backend)


@pytest.mark.parametrize(
    ("settings", "tapped"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [1, 3, 5]}, (1, 3, 5)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 6]}}, (1, 4, 7)),
        ({"eagle_config": {"use_aux_hidden_state": False, "use_last_layernorm": True}}, ()),
    ],
)
def test_an_eagle_3_head_reads_the_states_that_its_config_names(fitted, tmp_path, settings, tapped):
    _, head, model, config = fitted("eagle3")
    (head := copy.copy(head)).tapped = tapped
    edited_copy(Path(config["model"]), tmp_path, **settings)
    if not tapped:
        with_tensors(Path(config["model"]), tmp_path / "bare", {"fc.weight": None})
        (tmp_path / "bare/model.safetensors").replace(tmp_path / "model.safetensors")
    check_draft_logits(head, model, config | {"model": str(tmp_path)}, "native")


def test_a_head_with_more_than_its_method_reads_is_refused(fitted, tmp_path):
    _, _, model, config = fitted("eagle3")
    head = Path(config["model"])
    for draft, cause in [
        (edited_copy(head, tmp_path / "a", eagle_config={"use_mtp_layernorm": True}), "use_mtp"),
        (with_tensors(head, tmp_path / "b", {"input_norm.weight": torch.ones(288)}), "input_norm"),
    ]:
        with pytest.raises(LoadError, match=cause):
            real_engine(model, speculative_config={"model": str(draft)})


def acceptance(model, config):
    config = config | {"num_speculative_tokens": 1}
    engine = real_engine(model, always_drafts=True, speculative_config=config)
    for seed in range(12):
        engine.add(random_ids(4, seed), GREEDY)
    engine.finish()
    draft_policy = engine.core.draft_policy
    assert draft_policy.num_drafted > 100
    return draft_policy.num_accepted / draft_policy.num_drafted


@pytest.mark.parametrize("method", METHODS)
def test_a_fitted_head_is_accepted_far_above_chance(fitted, method, tmp_path):
    target, head, model, config = fitted(method)
    unfitted = type(head)(target).save(model.parent / "target", tmp_path)
    rate, control = acceptance(model, config), acceptance(*unfitted)
    print(f"accepted {rate:.0%}; an unfitted head, {control:.0%}")
    assert rate > max(30 / VOCAB_SIZE, 2 * control)


def test_a_draft_for_another_model_is_refused_with_both_sizes(tiny, tmp_path):
    _, config = make_head(Eagle, tmp_path / "a")[1].save(tmp_path / "a", tmp_path / "head")
    wide = save_model(tmp_path / "wide", "llama", hidden_size=192)
    wordy = save_model(tmp_path / "wordy", "llama", vocab_size=400)
    for model, wanted, cause in [
        (wide, config, "hidden size is 96, and the model's is 192"),
        (wordy, config, "vocabulary is 333, and the model's is 400"),
        (tiny, {"model": str(wordy)}, "vocabulary is 400, and the model's is 333"),
        (tiny, {"method": "mtp"}, "no multi-token prediction layer"),
        (tiny, {"method": "eagle3", "model": str(wide)}, "not an EAGLE head"),
        (tiny, {"method": "medusa"}, "'medusa' is not one of"),
        (tiny, {"method": "draft_model"}, "needs a model"),
        (tiny, {"method": "ngram", "num_speculative_tokens": 0}, "positive integer"),
    ]:
        with pytest.raises(LoadError, match=cause):
            real_engine(model, speculative_config=wanted)


def test_a_draft_whose_tokens_are_spelled_otherwise_is_refused(smollm, tmp_path):
    tokenizer = json.loads((smollm / "tokenizer.json").read_text())["model"]
    names = list(tokenizer["vocab"])
    swapped = dict(zip(names[:300] + names[:299:-1], tokenizer["vocab"].values(), strict=True))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "a").mkdir(exist_ok=True)
        (tmp_path / "a" / name).write_bytes((smollm / name).read_bytes())
    other = edited_copy(
        tmp_path / "a", tmp_path / "b", "tokenizer.json", model=tokenizer | {"vocab": swapped}
    )
    with pytest.raises(LoadError, match="another vocabulary: its token"):
        real_engine(tmp_path / "a", load_format="dummy", speculative_config={"model": str(other)})
