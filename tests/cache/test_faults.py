"""A store that is damaged, full, down or slow costs only speed."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from sapwood.cache import fetch, tier
from sapwood.cache.stores import folder
from sapwood.engine.scheduling.token_budget import TokenBudget
from tests.cache.test_tiers import DOCUMENT, PARAMS, WHOLE_PAGES, ask
from tests.support.http import call, read_port, wait_until
from tests.support.runs import generate, open_llm, random_ids


def files_in_order(root):
    paths = [path for path in root.rglob("*") if path.is_file()]
    return sorted(paths, key=lambda path: -path.stat().st_mtime)


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


DAMAGES = {
    "a flipped bit": lambda data, other: data[:999] + bytes([data[999] ^ 1]) + data[1000:],
    "truncated": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "too long": lambda data, other: data + b"\0",
    "another version": lambda data, other: data[:8] + b"\2" + data[9:],
    "another page": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_page_is_a_miss_and_is_replaced(tiny, tmp_path, damage, caplog, monkeypatch):
    monkeypatch.setattr("sapwood.cache.tiers.TICK_S", 10**9)
    cold, files = ask(tiny, cache_storage=tmp_path), files_in_order(tmp_path)
    files[5].write_bytes(damage(files[5].read_bytes(), files[6].read_bytes()))
    for num_cached in (5 * 16, WHOLE_PAGES):
        output = ask(tiny, cache_storage=tmp_path)
        assert (output.outputs, output.num_cached_tokens) == (cold.outputs, num_cached)
    assert len(warnings(caplog)) == 1


def test_damage_in_redis(tiny, redis_server):
    cold, client = ask(tiny, cache_storage=redis_server.url), redis_server.client
    for key in client.keys("sapwood:v1:" + "?" * 64):
        client.setrange(key, 200, "x")
    client.delete("sapwood:v1:sizes")
    for num_cached in (0, WHOLE_PAGES):
        output = ask(tiny, cache_storage=redis_server.url)
        assert (output.outputs, output.num_cached_tokens) == (cold.outputs, num_cached)


def test_a_full_disk_still_reads(tiny, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tier, "PAUSE_S", 0)
    cold, files = ask(tiny, cache_storage=tmp_path), set(files_in_order(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (1000, limits[1])
    )  # Each write fails part of the way.
    try:
        with open_llm(tiny, cache_storage=tmp_path) as llm:
            for seed in range(1, 4):
                generate(llm, random_ids(100, seed))
            warm = generate(llm, DOCUMENT, **PARAMS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (warm.outputs, warm.num_cached_tokens) == (cold.outputs, WHOLE_PAGES)
    [warning] = warnings(caplog)
    assert os.strerror(errno.EFBIG) in warning
    assert set(files_in_order(tmp_path)) == files


def test_a_folder_that_is_removed_comes_back(tiny, tmp_path):
    with open_llm(tiny, cache_storage=tmp_path / "kv") as llm:
        shutil.rmtree(tmp_path / "kv")
        generate(llm, DOCUMENT)
    assert ask(tiny, cache_storage=tmp_path / "kv").num_cached_tokens == WHOLE_PAGES


def test_redis_that_is_full(tiny, redis_server, caplog):
    redis_server.client.config_set("maxmemory", 1)
    assert ask(tiny, cache_storage=redis_server.url).outputs == ask(tiny).outputs
    [warning] = warnings(caplog)
    assert "maxmemory" in warning and "SAPWOOD" not in warning


def test_redis_that_is_down_and_comes_back(tiny, redis_server, caplog, monkeypatch):
    monkeypatch.setattr(tier, "PAUSE_S", 0)
    redis_server.stop()
    with open_llm(tiny, cache_storage=redis_server.url) as llm:
        [storage] = llm._engine.core.scheduler.tiers.tiers
        for seed in range(3):
            assert (
                generate(llm, random_ids(300, seed), **PARAMS).outputs
                == ask(tiny, random_ids(300, seed)).outputs
            )
        wait_until(lambda: not storage.unsaved and not storage.backlog_bytes)
        assert len(warnings(caplog)) == 2  # For reads, and for writes.
        redis_server.start()
        generate(llm, DOCUMENT)
    assert "secret" not in caplog.text
    assert ask(tiny, cache_storage=redis_server.url).num_cached_tokens == WHOLE_PAGES


def test_redis_that_hangs(tiny, redis_server, caplog, monkeypatch):
    cold = ask(tiny, cache_storage=redis_server.url)
    monkeypatch.setattr(fetch, "MAX_WAIT_S", 0.2)
    with open_llm(tiny, cache_storage=redis_server.url) as llm:
        redis_server.process.send_signal(signal.SIGSTOP)
        output = generate(llm, DOCUMENT, **PARAMS)
        generate(llm, random_ids(100, 1))
        assert len([text for text in warnings(caplog) if text.startswith("reads")]) == 1
        redis_server.process.send_signal(signal.SIGCONT)
    assert (output.outputs, output.num_cached_tokens) == (cold.outputs, 0)


# A server whose every write stalls before it is renamed into place, for as long as it is told.
SLOW_SERVER = """
import pathlib, sys, time
from sapwood.cli.main import main
replace = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: time.sleep(float(sys.argv[1])) or replace(*paths)
main(["serve", "--port", "0", "--device", "cpu", *sys.argv[2:]])
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.sweep(2)
def test_a_signal_during_a_write(tiny, tmp_path, monkeypatch, signal_number):
    is_killed = signal_number == signal.SIGKILL
    command = [sys.executable, "-c", SLOW_SERVER, "60" if is_killed else "0.05", tiny]
    with subprocess.Popen(
        [*command, "--cache-storage", tmp_path], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            call(read_port(server)[0], "/v1/completions", {"prompt": DOCUMENT, "max_tokens": 1})
            wait_until(lambda: any(tmp_path.rglob("draft-*" if is_killed else "v1/*/*")))
            server.send_signal(signal_number)
            assert server.wait(60) == (-9 if is_killed else 0)
        finally:
            server.kill()
    monkeypatch.setattr(folder, "ABANDONED_S", 0)
    output = ask(tiny, cache_storage=tmp_path)
    assert (output.outputs, output.num_cached_tokens) == (
        ask(tiny).outputs,
        0 if is_killed else WHOLE_PAGES,
    )
    assert not any(tmp_path.rglob("draft-*"))


def test_a_store_that_is_slow_to_miss_is_paused(tiny, tmp_path, caplog, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(TokenBudget, "seconds_per_token", lambda _: 0)
    monkeypatch.setattr(tier.Tier, "count_leading", lambda *_: answers.wait(60) and 0)
    with open_llm(tiny, cache_storage=tmp_path) as llm:
        for seed in range(fetch.MAX_STALLS):
            generate(llm, random_ids(40, seed))
        answers.set()
    [warning] = warnings(caplog)
    assert "no answer came" in warning
