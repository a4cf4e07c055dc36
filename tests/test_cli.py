"""The command, in a process of its own."""

import re
import signal
import socket
import subprocess
import sys

import pytest

from sapwood.cli.flags import read_flags
from sapwood.cli.main import parse
from sapwood.core.options import EngineOptions
from tests.support.http import call, read_port
from tests.support.runs import edited_copy

COMMAND = [sys.executable, "-m", "sapwood"]


def run(*arguments, typed=""):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)


def test_serve_answers_and_stops_on_ctrl_c(tiny_gguf):
    command = [*COMMAND, "serve", tiny_gguf, "--port", "0", "--device", "cpu"]
    command += ["--served-model-name", "a", "b"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port, log = read_port(server)
            status, reply = call(port, "/v1/completions", {"model": "b", "prompt": "hi"})
            server.send_signal(signal.SIGINT)
            log += server.communicate(timeout=60)[1]
        finally:
            server.kill()
    assert (status, reply["model"]) == (200, "b")
    assert re.search(r"kernels, \d+ threads", log)
    assert re.search(r"loaded the weights in [\d.]+ s", log)
    assert "Traceback" not in log


def test_chat_remembers_until_cleared(smollm):
    typed = "My name is Ada.\nWhat is my name?\n/clear\nWhat is my name?\n"
    result = run("chat", smollm, "--temperature", 0, "--max-tokens", 12, typed=typed)
    _, remembered, forgotten = result.stdout.strip().split("\n")
    assert result.returncode == 0
    assert "Ada" in remembered
    assert "Ada" not in forgotten


def test_start_up_errors_are_one_line(tiny, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            ([edited_copy(tiny, tmp_path, model_type="a\nb"), "--port", 0], "architecture"),
            ([tmp_path / "no.gguf", "--port", 0], "no.gguf"),
            ([tiny, "--port", taken.getsockname()[1]], "cannot listen"),
            ([tiny, "--threads", "many"], "--threads"),
        ]:
            result = run("serve", *arguments)
            [line] = result.stderr.splitlines()
            assert result.returncode == 1
            assert line.startswith("sapwood: error: ")
            assert cause in line


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max-model-len 8k", {"max_model_len": 8000}),
        ("--context-length 8K", {"max_model_len": 8192}),
        ("--max-model-len auto", {}),
        ("--kv-cache-memory-bytes 1.5G", {"kv_cache_memory_bytes": 3 << 29}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
    ],
)
def test_flags(flags, expected):
    arguments = parse(["serve", "m", *flags.split()])
    assert read_flags(arguments, EngineOptions) == EngineOptions("m", **expected)


def test_serving_imports_neither_pytorch_nor_transformers():
    code = "import sys, sapwood.cli.serve; print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_inspect(tiny, tiny_gguf):
    for model, kind in ((tiny, "F32 (100%)"), (tiny_gguf, "Q8_0 (99%), F32 (1%)")):
        printed = run("inspect", model).stdout
        for fact in ("llama, 2 layers", kind, "1,024 tokens", "hermes", "256 bytes a", "fits in"):
            assert fact in printed
    assert run("inspect", tiny / "missing.gguf").stderr.count("\n") == 1
