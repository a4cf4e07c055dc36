"""The forms that a model comes in, and the ways that one can be broken."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood import LoadError, RequestError
from sapwood.backends import machine, sizing
from sapwood.weights import safetensors
from sapwood.weights.gguf import read_gguf
from tests.support.gguf_writer import convert
from tests.support.runs import edited_copy, generate, open_llm, random_ids, refusal, score
from tests.support.tiny import save_model, with_f64_head

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def test_the_gguf_parser_agrees_with_the_gguf_package(tiny_gguf):
    ours, theirs = read_gguf(tiny_gguf), gguf.GGUFReader(tiny_gguf)
    fields = {k: v.contents() for k, v in theirs.fields.items() if not k.startswith("GGUF.")}
    assert ours.metadata == fields
    assert {k: (v.dtype, v.shape, v.data.tobytes()) for k, v in ours.weights.items()} == {
        x.name: (x.tensor_type.name, tuple(x.shape[::-1]), x.data.tobytes()) for x in theirs.tensors
    }


def test_split_gguf(tiny, tiny_gguf, tmp_path):
    convert(tiny, tmp_path / "m.gguf", "Q8_0", split_max_tensors=8)
    first, second, _ = sorted(tmp_path.iterdir())
    with open_llm(first) as split, open_llm(tmp_path) as folder, open_llm(tiny_gguf) as whole:
        ids = random_ids(20)
        assert score(split, ids) == score(folder, ids) == score(whole, ids)
    second.unlink()
    assert second.name in refusal(first)
    second.write_text(POINTER)
    assert f"{second.name} is only a Git LFS pointer" in refusal(first)
    assert "one of 3 parts" in refusal(first.rename(tmp_path / "renamed.gguf"))


def test_a_gguf_file_needs_no_extension(tiny_gguf, tmp_path):
    with open_llm(shutil.copy(tiny_gguf, tmp_path / "sha256-1f")) as llm:
        assert len(generate(llm, "hi", max_tokens=2, ignore_eos=True).outputs[0].token_ids) == 2


def test_a_gguf_file_beside_the_files_of_its_source(tiny, tiny_gguf, tmp_path):
    folder, ids = shutil.copytree(tiny, tmp_path / "m"), random_ids(20)
    shutil.copy(tiny_gguf, folder)
    with open_llm(tiny_gguf) as quantized, open_llm(tiny) as floats:
        expected = score(quantized, ids)
        with open_llm(folder) as both, open_llm(folder, load_format="gguf") as chosen:
            assert score(both, ids) == score(floats, ids) != score(chosen, ids) == expected
    (folder / "model.safetensors").unlink()
    (folder / safetensors.INDEX_NAME).write_text('{"weight_map": {"a": "gone.safetensors"}}')
    with open_llm(folder) as llm:
        assert score(llm, ids) == expected


def test_shards_beside_a_stale_index_or_none(tiny, tmp_path):
    index = save_model(tmp_path, "llama", max_shard_size="200KB") / safetensors.INDEX_NAME
    index.write_text(index.read_text().replace("-of-0", "-of-1"))
    with open_llm(tiny) as whole, open_llm(tmp_path) as stale:
        index.unlink()
        with open_llm(tmp_path) as bare:
            ids = random_ids(20)
            assert score(stale, ids) == score(bare, ids) == score(whole, ids)


def test_more_threads_than_processors_get_a_warning(tiny, monkeypatch, caplog):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: {0, 1})
    for threads in (2, 3):
        with open_llm(tiny, threads=threads):
            assert ("more than the 2 processors" in caplog.text) == (threads == 3)


def test_a_missing_shard_is_named(tmp_path):
    save_model(tmp_path, "llama", max_shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(tmp_path)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_truncated_files(tiny, tiny_gguf, tmp_path, share):
    folder = shutil.copytree(tiny, tmp_path / "folder")
    single = shutil.copy(tiny_gguf, tmp_path / "m.gguf")
    for model, file in ((folder, folder / "model.safetensors"), (single, single)):
        data = file.read_bytes()
        file.write_bytes(data[: int(len(data) * share)])
        assert f"{file} is {'truncated' if share else 'empty'}" in refusal(model)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 128}, "has shape (160, 96); expected (128, 96)"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not one of"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "'bitsandbytes'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq with bits 3"),
    ],
)
def test_bad_configs(tiny, tmp_path, changes, cause):
    assert cause in refusal(edited_copy(tiny, tmp_path, **changes))


def test_tensor_types_without_a_kernel_are_named(tiny, tmp_path):
    assert "no kernel for tensor type F64" in refusal(with_f64_head(tiny, tmp_path))

    def add_unknown(writer):
        writer.add_tensor("odd", np.zeros(8, np.float32), raw_dtype=999)

    assert "unknown type 999" in refusal(convert(tiny, tmp_path / "b.gguf", edit=add_unknown))


def test_a_header_with_an_impossible_count(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0))
    assert "claims a list" in refusal(tmp_path / "m.gguf")


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_header_is_refused_or_read_within_the_file(tiny, tiny_gguf, tmp_path, damage):
    for source, read in (
        (tiny_gguf, lambda path: read_gguf(path).weights),
        (tiny / "model.safetensors", safetensors.read_file),
    ):
        data = bytearray(source.read_bytes())
        for at, byte in damage:
            data[at if source is tiny_gguf else at % 2000] = byte
        (path := tmp_path / source.name).unlink(missing_ok=True)
        path.write_bytes(data)
        try:
            assert all(weight.data.size <= len(data) for weight in read(path).values())
        except LoadError as error:
            assert str(error)


def test_sizes_that_do_not_fit(tiny, monkeypatch):
    assert "that the KV cache holds" in refusal(
        tiny, max_model_len=900, kv_cache_memory_bytes="50K"
    )
    assert "under a page" in refusal(tiny, kv_cache_memory_bytes=10)
    assert "--kv-cache-memory-bytes asks for" in refusal(tiny, kv_cache_memory_bytes="900T")
    monkeypatch.setattr(machine, "available_bytes", lambda: 100_000)
    assert "too large for memory" in refusal(tiny)


def test_a_model_too_large_for_memory_runs_from_its_file(tiny_gguf, monkeypatch, caplog):
    ids = random_ids(40)
    with open_llm(tiny_gguf) as packed, open_llm(tiny_gguf, load_format="mmap") as mapped:
        expected = score(packed, ids)
        assert score(mapped, ids) == expected
    monkeypatch.setattr(machine, "available_bytes", lambda: sizing.WORKING_BYTES + 150_000)
    with open_llm(tiny_gguf, kv_cache_memory_bytes=None) as llm:
        assert score(llm, ids) == expected
    assert "will run from their file" in caplog.text


def test_quantising_at_load_equals_a_converted_file(tiny, tiny_gguf):
    ids = random_ids(40)
    with open_llm(tiny, quantization="q8_0") as a, open_llm(tiny_gguf, tokenizer=tiny) as b:
        assert score(a, ids) == score(b, ids)
        with open_llm(tiny, quantization="q4_0") as c:
            assert score(c, ids) != score(b, ids)
    assert "the model's is none" in refusal(tiny, quantization="awq")
    assert "the model is safetensors" in refusal(tiny, load_format="gguf")


def test_a_small_cache_shortens_the_context(tiny):
    with open_llm(tiny, kv_cache_memory_bytes=3 * 4096) as llm:
        output = generate(llm, random_ids(40), max_tokens=None, ignore_eos=True).outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (3 * 16 - 40, "length")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_dummy_weights_need_only_a_config(tiny, tmp_path, dtype):
    config = json.loads((tiny / "config.json").read_text()) | {"dtype": dtype}
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(config))
    assert "model.safetensors" in refusal(tmp_path)
    with open_llm(tmp_path, load_format="dummy") as llm:
        output = generate(llm, [5, 6], seed=0, ignore_eos=True).outputs[0]
        assert len(set(output.token_ids)) > 8
        with pytest.raises(RequestError, match="no tokenizer"):
            generate(llm, "text")
    with open_llm(tmp_path, load_format="dummy", tokenizer=str(tiny)) as llm:
        assert generate(llm, "text", seed=0, ignore_eos=True).outputs[0].text


def test_tokenizer_override_rescues_an_unknown_pre_tokenizer(tiny, tmp_path):
    file = convert(tiny, tmp_path / "m.gguf", pre="novel")
    assert "'novel', is unknown: name the model's tokenizer with --tokenizer" in refusal(file)
    with open_llm(file, tokenizer=tiny) as llm, open_llm(tiny) as original:
        assert llm.get_tokenizer().encode("the fox") == original.get_tokenizer().encode("the fox")


def test_hf_overrides_patch_the_config(tiny):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
    with open_llm(tiny, hf_overrides={"rope_scaling": yarn}) as llm:
        assert len(score(llm, random_ids(1500), top=0)) == 1499
