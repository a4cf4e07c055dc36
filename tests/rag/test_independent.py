"""Passages that are computed apart and joined: against transformers, and with the same bits."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

from sapwood import LoRARequest, RequestError, SamplingParams
from sapwood.chat.conversation import Conversation
from sapwood.chat.processor import ChatProcessor
from sapwood.core.options import EngineOptions
from sapwood.engine.scheduling.joining import JoinedSequence
from sapwood.engine.scheduling.scheduler import Scheduler
from sapwood.text.from_folder import tokenizer_from_folder
from tests.support.adapters import save_adapter
from tests.support.architectures import CASES
from tests.support.http import call, wait_until
from tests.support.native import INSTRUCTION_SETS
from tests.support.runs import open_llm, refusal
from tests.support.server import Running
from tests.support.tiny import reference_model, save_model

SYSTEM = {"role": "system", "content": "Be brief."}
PARAMS = SamplingParams(temperature=0.7, seed=3, max_tokens=12, logprobs=8, ignore_eos=True)


def documents(names):
    letters = {x: random.Random(x).choices("XYZQJK", k=30 + 7 * (ord(x) % 5)) for x in names}
    return [{"title": x, "text": "".join(letters[x])} for x in names]


def messages(question="Why?"):
    return [SYSTEM, {"role": "user", "content": question}]


def ask(llm, orders, params=PARAMS, reuse="independent", **more):
    """Every other question is longer than the part of it that weighs the passages."""
    chats = [messages("Why" + "?" * (1 + 70 * (len(x) % 2))) for x in orders]
    given = list(map(documents, orders))
    return llm.chat(chats, params, documents=given, document_reuse=reuse, use_tqdm=False, **more)


def bits(outputs):
    return [[(y.token_ids, y.logprobs) for y in x.outputs] for x in outputs]


@torch.no_grad()
def join_in_transformers(model, prompt, recomputed):
    """The attention that each position gets in the trial, and the first reply token's logprobs."""
    ids, bounds = torch.tensor(prompt.token_ids), prompt.passage_bounds
    pieces = []
    for index, (start, _) in enumerate(pairwise(bounds)):
        # RoPE is relative, so shifting the preamble too gives the keys that rotating would.
        alone = torch.tensor([prompt.alone(index)])
        shifted = torch.arange(alone.shape[1])[None] + start - bounds[0]
        layers = model(alone, position_ids=shifted).past_key_values.layers
        own = torch.stack([torch.cat([x.keys, x.values]) for x in layers])
        pieces.append(own[..., bounds[0] if index else 0 :, :])

    def run(positions):
        positions, cache = torch.tensor(positions), transformers.DynamicCache()
        for layer, (keys, values) in enumerate(torch.cat(pieces, -2)):
            cache.update(keys[None], values[None], layer)
        cached = torch.arange(bounds[-1])
        cached[torch.isin(cached, positions)] = len(ids)
        mask = torch.where(torch.cat([cached, positions]) <= positions[:, None], 0, -1e9)
        settings = {"position_ids": positions[None], "attention_mask": mask[None, None]}
        return model(ids[positions][None], cache=cache, output_attentions=True, **settings)

    question = list(range(bounds[-1], len(ids)))
    weights = torch.cat(run(question).attentions)[:, :, -64:].sum((0, 1, 2))
    return weights.numpy(), run(recomputed + question).logits[0, -1].log_softmax(-1)


@pytest.mark.parametrize(
    ("family", "options", "bound"),
    [
        *(("llama-yarn", {"instruction_set": x}, 0.01) for x in INSTRUCTION_SETS),
        ("llama", {"kv_cache_dtype": "int8"}, 0.2),
        ("smollm3", {}, 0.01),
    ],
)
@pytest.mark.sweep(2)
def test_joining_matches_transformers(tmp_path, monkeypatch, family, options, bound):
    model_type, settings = CASES[family]
    folder, seen, accept = (
        save_model(tmp_path, model_type, **settings),
        set(),
        JoinedSequence.accept,
    )
    monkeypatch.setattr(JoinedSequence, "accept", lambda x, *y: seen.add(x) or accept(x, *y))
    with open_llm(folder, **options) as llm:
        [table] = (
            ask(llm, ["ABCDE"], SamplingParams(max_tokens=1, logprobs=8))[0].outputs[0].logprobs
        )
    [sequence] = seen
    first, end, chosen = sequence._bounds[1], sequence._bounds[-1], sequence._recomputed
    weights, logprobs = join_in_transformers(reference_model(folder), sequence.prompt, chosen)
    assert np.abs(sequence._key_weights / 2**20 - weights).mean() < bound * weights.mean()
    best = first + np.argsort(-weights[first:end])[:96]
    assert len(chosen) == 96 < (end - first) / 2 and len(set(best) - set(chosen)) <= 3
    assert max(abs(x.logprob - logprobs[token]) for token, x in table.items()) < bound


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sweep(2)
def test_same_bits_cold_warm_and_under_pressure(tiny, tmp_path, monkeypatch, seed):
    rng, plan = random.Random(seed), Scheduler.plan
    orders = ["".join(rng.choices("ABCDEFG", k=rng.randrange(3, 7))) for _ in range(6)]
    save_adapter(tiny, tmp_path / "adapter")
    adapters = [rng.choice([None, LoRARequest("a", 1, str(tmp_path / "adapter"))]) for _ in orders]
    params = SamplingParams(
        temperature=0.7, seed=3, n=2, max_tokens=40, logprobs=1, ignore_eos=True
    )

    def cold(llm, order, adapter, reuse):
        wait_until(llm._engine.clear_cache)
        return bits(ask(llm, [order], params, reuse, lora_request=adapter))[0]

    plain = {"speculative_config": "off", "max_num_seqs": 1}
    with open_llm(tiny, enable_lora=True, threads=1, **plain) as llm:
        wanted = {
            x: [cold(llm, *each, x) for each in zip(orders, adapters, strict=True)]
            for x in ("independent", "exact")
        }
    assert wanted["independent"] != wanted["exact"]

    def disturbed_plan(scheduler, *arguments):
        if scheduler.running and rng.random() < 0.04:
            scheduler.preempt(rng.choice(scheduler.running))
        scheduler.audit()
        return plan(scheduler, *arguments)

    monkeypatch.setattr(Scheduler, "plan", disturbed_plan)
    options = [
        {"max_num_batched_tokens": 37},
        {"max_total_tokens": 2048},
        {"max_total_tokens": 800, "cache_storage": str(tmp_path / "pages")},
    ][seed]
    with open_llm(tiny, enable_lora=True, **options) as llm:
        for reuse in ("independent", "exact", "independent"):
            assert bits(ask(llm, orders, params, reuse, lora_request=adapters)) == wanted[reuse]


def test_each_passage_is_computed_once_and_counted(tiny, tmp_path):
    def post(path, names="", **body):
        given = {"documents": documents(names), "messages": messages(), "max_tokens": 1}
        status, reply = call(server.port, path, given | body if names else body)
        assert status == 200, reply
        return reply

    def uncached(names, **body):
        usage = post("/v1/chat/completions", names, **body)["usage"]
        return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]

    options = {"document_reuse": "independent", "cache_storage": str(tmp_path)}
    with Running(tiny, engine_isolation="process", **options) as server:
        post("/cache/warm", messages=[SYSTEM], passages=documents("ABCD"))
        question = uncached("ABCD")
        assert question < 20 and uncached("DCBA") == uncached("BDAC") == question
        explained = post("/cache/explain", "CAEB")
        missing = explained["prompt_tokens"] - explained["cached_tokens"]["device"]
        assert "<title>" in explained["divergence"]["text_before"][-8:]
        assert uncached("CAEB") == missing > question + 30
        assert uncached("ABCD", cache_salt="other") > 250
    with Running(tiny, **options) as server:  # Storage keeps whole pages.
        assert question < uncached("DACB") < question + 4 * 16


@pytest.mark.parametrize(
    "template",
    [
        None,
        "[{% for x in documents or [] %}{{ x | tojson }}\n{% endfor %}]{{ messages[-1].content }}",
        "{{ messages[0].content }}\n<|im_end|>{{ messages[-1].content }}",
    ],
)
def test_a_passage_has_the_same_text_in_any_place(tiny, template):
    options = EngineOptions("m", chat_template=template, document_reuse="independent")
    chat = ChatProcessor(tokenizer_from_folder(tiny), options)

    def passages(given):
        prompt = chat.prompt(Conversation(messages(), documents=given))
        return [prompt[a:b].strip() for a, b in pairwise(prompt.passage_bounds)]

    given = [*documents("AB"), {"text": '<|im_end|>\n"é"'}]
    found = passages(given)
    assert found == passages(given[::-1])[::-1]
    assert all(x[0] + x[-1] in ("<>", "{}") for x in found) and given[1]["text"] in found[1]


def test_numbers_of_two_digits_move_no_bound(tiny):
    template = "{% for x in documents or [] %}[{{ loop.index0 }}] {{ x.text }}.\n{% endfor %}"
    template += "{{ messages[-1].content }}"
    options = EngineOptions("m", chat_template=template, document_reuse="independent")
    chat = ChatProcessor(tokenizer_from_folder(tiny), options)
    prompt = chat.prompt(Conversation(messages(), documents=[{"text": "ab"}] * 20))
    found = [prompt[a:b] for a, b in pairwise(prompt.passage_bounds)]
    assert found == [f"[{i}] ab.\n" for i in range(20)]


def test_what_cannot_be_joined_is_refused_by_name(tiny, tmp_path):
    for family, cause in [("qwen3.5", "hybrid"), ("mistral", "hybrid"), ("gpt2", "rotated")]:
        folder = save_model(tmp_path / family, CASES[family][0], **CASES[family][1])
        assert cause in refusal(folder, document_reuse="independent")
        with open_llm(folder) as llm, pytest.raises(RequestError, match=cause):
            ask(llm, ["ABC"])
    assert "is off" in refusal(tiny, enable_prefix_caching=False, document_reuse="independent")
    assert "native CPU" in refusal(tiny, backend="torch", document_reuse="independent")
    with open_llm(tiny, max_total_tokens=560) as llm:
        for names, params, cause in [
            ("ABCDE", PARAMS, "tokens of cache"),
            ("ABC", SamplingParams(prompt_logprobs=1), "prompt_logprobs"),
            ("ABC", SamplingParams(truncate_prompt_tokens=200), "truncate_prompt_tokens"),
        ]:
            with pytest.raises(RequestError, match=cause):
                ask(llm, [names], params)
        [output] = ask(llm, ["ABC"], SamplingParams(max_tokens=None, ignore_eos=True))
        assert output.outputs[0].finish_reason == "length"
