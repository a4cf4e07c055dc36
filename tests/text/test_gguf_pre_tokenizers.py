import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, pre_tokenizers
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from sapwood.text.from_gguf import tokenizer_from_gguf
from sapwood.text.gguf_pre_tokenizers import PRE_TOKENIZERS
from tests.text.probe_vocabulary import PROBES, RECORDED, cuts, probe_metadata

LLAMA_CPP_CUTS = {
    name: found.split("|")
    for names, found in json.loads(RECORDED.read_text()).items()
    for name in names.split()
}
# Where llama.cpp only approximates a model's pattern, these are the model's own cuts.
OWN_CUTS = {
    "camelCase XMLs": dict.fromkeys(
        ("flint", "youtu", "kimi-k2", "tiny_aya", "cohere2moe"), "5 4 5"
    ),
    "a  5": dict.fromkeys(("afmoe", "tiny_aya", "cohere2moe"), "1 2 1"),
    "हिन्दी ไป็": {"kimi-k2": "18 10"},
}
texts = st.text("aB é\u00c9'sS1\u0663½.\n/\u0301字", max_size=16)


def split(patterns, text):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence(steps).pre_tokenize_str(text)


def test_every_name_is_recorded():
    assert len(LLAMA_CPP_CUTS) >= 101
    assert PRE_TOKENIZERS.keys() - LLAMA_CPP_CUTS.keys() == {"gpt2"}


@pytest.mark.parametrize("name", LLAMA_CPP_CUTS)
def test_cuts_bos_and_ignored_merges_equal_llama_cpp(name):
    metadata, text = probe_metadata(name), "".join(f"{probe}</s>" for probe in PROBES)
    ids = tokenizer_from_gguf(metadata).encode(text, add_special_tokens=True)
    assert dict(zip(PROBES, cuts(metadata, ids), strict=True)) == {
        probe: OWN_CUTS.get(probe, {}).get(name, recorded)
        for probe, recorded in zip(PROBES, LLAMA_CPP_CUTS[name], strict=True)
    }


@given(texts)
def test_qwen_patterns_equal_transformers(text):
    for name, module in (("qwen2", tokenization_qwen2), ("qwen35", tokenization_qwen3_5)):
        assert split(PRE_TOKENIZERS[name].patterns, text) == split([module.PRETOKENIZE_REGEX], text)


@pytest.mark.parametrize("name", ["gpt-4o", "tekken", "kimi-k2", "youtu", "flint", "tiny_aya"])
def test_capitals_beyond_ascii_begin_words(name):
    words = [word for word, _ in split(PRE_TOKENIZERS[name].patterns, "ÉCOLE caféÉté")]
    assert words == ["ÉCOLE", " café", "Été"]


@given(st.text("1111\u0663½a ", max_size=16))
def test_linear_grouping_of_digits_equals_the_models_patterns(text):
    for name, published in (
        ("tiny_aya", r"\d{1,3}(?=(?:\d{3})*\b)"),
        ("afmoe", r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"),
    ):
        assert split(PRE_TOKENIZERS[name].patterns[:1], text) == split([published], text)


@pytest.mark.parametrize("name", ["tiny_aya", "tekken-num3", "afmoe", "superbpe", "deepseek-llm"])
def test_long_runs_take_linear_time(name):
    began = time.process_time()
    split(PRE_TOKENIZERS[name].patterns, "1" * 60_000 + "a" + " " * 60_000 + "1")
    assert time.process_time() - began < 2
