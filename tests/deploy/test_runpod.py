"""The handler, under the local API server of Runpod's SDK."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster.remote import begin, finish
from tests.support.http import wait_until

pytestmark = pytest.mark.skipif(not find_spec("runpod"), reason="needs runpod")

HANDLER = Path(__file__).parents[2] / "deploy/runpod/handler.py"
HI = [{"role": "user", "content": "hi"}]
SAMPLING = {"max_tokens": 20, "seed": 1, "ignore_eos": True}


def test_jobs_until_the_server_dies(island, tiny):
    flags = "--device cpu --threads 1 --kv-cache-memory-bytes 4M --served-model-name 'my model'"
    env = {"MODEL_NAME": str(tiny), "SAPWOOD_ARGS": flags, "VLLM_API_KEY": "left over"}
    command = [sys.executable, HANDLER, "--rp_serve_api", "--rp_api_host", "127.0.0.1"]
    worker = island.start(command, env, cwd=island.home, stdout=subprocess.DEVNULL)

    def is_up():
        assert worker.poll() is None
        with suppress(ConnectionRefusedError):
            return island.connect(8000).close() is None

    def run(**given):
        return finish(begin(island.connect(8000), "/runsync", {"input": given}))[1]["output"]

    wait_until(is_up)
    [whole] = run(openai_route="/v1/chat/completions", openai_input={"messages": HI, **SAMPLING})
    assert whole["usage"]["completion_tokens"] == 20
    [templated] = run(prompt="hi", apply_chat_template=True, sampling_params=SAMPLING)
    assert templated["choices"] == whole["choices"]
    assert run(prompt="hi", **SAMPLING)[0]["object"] == "text_completion"
    assert run(openai_route="/v1/models")[0]["data"][0]["id"] == "my model"

    outputs = run(messages=HI, sampling_params=SAMPLING, stream=True)
    assert all(x.startswith("data: ") and x.endswith("\n\n") for x in outputs)
    *events, last = "".join(outputs).split("data: ")[1:]
    text = "".join(json.loads(x)["choices"][0]["delta"].get("content") or "" for x in events)
    assert (text, last) == (whole["choices"][0]["message"]["content"], "[DONE]\n\n")

    for given, cause in (
        ({"prompt": "hi", "temperature": -1}, "HTTP 400"),
        ({"openai_route": "v1/completions"}, "must be a path"),
        ({"prompt": "hi", "sampling_params": [1]}, "sampling_params must be an object"),
        ({"text": "hi"}, "needs messages, prompt or openai_route"),
    ):
        assert cause in run(**given)[0]["error"]

    [server] = [pid for pid, line in island.processes().items() if "sapwood serve" in line]
    os.kill(server, signal.SIGKILL)
    assert worker.wait(60) == 1
