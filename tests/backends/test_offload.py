"""Experts and layers on the CPU's kernels, beside a CPU that stands in for the card."""

import logging
import re
from collections import Counter

import numpy as np
import pytest

from benchmarks.synthetic import make_model
from sapwood import EngineError, LoadError, LoRARequest, SamplingParams
from sapwood.backends import offload
from sapwood.backends.gpu.executor import GpuExecutor
from sapwood.backends.gpu.platform import CardFullError, HostPlatform
from sapwood.backends.offload import Offload, OffloadPlanner
from sapwood.backends.stages import Layers
from sapwood.cli.inspect import inspect
from sapwood.core.ops import trace
from sapwood.core.options import EngineOptions
from sapwood.core.weight import Weight
from tests.support.adapters import save_adapter
from tests.support.architectures import CASES, EXPERTS
from tests.support.fake import draft_always, real_engine
from tests.support.gguf_writer import convert
from tests.support.pictures import asking, data_url, noise, save_gemma
from tests.support.runs import generate, open_llm, random_ids
from tests.support.strict_device import StrictDevice, strict_device
from tests.support.tiny import SHAPE, save_model

GB = 10**9
TORCH = {"backend": "torch", "threads": 1}
# Qwen3-30B-A3B: 61 GB, of which each layer's experts are 1.2 GB.
LARGE = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128}
LARGE |= {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
LARGE |= {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 768 * 16}
LARGE |= {"max_position_embeddings": 40960}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Three recurrent layers and then attention, each with nine experts and a shared one."""
    kind, settings = CASES["qwen3.5-moe"]
    return save_model(tmp_path_factory.mktemp("hybrid"), kind, **settings)


@pytest.fixture(scope="module")
def large():
    return Layers(trace(make_model(LARGE)))


def plan(layers, **options):
    return OffloadPlanner(layers, EngineOptions("m", device="cuda", **options))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"n_gpu_layers": 99}, (0, 0)),
        ({"n_gpu_layers": "all", "n_cpu_moe": 5}, (0, 5)),
        ({"n_gpu_layers": 49, "cpu_moe": True}, (0, 48)),
        ({"n_gpu_layers": 48}, (1, 0)),  # The head is the 49th.
        ({"n_gpu_layers": 20, "n_cpu_moe": 10}, (29, 0)),
        ({"n_gpu_layers": 20, "n_cpu_moe": 999}, (29, 48)),
        ({"n_gpu_layers": 1}, (47, 0)),
    ],
)
def test_the_flags_count_as_llama_cpps_do(large, flags, expected):
    assert plan(large, **flags).asked() == expected


def test_experts_leave_the_card_first_and_only_as_many_as_must(large):
    planner = plan(large)
    assert planner.to_fit(80 * GB, 2 * GB, 32768) == (0, 0)
    # 3.1 GB of other weights and 3.2 GB of cache leave room for 11 layers' experts.
    assert planner.to_fit(22 * GB, 2 * GB, 32768) == (0, 37)
    assert plan(large, kv_cache_dtype="fp8").to_fit(22 * GB, 2 * GB, 32768) == (0, 36)
    assert planner.to_fit(6 * GB, 2 * GB, 32768) == (16, 48)
    assert planner.to_fit(2 * GB, 2 * GB, 32768) == (47, 48)
    # A model that fits with a small cache is tried whole, and a context beyond its own is cut.
    assert planner.to_try(63 * GB, 40960)[:2] == [(0, 0), (0, 3)]
    assert plan(large, max_model_len=10**6).to_try(22 * GB, 32768)[0] == (0, 37)
    assert planner.describe(Offload(0, 37)) == (
        "the experts of 37 of 48 layers run on the CPU (--n-cpu-moe 37): "
        "44.7 GB in main memory, and about 16.3 GB on the card"
    )


def test_a_model_is_split_until_it_fits_and_the_log_says_how(hybrid, monkeypatch, caplog):
    def measure_capacity(executor):  # The card proves to have less room than it seemed to.
        if executor.weights.num_bytes > 2_000_000:
            raise CardFullError("it is full")
        return 200

    monkeypatch.setattr(offload, "RESERVES", [(0, 16), (1_000_000, 16), (2_500_000, 16)])
    small = TORCH | {"kv_cache_memory_bytes": None}
    monkeypatch.setattr(HostPlatform, "room_bytes", lambda _: 4_500_000)
    monkeypatch.setattr(GpuExecutor, "measure_capacity", measure_capacity)
    with caplog.at_level(logging.INFO), open_llm(hybrid, **small) as llm:
        assert len(generate(llm, [5, 6], max_tokens=3, ignore_eos=True).outputs[0].token_ids) == 3
    assert re.findall(r"--n-cpu-moe (\d)\)", caplog.text) == ["2", "4"]
    assert "does not fit" in caplog.text and "since it is full" in caplog.text
    with pytest.raises(LoadError, match="it is full; without -ngl"):
        open_llm(hybrid, n_gpu_layers=99, **small)


@pytest.mark.parametrize(
    ("flags", "crossing_in", "crossing_out"),
    [({"n_cpu_moe": 3}, 3, 3), ({"n_gpu_layers": 3}, 2, 0)],
    ids=["experts", "layers"],
)
def test_only_activations_cross_the_bus_while_decoding(
    hybrid, monkeypatch, flags, crossing_in, crossing_out
):
    """Each token has so many rows go to the card, and come from it with the router's logits."""
    downloads, download = [], StrictDevice.download
    monkeypatch.setattr(
        StrictDevice, "download", lambda x, y: downloads.append(y.nbytes) or download(x, y)
    )
    plain, device = real_engine(hybrid, **TORCH), strict_device(monkeypatch, 8)
    engine = real_engine(hybrid, **TORCH, **flags)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    for each in (plain, engine):
        for seed in range(4):
            each.add(random_ids(5, seed), params)
    for _ in range(3):
        engine.step()
    monkeypatch.setattr(Weight, "read", None)
    device.num_bytes_uploaded = device.num_waits = device.num_replays = 0
    downloads.clear()
    with device.watching():
        engine.step()
    row_bytes = 4 * SHAPE["hidden_size"]
    assert downloads[:-1] == [4 * (row_bytes + 4 * EXPERTS["num_experts"])] * crossing_out
    # The rest is the batch's own integers and the sampled tokens. One expert has 73,728 bytes.
    assert 0 < device.num_bytes_uploaded - 4 * crossing_in * row_bytes < 1500
    assert device.num_waits == crossing_out + 1
    assert device.num_replays > crossing_out  # The card's ops between those are in graphs.
    engine.finish()
    plain.finish()
    assert [x.token_ids for x in engine.outputs.values()] == [
        x.token_ids for x in plain.outputs.values()
    ]


def test_a_split_has_adapters_drafts_and_pages_of_its_own(hybrid, tmp_path):
    def run(**options):
        storage = {"cache_storage": str(tmp_path / "kv"), "enable_lora": True}
        with open_llm(hybrid, speculative_config={"method": "ngram"}, **storage, **options) as llm:
            draft_always(llm._engine.core.draft_policy)
            adapters = [None, LoRARequest("a", 1, str(tmp_path / "a"))]
            outputs = llm.generate([prompt] * 2, params, lora_request=adapters)
            assert llm._engine.core.draft_policy.num_accepted
        return [x.num_cached_tokens for x in outputs], [x.outputs[0] for x in outputs]

    save_adapter(hybrid, tmp_path / "a", target_modules=["q_proj", "o_proj", "out_proj"])
    prompt = [*random_ids(67), 60, 51, 60]
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=0, allowed_token_ids=[60, 51])
    expected, split = run(**TORCH)[1], TORCH | {"n_gpu_layers": 3, "n_cpu_moe": 3}
    assert abs(expected[0].cumulative_logprob - expected[1].cumulative_logprob) > 0.1
    for options, hits in ((TORCH | {"cpu_moe": True}, False), (split, False), (split, True)):
        counts, outputs = run(**options)
        assert [x >= 64 for x in counts] == [hits] * 2
        for got, plain in zip(outputs, expected, strict=True):
            assert got.token_ids == plain.token_ids
            assert got.cumulative_logprob == pytest.approx(plain.cumulative_logprob, abs=0.01)


def test_an_image_goes_through_layers_on_the_cpu(tmp_path):
    save_gemma(tmp_path)
    chat, params = asking("what", data_url(noise())), SamplingParams(temperature=0, logprobs=0)
    outputs = []
    for flags in ({}, {"n_gpu_layers": 2}):
        with open_llm(tmp_path, **TORCH, **flags) as llm:
            outputs.append(llm.chat(chat, params)[0].outputs[0])
    assert outputs[0].token_ids == outputs[1].token_ids
    assert outputs[0].cumulative_logprob == pytest.approx(outputs[1].cumulative_logprob, abs=0.02)


def test_quantised_experts_run_from_their_file(tmp_path, monkeypatch):
    def logprob(llm):
        return (
            generate(llm, random_ids(40), temperature=0, logprobs=0).outputs[0].cumulative_logprob
        )

    model = convert(save_model(tmp_path, "qwen3_moe", **EXPERTS), tmp_path / "m.gguf", "Q4_0")
    with open_llm(model, cpu_moe=True, **TORCH) as llm:
        expected = logprob(llm)
    reads, read = Counter(), Weight.read
    monkeypatch.setattr(Weight, "read", lambda x, rows: reads.update([x.name]) or read(x, rows))
    with open_llm(model, cpu_moe=True, load_format="mmap", **TORCH) as llm:
        assert logprob(llm) == expected and np.isfinite(expected)
        assert reads and not [name for name in reads if "_exps" in name]
        with model.open("ab") as file:
            file.write(b"!")
        with pytest.raises(EngineError, match="overwritten while in use"):
            logprob(llm)


def test_inspect_says_how_a_model_would_be_divided(hybrid, capsys):
    inspect(EngineOptions(str(hybrid), pipeline_parallel_size=2, n_cpu_moe=3))
    rows = (
        r"Stage 0 +layers 0-1, 2 MB\nStage 1 +layers 2-3, 2 MB\nGPU +the experts of 3 of 4 layers"
    )
    assert re.search(rows, capsys.readouterr().out)


def test_flags_that_cannot_apply_say_so(tiny, caplog):
    for options in ({"cpu_moe": True, "instruction_set": "portable", **TORCH}, {"n_gpu_layers": 9}):
        open_llm(tiny, **options).close()
    flags = [x.split()[0] for x in caplog.messages if "has no effect" in x]
    assert flags == ["--cpu-moe", "--instruction-set", "--n-gpu-layers"]
    with pytest.raises(LoadError, match="--n-cpu-moe works with --pipeline-parallel-size, not"):
        open_llm(tiny, n_cpu_moe=1, tensor_parallel_size=2, **TORCH)
    with pytest.raises(LoadError, match="--n-gpu-layers leaves layers to the CPU only beside one"):
        open_llm(tiny, n_gpu_layers=2, pipeline_parallel_size=2, **TORCH)
