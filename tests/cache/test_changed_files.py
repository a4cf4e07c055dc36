"""A model's files change under a running engine."""

import os
import shutil

import pytest

from sapwood import LoadError
from sapwood.core.errors import EngineError
from sapwood.engine.startup import loading
from tests.support.runs import generate, open_llm, random_ids

DOCUMENT = random_ids(100)


def ask(llm):
    return generate(llm, DOCUMENT, temperature=0, max_tokens=4, logprobs=2).outputs


def overwrite(file):
    with file.open("r+b") as stream:
        stream.seek(-200_000, os.SEEK_END)
        stream.write(b"\x11\x3c" * 100_000)


def overwrite_keeping_times(file):
    before = file.stat()
    overwrite(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(file):
    os.truncate(file, 5000)


def rename_another_over(file):
    overwrite(other := shutil.copy(file, file.with_name("new")))
    other.replace(file)


@pytest.fixture
def weights(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"


@pytest.mark.parametrize("change", [overwrite, overwrite_keeping_times, truncate])
def test_mapped_weights_that_change_stop_the_engine_and_store_nothing(weights, tmp_path, change):
    store = tmp_path / "kv"
    with open_llm(weights.parent, load_format="mmap", cache_storage=str(store)) as llm:
        before = set(store.rglob("*"))
        change(weights)
        with pytest.raises(EngineError, match=r"model\.safetensors was overwritten"):
            ask(llm)
    assert set(store.rglob("*")) == before


@pytest.mark.parametrize(
    ("load_format", "change"),
    [
        ("auto", overwrite),
        ("auto", truncate),
        ("mmap", rename_another_over),
        ("mmap", lambda file: file.unlink()),
        ("mmap", lambda file: file.chmod(0o400)),
        ("mmap", lambda file: file.rename(file.with_name("old"))),
    ],
)
def test_other_changes_do_no_harm(tiny, weights, load_format, change):
    with open_llm(weights.parent, load_format=load_format) as llm, open_llm(tiny) as untouched:
        change(weights)
        assert ask(llm) == ask(untouched)


def test_weights_that_change_between_loading_and_fingerprinting(weights, tmp_path, monkeypatch):
    open_tiers = loading.open_tiers
    monkeypatch.setattr(loading, "open_tiers", lambda *x: overwrite(weights) or open_tiers(*x))
    with pytest.raises(LoadError, match="was overwritten"):
        open_llm(weights.parent, cache_storage=str(tmp_path / "kv"))
