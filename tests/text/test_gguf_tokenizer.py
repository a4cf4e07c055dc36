import pytest
import transformers

from sapwood import LoadError
from sapwood.text.from_gguf import tokenizer_from_gguf
from sapwood.weights.gguf import read_gguf
from tests.support.data import public_files

TEXT = "<|im_start|>It's 12345 naïve  \n\n\tfoxes 🌲, THEY'LL say...\r\n日本語  <|im_end|>"


@pytest.fixture
def metadata(tiny_gguf):
    return read_gguf(tiny_gguf).metadata


@pytest.mark.parametrize("path", public_files("gguf-vocab/*.gguf"))
def test_ids_equal_llama_cpp(path):
    tokenizer = tokenizer_from_gguf(read_gguf(path).metadata)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(expected) > 40
    for text, ids in zip(texts, expected, strict=False):
        assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, ids.split())), text


def test_qwen_splitting_equals_transformers(metadata):
    tokens, merges = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.merges"]
    reference = transformers.Qwen2Tokenizer(
        vocab={token: i for i, token in enumerate(tokens)},
        merges=[tuple(merge.split()) for merge in merges],
    ).backend_tokenizer
    ours = tokenizer_from_gguf(metadata | {"tokenizer.ggml.pre": "qwen2"})._backend
    assert ours.pre_tokenizer.pre_tokenize_str(TEXT) == reference.pre_tokenizer.pre_tokenize_str(
        TEXT
    )
    assert ours.encode("e\u0301").ids == reference.encode("e\u0301").ids


def test_control_and_user_defined_tokens_stay_whole(metadata):
    metadata["tokenizer.ggml.tokens"][-1], metadata["tokenizer.ggml.token_type"][-1] = "<think>", 4
    tokenizer = tokenizer_from_gguf(metadata)
    assert tokenizer.encode("<|im_start|><think>", add_special_tokens=True) == [1, 332]
    assert tokenizer.decode([1, 332], skip_special_tokens=True) == "<think>"


def test_the_bos_flag_applies(metadata):
    tokenizer = tokenizer_from_gguf(metadata | {"tokenizer.ggml.add_bos_token": True})
    bare = tokenizer.encode("fox", add_special_tokens=False)
    assert tokenizer.encode("fox", add_special_tokens=True) == [1, *bare]


def test_every_end_token_ends_a_turn(metadata):
    ends = {"tokenizer.ggml.eos_token_id": 50, "tokenizer.ggml.eot_token_id": 51}
    assert tokenizer_from_gguf(metadata | ends).end_token_ids == {0, 2, 50, 51}


@pytest.mark.parametrize("change", [{"merges": ["no such"]}, {"tokens": 7}, {"model": "bert"}])
def test_an_unusable_tokenizer_points_to_the_override(metadata, change):
    with pytest.raises(LoadError, match="--tokenizer"):
        tokenizer_from_gguf(metadata | {f"tokenizer.ggml.{k}": v for k, v in change.items()})
