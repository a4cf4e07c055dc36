"""Many adapters at once: slots, the cache, and loading at run time."""

import random
import shutil
import threading

import pytest

from sapwood import LoadError, LoRARequest, SamplingParams, StructuredOutputsParams
from sapwood.engine.scheduling.admission import MAX_OVERTAKEN
from tests.support.fake import real_engine
from tests.support.http import call, wait_until
from tests.support.jobs import random_job, results
from tests.support.runs import edited_copy, open_llm, random_ids
from tests.support.server import Running

SCHEMA = StructuredOutputsParams(
    json={"type": "array", "items": {"type": "boolean"}, "minItems": 9}
)
ASK = {"prompt": random_ids(40), "max_tokens": 8, "temperature": 0, "logprobs": 1}


@pytest.mark.parametrize("num_slots", [1, 2, 8])
def test_in_a_mixed_batch_each_request_has_the_bits_that_it_has_alone(
    tiny_gguf, modules, num_slots
):
    rng = random.Random(num_slots)
    jobs = [random_job(rng, 30) for _ in range(12)]
    jobs += [
        ([5, 6], SamplingParams(seed=1, max_tokens=30, logprobs=1, structured_outputs=SCHEMA))
    ] * 4
    jobs[:3] = [([7, 8], SamplingParams(seed=1, allowed_token_ids=[7, 8], logprobs=1))] * 3
    names = [*"abc", *rng.choices("abc-", k=9), *"abc-"]
    plain = {"speculative_config": "off", "enable_prefix_caching": False, "threads": 1}
    alone = real_engine(tiny_gguf, lora_modules=modules, **plain)
    busy = real_engine(
        tiny_gguf,
        always_drafts=True,
        lora_modules=modules,
        max_loras_per_batch=num_slots,
        max_total_tokens=700,
        threads=3,
    )
    for job, name in zip(jobs, names, strict=True):
        alone.run(*job, adapter=alone.input_processor.adapters.get(name))
        busy.add(*job, adapter=busy.input_processor.adapters.get(name))
    busy.finish()
    assert results(busy) == results(alone)
    assert len({x.logprobs[-1].logprob for x in results(busy)[-4:]}) == 4
    assert busy.core.draft_policy.num_accepted > 0


def test_a_rare_adapter_is_not_starved_by_a_popular_one(tiny, modules):
    engine = real_engine(tiny, lora_modules=modules, max_loras_per_batch=1)
    popular, rare = map(engine.input_processor.adapters.get, "ab")
    first = engine.add([5], SamplingParams(max_tokens=5, ignore_eos=True), adapter=popular)
    while not first.is_streaming:
        engine.step()
    waiter, num_later = engine.add([6], 1, adapter=rare), 0
    while waiter.slot < 0 and engine.core.slots.num_loads < 2:
        engine.add([7], SamplingParams(max_tokens=5, ignore_eos=True), adapter=popular)
        engine.step()
        assert (num_later := num_later + 1) < MAX_OVERTAKEN + 20
    engine.finish()
    assert engine.outputs[waiter].finish_reason


def test_a_holder_that_is_pushed_back_still_runs(tiny, modules):
    engine = real_engine(tiny, lora_modules=modules, max_loras_per_batch=1, max_num_seqs=1)
    first, second = map(engine.input_processor.adapters.get, "ab")
    early = [engine.add([5], 9, adapter=first) for _ in range(2)]
    while not early[0].is_streaming:
        engine.step()
    for _ in range(70):
        engine.add([6], 1, adapter=second, priority=-1)
    engine.finish()
    assert all(output.finish_reason for output in engine.outputs.values())


def test_a_new_id_reads_the_files_again(tiny, shelf, tmp_path):
    with open_llm(tiny, enable_lora=True) as llm:
        replies = []
        for name, number in (("a", 1), ("b", 1), ("b", 2)):
            shutil.copytree(shelf / name, tmp_path, dirs_exist_ok=True)
            wanted = LoRARequest("x", number, tmp_path)
            replies += llm.generate("hi", SamplingParams(seed=1), lora_request=wanted)[0].outputs
    assert replies[0] == replies[1] != replies[2]


def test_other_streams_go_on_while_one_loads_and_when_it_fails(tiny, modules):
    engine, may_read = real_engine(tiny, lora_modules=modules), threading.Event()

    def read(adapter):
        assert may_read.wait(60)
        raise LoadError("the disk broke")

    slots = engine.core.slots
    works, slots._read = slots._read, read
    cold = engine.add([5], 3, adapter=engine.input_processor.adapters.get("a"))
    other = engine.add([6], SamplingParams(max_tokens=20, ignore_eos=True))
    while not other.is_finished:
        engine.step()
    assert not cold.is_finished
    may_read.set()
    engine.finish()
    assert "cannot load 'a': the disk broke" in str(engine.outputs[cold].error)
    slots._read = works
    assert engine.run([5], 3, adapter=cold.spec.adapter).error is None


def test_the_cache_and_its_storage_know_an_adapter_by_its_content(tiny, shelf, tmp_path):
    same = shutil.copytree(shelf / "a", tmp_path / "same")
    scaled = edited_copy(shelf / "a", tmp_path / "scaled", "adapter_config.json", lora_alpha=13)

    def count_cached(*paths):
        with open_llm(tiny, enable_lora=True, cache_storage=str(tmp_path / "kv")) as llm:
            wanted = [path and LoRARequest("name", 1, path) for path in paths]
            return [
                llm.generate(random_ids(65), lora_request=x)[0].num_cached_tokens for x in wanted
            ]

    assert count_cached(shelf / "a", None, same, scaled) == [0, 0, 64, 0]
    assert count_cached(shelf / "b", same) == [0, 64]


def ask(server, **fields):
    status, reply = call(server.port, "/v1/completions", ASK | fields)
    return reply["choices"][0]["logprobs"] if status == 200 else status


def test_each_way_to_choose_one(tiny, modules):
    with Running(tiny, lora_modules=modules) as server:
        cards = {card.id: card.parent for card in server.client.models.list()}
        assert cards == {"m": None, "alias": None, "a": "m", "b": "m", "c": "m"}
        chosen = ask(server, model="a")
        assert chosen == ask(server, model="m:a") == ask(server, model="m", lora_path="a")
        assert ask(server, model="m") != chosen != ask(server, model="b")
        assert (
            ask(server, model="z") == ask(server, model="m:z") == ask(server, lora_path="z") == 404
        )
        messages = [{"role": "user", "content": "hi"}]
        assert (
            server.anthropic.messages.create(model="a", max_tokens=1, messages=messages).model
            == "a"
        )
        status, reply = call(server.port, "/v1/unload_lora_adapter", {"lora_name": "a"})
        assert (status, "--lora-dir" in reply["error"]["message"]) == (403, True)
        held = [call(server.port, "/cache/explain", ASK | {"model": x})[1] for x in "ac"]
        assert [x["cached_tokens"]["device"] for x in held] == [40, 0]
    with pytest.raises(LoadError, match="both called 'a'"):
        Running(tiny, lora_modules=modules, served_model_name=["a"])


def test_loading_and_unloading_below_one_folder(tiny, shelf, tmp_path):
    folder = shutil.copytree(shelf, tmp_path / "inside")
    (folder / "link").symlink_to(shelf / "a")
    with Running(tiny, lora_dir=str(folder)) as server:

        def load(name, path, route="/v1/load_lora_adapter", **more):
            return call(server.port, route, {"lora_name": name, "lora_path": str(path), **more})

        assert load("x", "a")[0] == 200
        first = ask(server, model="x")
        assert load("x", "b")[0] == load("m", "b")[0] == load("", "b")[0] == 400
        assert load("x", folder / "b", load_inplace=True)[0] == 200
        assert ask(server, model="x") not in (first, 404)
        for outside in (shelf / "a", "link", "../inside/../none", "a\0"):
            status, reply = load("y", outside)
            assert (status, "below --lora-dir" in reply["error"]["message"]) == (400, True)
        done = {
            "success": True,
            "error_message": "",
            "loaded_adapters": {"x": str(folder / "b"), "y": "a"},
        }
        assert load("y", "a", "/load_lora_adapter") == (200, done)
        assert load("y", "a", "/load_lora_adapter")[1]["success"] is False

        executor, may_run = server.engine.core.executor, threading.Event()
        launch = executor.launch
        executor.launch = lambda batch: may_run.wait(60) and launch(batch)
        replies = []
        (thread := threading.Thread(target=lambda: replies.append(ask(server, model="y")))).start()
        wait_until(lambda: server.engine.core.scheduler.running)
        assert call(server.port, "/unload_lora_adapter", {"lora_name": "y"})[1]["success"]
        may_run.set()
        thread.join()
        assert replies == [first]
        assert ask(server, model="y") == 404
        assert call(server.port, "/v1/unload_lora_adapter", {"lora_name": "y"})[0] == 404
