"""How a model is split among ranks, and what happens when one fails."""

import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file

from benchmarks.gpu.models import LLAMA_8B
from benchmarks.synthetic import make_model
from sapwood import EngineError, LoadError, LoRARequest, SamplingParams
from sapwood.backends.choice import resolve
from sapwood.backends.gpu.executor import GpuExecutor
from sapwood.backends.gpu.matrices.matrix import block_size
from sapwood.backends.sharding import plan_shards
from sapwood.backends.stages import pipeline_stages
from sapwood.core.ops import trace
from sapwood.core.ops.attention import Attention
from sapwood.core.ops.products import FeedForward
from sapwood.core.options import EngineOptions
from sapwood.core.weight import Weight
from sapwood.engine.startup.checkpoints import open_checkpoint
from sapwood.engine.startup.loading import _copied_head, _open_model
from sapwood.models.registry import build_model
from tests.support.adapters import save_adapter
from tests.support.architectures import CASES
from tests.support.fake import draft_always
from tests.support.families import all_families
from tests.support.http import call, read_port, wait_until
from tests.support.pictures import asking, data_url, noise
from tests.support.runs import TOKENS, open_llm, random_ids, score
from tests.support.seeing import SEERS, with_mtp_head
from tests.support.tiny import save_model, with_f64_head, with_tensors

ONE_LAYER = LLAMA_8B | {"num_hidden_layers": 1, "vocab_size": 4000}
SMOLLM = ONE_LAYER | {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}


def heads_of_each_rank(config, size, quantized=False):
    graph = trace(make_model(config, quantized))
    [attention] = graph.of_type(Attention)
    plans = plan_shards(graph, size, block_size)
    dim = attention.spec.head_dim
    return [
        [[x // dim for x in plan.held(y)[::dim]] for y in attention.inputs[:2]] for plan in plans
    ]


def test_uneven_shards():
    assert heads_of_each_rank(SMOLLM, 2) == [[[0, 1, 2], [0]], [[3, 4, 5, 6, 7, 8], [1, 2]]]


@pytest.mark.parametrize("size", range(2, 10))
def test_every_query_head_is_on_one_rank_beside_its_kv_head(size):
    ranks = heads_of_each_rank(SMOLLM, size)
    assert [head for queries, _ in ranks for head in queries] == list(range(9))
    assert all(queries and keys == sorted({x // 3 for x in queries}) for queries, keys in ranks)


def test_shards_never_cut_a_block():
    graph = trace(make_model(ONE_LAYER, quantized=True))
    [mlp] = graph.of_type(FeedForward)
    for size in (3, 11, 16):
        plans = plan_shards(graph, size, block_size)
        assert [x for plan in plans for x in plan.weight_rows[mlp]] == list(range(14336))
        cuts = [
            span
            for plan in plans
            for span in (plan.weight_rows[mlp], *plan.weight_columns.values())
        ]
        assert all(span and span.start % 256 == span.stop % 256 == 0 for span in cuts)
    with pytest.raises(LoadError, match=r"8 KV heads in blocks of 256; .* 14, 15, 16$"):
        plan_shards(graph, 17, block_size)


def test_a_size_that_cannot_work_is_refused_with_those_that_can(tiny):
    with pytest.raises(LoadError, match=r"6 query and 2 KV heads; .* are 1, 2, 3, 4, 5, 6$"):
        open_llm(tiny, backend="torch", tensor_parallel_size=7)


def test_a_ranks_refusal_reaches_the_user(tiny, tmp_path):
    with pytest.raises(LoadError, match="no kernel for tensor type F64"):
        open_llm(with_f64_head(tiny, tmp_path), backend="torch", pipeline_parallel_size=2)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Recurrent and full layers with experts, and a stored copy of the embeddings for a head."""
    kind, settings = CASES["qwen3.5-moe"]
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    settings = settings | layers | {"tie_word_embeddings": True}
    saved = save_model(tmp_path_factory.mktemp("saved"), kind, **settings)
    head = load_file(saved / "model.safetensors")["model.embed_tokens.weight"]
    return with_tensors(saved, tmp_path_factory.mktemp("hybrid"), {"lm_head.weight": head})


def test_each_rank_reads_only_its_own_weights(hybrid, monkeypatch):
    def noted_read(weight, rows):
        reads[weight.name] += (data := read(weight, rows)).size
        return data

    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True}
    options = resolve(EngineOptions(str(hybrid), device="cpu", backend="torch", **sizes))
    model, read, totals = build_model(open_checkpoint(options)[1]), Weight.read, Counter()
    reopen = partial(_open_model, options, _copied_head(model), takes_images=False)
    assert len(pickle.dumps(reopen)) < 4000  # All that a rank is sent of the model.
    monkeypatch.setattr(Weight, "read", noted_read)
    for rank in range(4):
        reads, stage = Counter(), rank // 2
        GpuExecutor(pipeline_stages(reopen(), 2)[stage], options, True, rank % 2)
        layers = {int(x[1]) for name in reads if (x := re.search(r"layers\.(\d+)", name))}
        assert layers == {2 * stage, 2 * stage + 1}
        assert reads["model.embed_tokens.weight"] < 0.51 * model.embedding.data.size
        assert "lm_head.weight" not in reads and reads.total() < 0.33 * model.weight_bytes
        totals.update({name: size for name, size in reads.items() if ".experts." in name})
    assert totals.total() == sum(x.data.size for x in model.checkpoint.taken if x.name in totals)


def test_two_stages_of_two_ranks_agree_with_one_rank_until_one_dies(hybrid, tmp_path):
    def run(llm):
        params = SamplingParams(
            temperature=0, max_tokens=12, logprobs=0, allowed_token_ids=[60, 51]
        )
        prompts = [[*random_ids(count, count), 60, 51, 60] for count in (70, 3, 9, 20)]
        adapters = [None, LoRARequest("a", 1, str(tmp_path / "a"))] * 2
        return llm.generate(prompts, params, lora_request=adapters)

    save_adapter(hybrid, tmp_path / "a", target_modules=["q_proj", "o_proj", "out_proj"])
    options = {"backend": "torch", "enable_lora": True, "max_num_batched_tokens": 24}
    with open_llm(hybrid, **options) as llm:
        expected = run(llm)
    options |= {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    options |= {"speculative_config": {"method": "ngram"}, "cache_storage": str(tmp_path / "kv")}
    with open_llm(hybrid, enable_expert_parallel=True, **options) as llm:
        core = llm._engine.core
        draft_always(core.draft_policy)
        cold = run(llm)
        tier = core.scheduler.tiers.tiers[0]
        wait_until(lambda: not (core.has_work or tier.backlog_bytes) and llm._engine.clear_cache())
        warm = run(llm)
        assert core.draft_policy.num_accepted > 0 and warm[0].num_cached_tokens >= 64
        for got, plain in zip([*cold, *warm], expected * 2, strict=True):
            ours, theirs = got.outputs[0], plain.outputs[0]
            assert ours.token_ids == theirs.token_ids
            assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3)

        executor = core.executor
        victim, forward = executor.ranks.processes[1], executor.forward
        victim.terminate()  # As a supervisor may, while the server is still draining.
        assert llm.generate("a", SamplingParams(max_tokens=2))

        def forward_and_kill(batch):
            victim.send_signal(signal.SIGSTOP)  # So that the others are left waiting for it.
            forward(batch)
            victim.kill()

        executor.forward, began = forward_and_kill, time.monotonic()
        with pytest.raises(EngineError, match="pipeline rank 1 was killed by signal 9"):
            llm.generate(["a", "b"], SamplingParams(ignore_eos=True))
        assert time.monotonic() - began < 10
    assert all(process.poll() is not None for process in executor.ranks.processes)


slow = pytest.mark.skipif(not os.environ.get("SAPWOOD_TEST_SPLITS"), reason="starts more ranks")


@slow
def test_a_pipeline_with_images_a_drafting_head_and_experts_on_the_cpu(tmp_path):
    def run(**options):
        with open_llm(model, backend="torch", **options) as llm:
            if policy := llm._engine.core.draft_policy:
                draft_always(policy)
            chats = [asking("what", data_url(noise(seed))) for seed in range(3)]
            outputs = llm.chat(chats, SamplingParams(temperature=0, allowed_token_ids=[60, 51]))
        return [x.outputs[0].token_ids for x in outputs], policy and policy.num_accepted

    model = with_mtp_head(SEERS["qwen3.5-moe"].save(tmp_path / "saved"), tmp_path / "headed")
    expected = run(speculative_config="off")[0]
    assert run(pipeline_parallel_size=2) == (expected, None)  # A head must be asked for.
    got, num_accepted = run(
        pipeline_parallel_size=3, n_cpu_moe=2, speculative_config={"method": "mtp"}
    )
    assert got == expected and num_accepted


@slow
@pytest.mark.parametrize("name", ["deepseek-v3", "gemma4", "gpt-oss"])
def test_latents_shared_caches_and_windows_on_four_ranks(name, tmp_path):
    model, ranks = all_families()[name].save(tmp_path), {"enable_expert_parallel": True}
    ranks |= {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    logprobs = []
    for options in ({}, ranks):
        with open_llm(model, backend="torch", max_num_batched_tokens=37, **options) as llm:
            tables = zip(score(llm, TOKENS, 0), TOKENS[1:], strict=True)
            logprobs.append([table[token].logprob for table, token in tables])
    assert logprobs[1] == pytest.approx(logprobs[0], abs=5e-3)


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


@pytest.mark.parametrize("victim", ["rank", "server"])
@pytest.mark.sweep(2)
def test_no_process_outlives_the_death_of_another(tiny, victim):
    command = [sys.executable, "-m", "sapwood", "serve", tiny, "--port", "0", "-tp", "2"]
    command += ["--backend", "torch", "--device", "cpu", "--kv-cache-memory-bytes", "8M"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port, log = read_port(server)
            assert call(port, "/v1/completions", {"prompt": "hi"})[0] == 200
            ranks = [int(pid) for pid in re.findall(r"rank \d: process (\d+)", log)]
            assert len(ranks) == 2
            os.kill(ranks[0] if victim == "rank" else server.pid, signal.SIGKILL)
            log = server.communicate(timeout=60)[1]
        finally:
            server.kill()
    wait_until(lambda: not any(map(is_running, ranks)))
    if victim == "rank":
        assert server.returncode == 1
        assert re.search(r"sapwood: error: tensor-parallel rank \d was killed by signal 9", log)
