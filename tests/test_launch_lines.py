"""Launch lines and config files written for vLLM, SGLang and llama-server."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from sapwood import LoadError, SamplingParams
from sapwood.chat.conversation import Conversation
from sapwood.cli.flags import read_flags
from sapwood.cli.main import parse
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.server.service import open_service
from tests.support import encoders
from tests.support.http import call, read_port
from tests.support.runs import open_llm


def read(line):
    arguments = parse(["serve", *shlex.split(line)])
    return read_flags(arguments, EngineOptions), read_flags(arguments, ServerOptions)


@pytest.mark.parametrize(
    "lines",
    [
        (
            "m --max-model-len 8K",
            "--model m --max_model_len=8192",
            "--model-path m --context-length 8192",
            "-m m -c 8192",
            "--model-p m --context-l 8192",
        ),
        (
            """a/b:c-Q8_0 --override-generation-config '{"temperature": 0.6, "top_k": 9}'""",
            "-hf a/b --hf-file c-Q8_0.gguf --temp 0.6 --top-k 9 -n -1 -t -1 -fa --jinja",
        ),
        (
            """m --hf-overrides '{"a": 1}' --hf-overrides.rope_scaling.factor 4""",
            """m --rope-scaling '{"factor": 4}' --hf-overrides.a=1 -O3 --kv-cache-dtype bfloat16""",
        ),
        ("m --no-enable-prefix-caching", "--disable-radix-cache m", "--no-cache-prompt -m m"),
        (
            "m --hf-overrides.rope_scaling "
            """'{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}'""",
            "-m m --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 512 --yarn-ext-factor -1.00",
        ),
        (
            """m --speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""",
            "-m m --spec-type ngram-mod,draft-mtp --spec-draft-n-max 2 --spec-draft-p-min 0.7",
            "m --spec-method mtp --spec-tokens 2 -cc.pass_config.fuse_norm_quant true",
        ),
        (
            "m --default-chat-template-kwargs.enable_thinking false --device cpu",
            "-m m -rea off -ngl 0 --reasoning-budget -1 -s -1 --mirostat 0 --no-warmup",
            """-m m --chat-template-kwargs '{"enable_thinking": false}' -dev none -ot .ffn.=CPU""",
        ),
        (
            "m --speculative-algorithm NEXTN -tp 8",
            "--enable-flashinfer-autotune m --speculative-algo NEXTN --tp 8 --moe-runner-backend x",
        ),
        (
            "m --ssl-keyfile k --ssl-certfile c",
            "-m m --ssl-key-file k --ssl-cert-file c",
        ),
        (
            "m --max-num-seqs 4 --served-model-name x --kv-cache-dtype q8_0",
            "-hf m -np 4 -a x -ctk q8_0",
            "-hf m -np 4 -a x -ctk q8_0 -ctv q4_0",
        ),
        ("m --generation-config vllm --seed 1", "m --sampling-defaults openai --random-seed 1"),
        ("m -tp 2 --enforce-eager", "m --tp-size 2 --disable-decode-cuda-graph -pp 1"),
        (
            "m -pp 4 -tp 2 -ep --distributed-executor-backend ray",
            "m --pp-size 4 --tp 2 --ep-size 2 --use-ray",
            "m --pipeline_parallel_size 4 --tp-size 2 --ep 2 --use-ray -ngl auto -fit on",
        ),
        (
            "m --n-gpu-layers all --n-cpu-moe 3 --cpu-moe",
            "-m m -ngl -2 -ncmoe 3 -cmoe",
            "-m m --fit off -ncmoe 3 -cmoe",
        ),
        (
            "m --api-key a b --max-num-queued-reqs 3",
            "m --api-key a --api_key b --max-queued-requests 3",
        ),
        (
            """m --speculative-config '{"method": "ngram", "prompt_lookup_max": 4}'""",
            "m --speculative-config.method ngram --speculative_config.prompt_lookup_max=4",
        ),
    ],
)
def test_each_spelling_means_the_same(lines):
    assert all(read(line) == read(lines[0]) != read("m") for line in lines)


def test_tuning_flags_warn_once_and_others_are_refused(caplog, tiny):
    assert read("--trust-remote-code m --block-size 32 -ncffn 9 --enable-metrics") == read("m")
    assert [x.getMessage().split()[0] for x in caplog.records] == [
        *("--block-size", "--enable-metrics", "--n-cpu-ffn", "--trust-remote-code")
    ]
    for flag in (
        "--logprobs-mode processed_logprobs",
        "--disaggregation-mode prefill --disaggregation-ib-device mlx5_0",
        "--mirostat 2",
    ):
        with pytest.raises(LoadError, match=f"{flag.split()[0]} is not supported"):
            read(f"m {flag}")
    for line in ("m --made-up", "'' --port 1", "m --model other"):
        with pytest.raises(SystemExit):
            read(line)
    with open_llm(
        tiny, trust_remote_code=True, context_length=64, override_generation_config={"top_k": 3}
    ) as llm:
        assert (llm._input_processor.max_model_len, llm.get_default_sampling_params().top_k) == (
            64,
            3,
        )
    with pytest.raises(LoadError, match="no option 'made_up'"):
        open_llm(tiny, made_up=1)


def test_a_refusal_names_each_missing_feature_once():
    with pytest.raises(LoadError) as refusal:
        read("m --nnodes 2 --node-rank 1 --omni --usp 2")
    assert re.findall(r"(\S+) is not supported", str(refusal.value)) == ["--nnodes", "--omni"]
    with pytest.raises(LoadError, match="--rope-scale needs --rope-scaling"):
        read("m --rope-scale 2")


def test_data_parallel_attention_asks_for_no_more_gpus():
    line = ["serve", "m", "--tp", "8", "--dp", "8"]
    assert read_flags(parse(line), ClusterOptions).bounds == (8, 8, 8)
    assert read_flags(parse([*line, "--enable-dp-attention"]), ClusterOptions).bounds == (1, 1, 1)


def test_llama_servers_flags_reach_the_model(tiny_gguf):
    line = f"-m {tiny_gguf} -ngl 0 -t 1 --rope-scaling yarn --rope-scale 2 --yarn-orig-ctx 1024"
    line += " --temp .5 --dry-multiplier 0.8 --dry-sequence-breaker '\\n' --top-nsigma -1 -r End"
    with open_service(*read(f"{line} --reasoning-parser qwen3 --reasoning-budget 7")) as service:
        assert service.models.max_tokens == 2048
        params = SamplingParams(**service.input_processor.defaults)
        assert (params.temperature, params.dry_multiplier) == (0.5, 0.8)
        assert list(params.dry_sequence_breakers) == ["\n"]
        assert params.stop == ["End"]
        asked = Conversation([{"role": "user", "content": "hi"}])
        for own, budget in ((None, 7), (0, 0), (9, 9)):
            turn = service.chat.turn(asked, SamplingParams(thinking_token_budget=own))
            assert turn.reply_format.thinking.budget == budget


def test_pooling_replaces_an_embedders_own(tmp_path):
    def embed(**options):
        with open_llm(tmp_path, **options) as llm:
            return llm.embed("a b c")[0].outputs.embedding

    encoders.bert(tmp_path)
    own, asked = embed(), embed(pooling="cls")
    encoders.declare(tmp_path, encoders.pooling("cls_token"), encoders.NORMALIZE)
    assert own != asked == embed()
    assert own == embed(pooler_config={"pooling_type": "MEAN"})


def test_comments_in_a_file_of_keys_are_not_keys(tmp_path):
    (file := tmp_path / "keys").write_text("\ufeff# for the office\r\na\r\n\r\nb")
    assert read(f"m --api-key-file {file}")[1].api_key == ["a", "b"]
    file.write_text("# none yet")
    with pytest.raises(LoadError, match="empty"):
        read(f"m --api-key-file {file}")


def test_commas_part_keys_only_on_a_line_of_llama_servers(caplog):
    assert read("-m m --api-key a,b,")[1].api_key == ["a,b,", "a", "b"]
    assert read("m --api-key a,b")[1].api_key == ["a,b"] and "is one key" in caplog.text


def test_llama_servers_repeat_penalty_has_its_window():
    for more, window in (("", 64), ("--repeat-last-n -1", -1)):
        defaults = read(f"-m m --repeat-penalty 1.1 {more}")[0].override_generation_config
        assert defaults == {"repetition_penalty": 1.1, "repeat_last_n": window}


def test_a_config_file_may_be_a_pipe_with_anchors_and_short_flags(caplog):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe:
        pipe.write("x-all: &all {c: 64}\nmodels-max: 0\nmodels: {a: {}, a: {<<: *all, ngl: 0}}")
    with os.fdopen(reader):
        given = parse(["serve", "--config", f"/dev/fd/{reader}"])
    assert given.models == {"a": {"max_model_len": "64", "device": "cpu"}}
    assert given.max_loaded_models is None and "has 'a' 2 times" in caplog.text


def test_a_config_file_yields_to_the_line(tmp_path):
    (file := tmp_path / "a.yaml").write_text(
        "\ufeffversion: 1\r\nmodel: m\nport: 1\nmax_model_len: 8k\nenable-prefix-caching: false\n"
        "served-model-name: [a, b]\napi-key: old\nspeculative-config: off\n"
        "disable-radix-cache: false\nno-mmap: false\nflash-attn: on\nrevision: 3.10\n"
        "trust-remote-code: 1\nhf-overrides: {rope_theta: 5}\nlora-modules: {x: y}\n"
    )
    same = "--max-model-len 8000 --no-enable-prefix-caching --served-model-name a b --api-key new"
    same += (
        " --revision 3.10 --speculative-config off --hf-overrides.rope_theta 5 --lora-modules x=y"
    )
    assert read(f"--config {file} --port 2 --api-key new") == read(f"m --port 2 {same}")
    assert read(f"other --config {file}")[0].model == "other"
    for version in ('"1"', "'1.0'", "1.0", "v1", ""):
        file.write_text(f"version: {version}\nport: 2")
        assert read(f"m --config {file}") == read("m --port 2")
    for text, cause in [
        ("a: [", "not valid YAML"),
        ("- a", "must map"),
        ("system: Be brief.", "--system in the config file is not an option"),
        ("version: 3", "version 3"),
    ]:
        file.write_text(text)
        with pytest.raises(LoadError, match=cause):
            read(f"m --config {file}")


@pytest.mark.parametrize(
    "line",
    [
        "sapwood serve --model {} --max-model-len 8192 --enable-prefix-caching",
        "sapwood.launch_server --model-path {} --context-length 8192",
    ],
)
def test_the_usual_lines_serve_a_model_with_a_shorter_context(tiny, line):
    words = [
        *shlex.split(line.format(tiny)),
        "--host",
        "127.0.0.1",
        "--port",
        "0",
        "--device",
        "cpu",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", *words], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            port, log = read_port(server)
            assert call(port, "/generate", {"text": "hi"})[0] == 200
        finally:
            server.kill()
    assert "--max-model-len 8192 is cut to the model's 1024 tokens" in log
