"""Pages that come back from a tier give the bits of a cold run, and only to their own model."""

import hashlib
import logging
import random
import struct

import pytest
import torch
import xxhash

from sapwood import LoadError, SamplingParams
from sapwood.cache import tier
from sapwood.cache.records import Records
from sapwood.cache.stores.folder import FolderStore
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.scheduling.token_budget import TokenBudget
from tests.support.http import wait_until
from tests.support.jobs import random_job
from tests.support.runs import edited_copy, generate, open_llm, random_ids
from tests.support.tiny import save_model

DOCUMENT = random_ids(300)
WHOLE_PAGES = 288
PARAMS = {"seed": 0, "max_tokens": 8, "logprobs": 2, "ignore_eos": True}


def ask(model, prompt=DOCUMENT, **options):
    """On an engine of its own."""
    with open_llm(model, **options) as llm:
        return generate(llm, prompt, **PARAMS)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_restart_finds_the_document(tiny, place, kv_cache_dtype, monkeypatch):
    monkeypatch.setattr(tier, "BATCH_BYTES", 20_000)
    options = {"cache_storage": place, "kv_cache_dtype": kv_cache_dtype}
    cold, warm = ask(tiny, **options), ask(tiny, threads=1, max_num_batched_tokens=7, **options)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, WHOLE_PAGES)
    assert warm.outputs == cold.outputs == ask(tiny, kv_cache_dtype=kv_cache_dtype).outputs


def test_servers_share_a_store_and_requests_share_a_fetch(tiny, place):
    with open_llm(tiny, cache_storage=place) as second:
        ask(tiny, cache_storage=place)
        store, reads = second._engine.core.scheduler.tiers.tiers[0].store, []
        get, store.get = store.get, lambda keys: reads.extend(keys) or get(keys)
        outputs = second.generate([[*DOCUMENT, i] for i in range(5)], SamplingParams(max_tokens=1))
    assert min(output.num_cached_tokens for output in outputs) == WHOLE_PAGES
    assert len(reads) == WHOLE_PAGES // 16


def test_same_bits_under_eviction_and_preemption(tiny, place):
    rng = random.Random(0)
    prompts, params = zip(*(random_job(rng, 40) for _ in range(30)), strict=True)
    with open_llm(tiny, enable_prefix_caching=False) as llm:
        expected = llm.generate(prompts, params)
    with open_llm(tiny, cache_storage=place, kv_cache_memory_bytes="110K") as llm:
        for _ in range(2):
            got = llm.generate(prompts, params)
            assert [(x.outputs, x.prompt_logprobs) for x in got] == [
                (x.outputs, x.prompt_logprobs) for x in expected
            ]
    llm._engine.core.scheduler.audit()


def test_whatever_shapes_a_pages_bits_keeps_it_apart(tiny, tiny_gguf, tmp_path):
    options = {"cache_storage": tmp_path / "kv"}
    ask(tiny, **options)
    retrained = save_model(tmp_path / "retrained", "llama")
    with (retrained / "model.safetensors").open("r+b") as file:
        file.seek(-20_000, 2)
        file.write(b"\x01")
    others = [
        (retrained, {}),
        (tiny_gguf, {}),
        (tiny, {"kv_cache_dtype": "fp8"}),
        (tiny, {"hf_overrides": {"rope_scaling": {"rope_type": "linear", "factor": 2}}}),
        (tiny, {"hf_overrides": {"model_type": "mistral", "sliding_window": 900}}),
        (tiny, {"instruction_set": "portable"}),
        (tiny, {"backend": "torch"}),
    ]
    assert [ask(model, **options, **own).num_cached_tokens for model, own in others] == [0] * 7
    salted = {"prompt_token_ids": DOCUMENT, "cache_salt": "a"}
    assert [ask(tiny, salted, **options).num_cached_tokens for _ in range(2)] == [0, WHOLE_PAGES]
    assert ask(edited_copy(tiny, tmp_path / "renamed"), **options).num_cached_tokens == WHOLE_PAGES


@pytest.mark.parametrize(("size", "cells"), [(1, "auto"), (2, "int8")])
def test_the_host_tier_behind_a_gpus_cache(tiny, size, cells):
    options = {"backend": "torch", "tensor_parallel_size": size, "kv_cache_dtype": cells}
    with open_llm(tiny, kv_cache_memory_bytes="200K", hicache_ratio=20, **options) as llm:
        cold = generate(llm, DOCUMENT, **PARAMS)
        for seed in range(1, 9):
            generate(llm, random_ids(300, seed), max_tokens=1)
        [request] = llm._input_processor.add(RequestGroup(), DOCUMENT, SamplingParams())
        assert llm._engine.count_cached(request) == {"device": (0, 0), "host": (WHOLE_PAGES,) * 2}
        warm = generate(llm, DOCUMENT, **PARAMS)
        wait_until(lambda: not llm._engine.core.scheduler.tiers.tiers[0].backlog_bytes)
        assert llm._engine.clear_cache()
        assert llm._engine.count_cached(request) == {"device": (0, 0), "host": (0, 0)}
    assert warm.num_cached_tokens == WHOLE_PAGES
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    torch.testing.assert_close(
        *(x.outputs[0].cumulative_logprob for x in (warm, cold)), atol=1e-2, rtol=0
    )


def test_a_full_store_drops_the_ends_of_documents_first(tiny, place, tmp_path, request):
    ask(tiny, cache_storage=place, cache_storage_size="50k")
    if "://" in place:
        client = request.getfixturevalue("redis_server").client
        sizes = [client.strlen(key) for key in client.keys("sapwood:v1:" + "?" * 64)]
    else:
        paths = list((tmp_path / "kv").rglob("*"))
        assert not any(path.stat().st_mode & 0o077 for path in paths)
        sizes = [path.stat().st_size for path in paths if path.is_file()]
    assert 35_000 < sum(sizes) <= 50_000
    assert ask(tiny, cache_storage=place).num_cached_tokens >= 16 * (len(sizes) - 1)


def test_reading_stops_when_computing_is_quicker(tiny, place, monkeypatch, caplog):
    ask(tiny, cache_storage=place)
    monkeypatch.setattr(tier, "BATCH_BYTES", 10_000)
    monkeypatch.setattr(TokenBudget, "seconds_per_token", lambda _: 1e-9)
    monkeypatch.setattr("sapwood.cache.fetch.MIN_WAIT_S", 20.0)
    assert ask(tiny, cache_storage=place).num_cached_tokens == 32
    assert "computing is quicker" in caplog.text


def test_version_1_as_the_docs_give_it(tmp_path):
    fingerprint, page = bytes(range(32)), b"page" * 10
    root = hashlib.sha256(fingerprint + b'"salt"').digest()
    key = hashlib.sha256(root + struct.pack("<2I", 5, 70000)).digest()
    (path := tmp_path / "v1" / key.hex()[:2] / key.hex()).parent.mkdir(parents=True)
    path.write_bytes(
        b"SAPWOODK\1\0\0\0\0\0\0\0" + fingerprint + key + xxhash.xxh3_128(page).digest() + page
    )
    records = Records(fingerprint, len(page))
    assert records.next_key(records.root_key("salt"), [5, 70000]) == key
    [record] = FolderStore(tmp_path, 1000, records.record_bytes).get([key])
    assert records.read(key, record) == page
    assert records.write(key, memoryview(page)) == record


def test_sglangs_flags(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR", str(tmp_path))
    flags = {"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}
    with caplog.at_level(logging.WARNING):
        ask(tiny, hicache_write_policy="write_back", **flags)
    assert ["no effect" in message for message in caplog.messages] == [True, True]
    assert ask(tiny, cache_storage=tmp_path).num_cached_tokens == WHOLE_PAGES


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cache_storage": __file__}, "cannot use --cache-storage"),
        ({"cache_storage": "s3://user:secret@bucket"}, "must be a folder"),
        ({"cache_storage": "redis://:secret@127.0.0.1:port"}, "not a valid Redis URL"),
        ({"cache_storage": "unused", "cache_storage_size": 10}, "under a page"),
        ({"cache_storage": "unused", "enable_prefix_caching": False}, "prefix caching"),
        ({"hicache_storage_backend": "mooncake"}, "mooncake"),
        ({"backend": "torch", "hicache_size": 10**6}, "the host tier asks for"),
    ],
)
def test_refusals(tiny, options, cause):
    with pytest.raises(LoadError, match=cause) as raised:
        open_llm(tiny, **options)
    assert "secret" not in str(raised.value)
