"""With any drafter, a request has the tokens and logprobs that it has without one."""

import functools
import random

import pytest

from sapwood import SamplingParams, StructuredOutputsParams
from tests.support.fake import draft_always, real_engine
from tests.support.jobs import random_job, results
from tests.support.runs import open_llm, random_ids

METHODS = ["ngram", "suffix", "draft_model", "eagle", "eagle3", "mtp"]
FEW = {"allowed_token_ids": [60, 51, 2], "temperature": 1}  # Z, Q and the end token.
ROWS = {"type": "array", "items": {"enum": ["ZZ top", "ZQ", 7]}, "minItems": 6}
FIELDS = [
    {"stop": "QQZQ", "min_tokens": 4, "ignore_eos": True, **FEW},
    {"bad_words": ["ZZQ"], "min_tokens": 20, "presence_penalty": 0.4, **FEW},
    {"stop_token_ids": [51], "min_tokens": 9, "logit_bias": {60: 3}, **FEW},
    {"structured_outputs": StructuredOutputsParams(json=ROWS), "temperature": 1},
    {"structured_outputs": StructuredOutputsParams(regex="([ab]{3}-long-[cd])+"), "temperature": 0},
    {"dry_multiplier": 0.3, "typical_p": 0.9, "xtc_probability": 0.5, "min_tokens": 30, **FEW},
]


@pytest.fixture(params=METHODS)
def drafting(request, fitted, tiny, tiny_gguf):
    if request.param in METHODS[3:]:
        return fitted(request.param)[2:]
    model = {"model": str(tiny_gguf)} if request.param == "draft_model" else {}
    return tiny, {"method": request.param, **model}


def make_jobs(seed):
    rng = random.Random(seed)
    jobs = [random_job(rng, 40) for _ in range(6)]
    for fields in FIELDS:
        params = SamplingParams(seed=seed, max_tokens=40, logprobs=rng.choice([None, 2]), **fields)
        jobs.append(([60, 51, 60, 60, 51, 51, *random_ids(rng.randrange(9))], params))
    return jobs * 2  # The second of each meets the cache, and the first one's output.


@functools.cache
def undrafted(model, seed, jobs=range(24), **options):
    engine = real_engine(model, speculative_config="off", **options)
    for job in make_jobs(seed)[jobs.start : jobs.stop]:
        engine.add(*job)
    engine.finish()
    return results(engine)


@pytest.mark.sweep(2)
def test_same_bits_in_a_busy_engine(drafting):
    (model, config), num_accepted, num_drafted = drafting, 0, 0
    for seed, options in enumerate(
        [{}, {"max_total_tokens": 400, "max_num_batched_tokens": 33}, {"max_num_seqs": 2}]
    ):
        engine = real_engine(model, always_drafts=True, speculative_config=config, **options)
        for job in make_jobs(seed):
            engine.add(*job)
            for _ in range(seed * 3):
                engine.step()
        engine.finish()
        assert results(engine) == undrafted(model, seed)
        draft_policy = engine.core.draft_policy
        num_accepted += draft_policy.num_accepted
        num_drafted += draft_policy.num_drafted
        if cache := getattr(draft_policy.drafter, "cache", None):
            cache.audit([])
    assert 50 < num_accepted < num_drafted


@pytest.mark.parametrize("drafting", ["suffix", "draft_model", "eagle3", "mtp"], indirect=True)
@pytest.mark.sweep(3)
def test_same_tokens_on_the_gpu_backend(drafting):
    model, config = drafting
    engine = real_engine(model, always_drafts=True, backend="torch", speculative_config=config)
    for job in make_jobs(0)[4:12]:
        engine.add(*job)
    engine.finish()
    expected = undrafted(model, 0, range(4, 12), backend="torch")
    assert [x.token_ids for x in results(engine)] == [x.token_ids for x in expected]
    assert engine.core.draft_policy.num_accepted > 5


@pytest.mark.sweep(0)
def test_a_head_drafts_under_tensor_parallelism(fitted):
    *_, model, config = fitted("eagle3")
    params, options = SamplingParams(temperature=0, max_tokens=30), {"backend": "torch"}
    with (
        open_llm(model, **options) as plain,
        open_llm(model, tensor_parallel_size=2, speculative_config=config, **options) as llm,
    ):
        draft_always(draft_policy := llm._engine.core.draft_policy)
        prompts = [random_ids(4, seed) for seed in range(3)]
        expected, got = (x.generate(prompts, params) for x in (plain, llm))
    assert [x.outputs for x in got] == [x.outputs for x in expected]
    assert draft_policy.num_accepted > 5


@pytest.mark.sweep(0)
def test_a_real_model_quoting_and_calling_tools(smollm):
    text = "Sapwood carries water from the roots to the leaves, and later becomes heartwood."
    tool = {"name": "note", "parameters": {"properties": {"text": {"type": "string"}}}}
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}]
    outputs = []
    for config in ("off", {"method": "suffix"}):
        with open_llm(smollm, speculative_config=config) as llm:
            if draft_policy := llm._engine.core.draft_policy:
                draft_always(draft_policy)
            choices = []
            for tools in (None, [{"type": "function", "function": tool}]):
                for temperature in (0, 1):
                    params = SamplingParams(
                        temperature=temperature, seed=3, max_tokens=30, logprobs=2
                    )
                    how = "required" if tools else "auto"
                    [choice] = llm.chat(messages, params, tools=tools, tool_choice=how)[0].outputs
                    choices.append((choice.token_ids, choice.logprobs, choice.finish_reason))
            outputs.append(choices)
    assert outputs[0] == outputs[1]
    assert draft_policy.num_accepted > 15


def test_suffix_learns_from_earlier_outputs_of_the_same_salt_only(tiny):
    def count_accepted(method, salts):
        engine = real_engine(tiny, always_drafts=True, speculative_config={"method": method})
        draft_policy, counts = engine.core.draft_policy, []
        for salt in salts:
            before = draft_policy.num_accepted
            engine.run(random_ids(9), SamplingParams(seed=1, max_tokens=50), cache_salt=salt)
            counts.append(draft_policy.num_accepted - before)
        return counts

    first, other, again = count_accepted("suffix", "aba")
    assert first == other < 10 < 40 < again
    assert count_accepted("ngram", "aa") == [first, first]
