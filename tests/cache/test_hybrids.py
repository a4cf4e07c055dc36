"""Tiny models with recurrent or window layers: what their cache reuses, and that no bit changes."""

import random
from functools import partial

import pytest

from sapwood import SamplingParams, StructuredOutputsParams
from sapwood.backends.choice import Backend
from sapwood.cache import tier
from sapwood.cli.inspect import inspect
from sapwood.core.batch import SampledToken
from sapwood.core.options import EngineOptions
from tests.support.adapters import save_adapter
from tests.support.architectures import CASES, HYBRIDS
from tests.support.data import public_files
from tests.support.fake import Refuser, real_engine
from tests.support.heads import Eagle, Eagle3, make_head
from tests.support.http import call, wait_until
from tests.support.jobs import random_job, results
from tests.support.runs import generate, open_llm, random_ids, refusal
from tests.support.server import Running
from tests.support.tiny import save_model

PLAIN = {"speculative_config": "off", "enable_prefix_caching": False, "max_num_seqs": 1}
SYSTEM = {"role": "system", "content": "the quick brown fox jumps over the lazy dog. " * 56}
LETTERS = {"allowed_token_ids": [60, 51], "seed": 0}  # Z and Q, which no token joins.
ROWS = StructuredOutputsParams(json={"type": "array", "items": {"enum": ["ZZ top", 7]}})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: save_model(tmp_path_factory.mktemp(name), kind, **own, max_position_embeddings=2048)
        for name, (kind, own) in [("qwen", HYBRIDS["qwen3.5"]), ("gemma", CASES["gemma3"])]
    }


@pytest.fixture(params=["qwen", "gemma"])
def model(request, models):
    return models[request.param]


def make_jobs(seed):
    rng = random.Random(seed)
    jobs = [random_job(rng, 50) for _ in range(6)]
    for fields in ({"structured_outputs": ROWS, "seed": 0}, LETTERS):
        params = SamplingParams(max_tokens=60, logprobs=2, **fields)
        jobs.append(([60, 51, 60, 60, *random_ids(rng.randrange(60))], params))
    return jobs * 2  # The second of each meets the cache, and the first one's output.


def run_alone(model, jobs, **options):
    engine = real_engine(model, **PLAIN, **options)
    for job in jobs:
        engine.add(*job)
    engine.finish()
    return results(engine)


def test_same_bits_whatever_is_going_on(model, tmp_path):
    num_preemptions = num_hits = num_accepted = num_restored = 0
    jobs = make_jobs(0)
    expected, storage = run_alone(model, jobs, threads=1), {"cache_storage": tmp_path}
    for seed, options in enumerate(
        [
            {"max_total_tokens": 380, "max_num_batched_tokens": 33},
            {"max_total_tokens": 380, "enable_prefix_caching": False},
            {"max_total_tokens": 1500, "max_num_batched_tokens": 7, **storage},
            {"max_total_tokens": 1500, "threads": 2, **storage},  # A restart.
            {"speculative_config": {"method": "draft_model", "model": None}},
        ]
    ):
        if config := options.get("speculative_config"):
            config["model"] = str(save_model(tmp_path / "draft", "mistral", sliding_window=30))
        engine, rng = real_engine(model, always_drafts=True, **options), random.Random(seed)
        for job in jobs:
            sequence = engine.add(*job, priority=rng.randrange(2))
            if sequence.matcher is None and rng.random() < 0.3:
                sequence.matcher = Refuser(rng)
            for _ in range(rng.choice([0, 0, 3, 20])):
                engine.step()
                if engine.scheduler.running and rng.random() < 0.05:
                    engine.scheduler.preempt(rng.choice(engine.scheduler.running))
        engine.finish()
        engine.core.close(flushes=True)
        assert results(engine) == expected
        num_preemptions += engine.scheduler.num_preemptions
        num_accepted += engine.core.draft_policy.num_accepted
        num_hits += sum(x.num_cached_tokens > 0 for x in engine.outputs.values())
        num_restored += sum(bool(x.admission.num_restored) for x in engine.outputs)
    assert min(num_preemptions, num_hits, num_accepted, num_restored) > 0


@pytest.mark.parametrize("always_drafts", [False, True])
@pytest.mark.sweep(3)
def test_same_tokens_on_the_gpu_backend(model, always_drafts):
    jobs = make_jobs(1)[4:8] * 2
    config = {"method": "suffix"} if always_drafts else "off"
    engine = real_engine(
        model, always_drafts=always_drafts, backend="torch", speculative_config=config
    )
    assert engine.core.executor.runs_ahead
    for job in jobs:
        engine.add(*job)
    engine.finish()
    expected = run_alone(model, jobs[:4], backend="torch") * 2
    assert [x.token_ids for x in results(engine)] == [x.token_ids for x in expected]
    assert any(x.num_cached_tokens for x in engine.outputs.values())


@pytest.mark.parametrize("kind", [Eagle, Eagle3])
def test_a_head_drafts_for_it(model, kind, tmp_path):
    config = make_head(kind, tmp_path / "llama")[1].save(tmp_path / "llama", tmp_path / "head")[1]
    jobs = make_jobs(2)[5:8] * 2
    engine = real_engine(model, always_drafts=True, speculative_config=config)
    for job in jobs:
        engine.add(*job)
    engine.finish()
    assert results(engine) == run_alone(model, jobs)
    assert engine.core.draft_policy.num_accepted > 0


@pytest.mark.parametrize(("num_layers", "window"), [(26, 512), (34, 1024)], ids=["1B", "4B"])
def test_gemma_3_touches_under_a_quarter_of_the_pages_for_32k_tokens(tmp_path, num_layers, window):
    """With its layers and windows, but narrow heads, and no arithmetic."""
    shape = {"num_hidden_layers": num_layers, "sliding_window": window, "head_dim": 128}
    save_model(tmp_path, "gemma3_text", max_position_embeddings=32768, **shape)
    engine = real_engine(tmp_path, kv_cache_memory_bytes="400M", speculative_config="off")
    executor, sampled = engine.core.executor, SampledToken(5, 0, 0, [])
    executor.launch = lambda batch: lambda: [sampled for x in batch for _ in x.samples]
    prompt = [*random_ids(1000), 2, *random_ids(31000), 2, 5, 6]
    engine.add(prompt, 32768 - len(prompt))
    while engine.core.has_work:
        engine.core.step()
    engine.scheduler.audit()
    touched_bytes = engine.scheduler.cache._pool._num_touched * executor.page_bytes
    assert touched_bytes <= 2048 * executor.ungrouped_page.num_bytes / 4


def test_inspect_gives_each_kind_of_state(models, capsys):
    inspect(EngineOptions(str(models["qwen"])))
    inspect(EngineOptions(str(models["gemma"])))
    qwen, gemma = capsys.readouterr().out.split("Architecture")[1:]
    assert "4 layers" in qwen and "a state" in qwen and "Windows" not in qwen
    assert "1,280 bytes more for each of the last 40 tokens" in gemma and "a state" not in gemma


def test_the_host_tier_behind_a_gpus_cache(model):
    document = random_ids(300)
    engine = real_engine(model, backend="torch", hicache_size=1)
    cold = engine.run(document, params := SamplingParams(max_tokens=8, seed=0))
    wait_until(lambda: not engine.scheduler.tiers.tiers[0].backlog_bytes)
    engine.scheduler.cache.clear()
    warm = engine.run(document, params)
    engine.core.close(flushes=False)
    assert warm.num_cached_tokens >= 288
    assert warm.token_ids == cold.token_ids


def test_an_adapter_has_checkpoints_of_its_own(model, tmp_path):
    save_adapter(model, tmp_path)
    job = random_ids(100), SamplingParams(max_tokens=9, logprobs=1, seed=0)
    plain, cached = (real_engine(model, lora_modules={"a": tmp_path}, **x) for x in (PLAIN, {}))
    for engine in (plain, cached):
        for name in "-a-a":
            engine.run(*job, adapter=engine.input_processor.adapters.get(name))
    assert results(cached) == results(plain) and results(plain)[0] != results(plain)[1]
    assert [x.num_cached_tokens for x in cached.outputs.values()] == [0, 0, 99, 99]


def user(content):
    return {"role": "user", "content": content}


def reuse(llm, messages, max_tokens=20):
    """The share of the prompt that was cached, and the reply."""
    [output] = llm.chat(messages, SamplingParams(max_tokens=max_tokens, **LETTERS), use_tqdm=False)
    assert 1000 < len(output.prompt_token_ids) < 1400
    return output.num_cached_tokens / len(output.prompt_token_ids), output.outputs[0].text


def test_a_system_prompt_is_reused_by_the_next_turn_a_sibling_and_a_restart(model, place):
    first = [SYSTEM, user("whether the system will answer")]
    with open_llm(model, cache_storage=place) as llm:
        share, reply = reuse(llm, first, 100)
        second = [*first, {"role": "assistant", "content": reply}, user("and the dog")]
        assert share == 0
        assert reuse(llm, second)[0] >= 0.95
        assert reuse(llm, [SYSTEM, user("stop to wonder")])[0] >= 0.95
    for messages in (first, second, [SYSTEM, user("about sapwood")]):
        with open_llm(model, cache_storage=place) as llm:
            assert reuse(llm, messages)[0] >= 0.95


@pytest.mark.parametrize("template", public_files("chat-templates/Qwen3.5-4B.jinja"))
def test_the_next_turn_hits_when_the_template_drops_the_last_replys_thinking(model, template):
    messages = [SYSTEM]
    with open_llm(model, chat_template=str(template)) as llm:
        for turn in range(3):
            messages.append(user(f"whether the system will answer {turn}"[turn and 19 :]))
            share, thinking = reuse(llm, messages, 200)
            assert share >= 0.95 or not turn
            messages.append({"role": "assistant", "content": f"{thinking}\n</think>\n\nthe fox"})


def test_a_miss_is_explained(model, tmp_path):
    def chat(time):
        return {"messages": [SYSTEM, user(f"{'the fox ' * 20}{time} now")], "max_tokens": 1}

    with Running(model, cache_storage=tmp_path) as server:
        explain = partial(call, server.port, "/cache/explain")
        call(server.port, "/v1/chat/completions", chat("10:41"))
        wait_until(lambda: explain(chat("10:52"))[1]["cached_tokens"]["storage"] > 1000)
        found = explain(chat("10:52"))[1]
        usage = call(server.port, "/v1/chat/completions", chat("10:52"))[1]["usage"]
    assert found["cached_tokens"]["device"] == usage["prompt_tokens_details"]["cached_tokens"]
    assert found["divergence"]["text_after"].startswith("52 now")


def test_a_damaged_snapshot_is_a_miss(models, tmp_path):
    def ask():
        with open_llm(models["qwen"], cache_storage=tmp_path) as llm:
            return generate(llm, random_ids(100), max_tokens=5, logprobs=1, seed=0)

    cold = ask()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda x: x.stat().st_mtime)[:-6:2]:  # Not the six of tokens.
        path.write_bytes(path.read_bytes()[:-1])
    damaged, mended = ask(), ask()
    assert (damaged.num_cached_tokens, mended.num_cached_tokens) == (0, 96)
    assert cold.outputs == damaged.outputs == mended.outputs


def test_pages_stored_without_window_groups_still_hit(models, place, monkeypatch):
    def ask():
        with open_llm(models["gemma"], cache_storage=place) as llm:
            return generate(llm, random_ids(300), max_tokens=5, logprobs=1, seed=0)

    monkeypatch.setattr(tier, "BATCH_BYTES", 20_000)
    with monkeypatch.context() as patch:
        grouped = Backend.open
        patch.setattr(Backend, "open", lambda *x, **y: grouped(*x, **y | {"window_groups": False}))
        cold = ask()
    for warm in (ask(), ask()):
        assert (warm.num_cached_tokens, warm.outputs) == (288, cold.outputs)


def test_refusals(models, tiny):
    config = {"method": "draft_model", "model": str(models["qwen"])}
    assert "recurrent layers" in refusal(tiny, speculative_config=config)
    assert "for one request" in refusal(models["qwen"], kv_cache_memory_bytes="100K")
