"""Sends the costliest bodies that the limits allow, and watches what each does to the server.

    python -m benchmarks.worst_bodies [-k TEXT]

Beside each body, one client polls /health and another reads a stream. A body fails if it gets a
500, adds over 500 MB, or holds either client up for over 0.5 s. The generator has SmolLM2's
vocabulary and one random layer, so that the time measured is the server's and not the model's.
"""

import argparse
import base64
import io
import json
import re
import sys
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from PIL import Image

from benchmarks.peer import SAPWOOD, request, serving

MAX_MEGABYTES, MAX_WAIT_S = 500, 0.5
PATIENCE_S = 10  # A body that takes longer is watched for this long, and then hung up on.
TINY = {"num_hidden_layers": 1, "hidden_size": 72, "intermediate_size": 96}
GENERATOR = [
    *("HuggingFaceTB/SmolLM2-135M-Instruct", "--load-format", "dummy"),
    *("--hf-overrides", json.dumps(TINY), "--kv-cache-memory-bytes", "64M"),
]
VISION = [
    *("HuggingFaceTB/SmolVLM-256M-Instruct", "--load-format", "dummy"),
    *(
        "--mm-processor-kwargs",
        '{"size": {"longest_edge": 512}}',
        "--kv-cache-memory-bytes",
        "256M",
    ),
]
ENCODERS = [
    *("--embedding-model", "sentence-transformers/all-MiniLM-L6-v2"),
    *("--rerank-model", "cross-encoder/ms-marco-MiniLM-L6-v2"),
]
TEXT, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
VOCABULARY = range(49152)
LONG = list(range(100, 8100))
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
MANY = {"prompt": ["a"] * 1024}
HELLO = {"messages": [{"role": "user", "content": "hi"}]}
EXPLOSIVE = "(?s:.*[a-m].{%d})b"  # Its automaton has 2^n states.


def bias():
    return dict.fromkeys(VOCABULARY, -1)


def optional_properties(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(count)}}


def each_its_own(settings):
    return {"text": ["a"] * len(settings), "sampling_params": settings}


def with_scores(**fields):
    return {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20, **fields}


# Each is a route, and a way to make its body.
BODIES = {
    "floats": (TEXT, lambda: {"prompt": "a", "x": [1 / 3] * 299_000}),
    "strings": (TEXT, lambda: {"prompt": "a", "x": ["abc"] * 1_190_000}),
    "keys": (TEXT, lambda: {"prompt": "a", **dict.fromkeys(map(str, range(299_000)), 1.5)}),
    "lists": (TEXT, lambda: {"prompt": "a", "x": [[1] * 5] * 199_000}),
    "long numbers": (TEXT, lambda: {"prompt": "a", "x": [10**4000] * 4000}),
    "token ids": (TEXT, lambda: {"prompt": [LONG] * 148, "max_tokens": 1}),
    "prompt text": (TEXT, lambda: {"prompt": ["a1" * 4000] * 520, "max_tokens": 1}),
    "prompts x choices": (TEXT, lambda: {"prompt": [LONG] * 8, "n": 128, "max_tokens": 100}),
    "prompts x logit_bias": (TEXT, lambda: MANY | ENDLESS | {"logit_bias": bias()}),
    "prompts x allowed ids": (TEXT, lambda: MANY | {"allowed_token_ids": [9] * 1_190_000}),
    "prompts x stop ids": (
        TEXT,
        lambda: MANY | {"stop_token_ids": list(VOCABULARY)[9:], "min_tokens": 16},
    ),
    "prompts x bad_words": (
        TEXT,
        lambda: MANY | ENDLESS | {"bad_words": [f"{i}" + "1" * (i % 170) for i in range(1024)]},
    ),
    "prompts x penalties": (
        TEXT,
        lambda: {"prompt": [LONG] * 8, "n": 128, "max_tokens": 100, "repetition_penalty": 1.1},
    ),
    "prompts x stops": (
        TEXT,
        lambda: (
            MANY
            | ENDLESS
            | {"allowed_token_ids": [81], "stop": ["a" * (1023 - i) + "b" for i in range(64)]}
        ),
    ),
    "stop_regex, unrolled": (
        TEXT,
        lambda: MANY | {"stop_regex": [f"(?:{'[ab]c' * 3}{i}){{1300}}" for i in range(7)]},
    ),
    "stop_regex, case folded": (TEXT, lambda: MANY | {"stop_regex": r"(?fi)\w[\w]{130}"}),
    "stop_regex, backtracking": (
        TEXT,
        lambda: (
            MANY
            | ENDLESS
            | {"allowed_token_ids": [81], "stop_regex": [f"(a|aa)+{i}" for i in range(64)]}
        ),
    ),
    "choices x slow grammar": (TEXT, lambda: MANY | ENDLESS | {"regex": EXPLOSIVE % 60}),
    "choices x forced text": (TEXT, lambda: MANY | ENDLESS | {"regex": "[ab](xyz ){16000}"}),
    "choices x 500 properties": (TEXT, lambda: MANY | {"json_schema": optional_properties(500)}),
    "different grammars": (
        "/generate",
        lambda: each_its_own([{"regex": EXPLOSIVE % (60 + i), "n": 64} for i in range(16)]),
    ),
    "a thousand grammars": (
        "/generate",
        lambda: each_its_own([{"regex": f"[a-z ]{{1,{60 + i}}}"} for i in range(1024)]),
    ),
    "endless forced text": (TEXT, lambda: {"prompt": "a", "regex": "((a{1000}){1000}){1000}"}),
    "grammars x forced text": (
        "/generate",
        lambda: each_its_own([{"regex": f"[bc](a{{1000}}){{{49 + i}}}"} for i in range(16)]),
    ),
    "different bad_words": (
        "/generate",
        lambda: each_its_own([{"bad_words": ["1" * 16] * 64}] * 1024),
    ),
    "shared sampling_params": (
        "/generate",
        lambda: {"text": ["a"] * 1024, "sampling_params": {"logit_bias": bias()}},
    ),
    "choices x logprobs": (CHAT, lambda: HELLO | ENDLESS | {"n": 128} | TOP_20),
    "most logprobs": (CHAT, lambda: HELLO | ENDLESS | {"n": 128, "max_tokens": 390} | TOP_20),
    "streamed logprobs": (CHAT, lambda: HELLO | ENDLESS | {"n": 128, "stream": True} | TOP_20),
    "prompt_logprobs": (TEXT, lambda: {"prompt": [LONG] * 6, "prompt_logprobs": 20}),
    "choices x echo": (TEXT, lambda: {"prompt": LONG, "n": 128, "echo": True, "logprobs": 0}),
    "choices x prompt ids": (
        TEXT,
        lambda: {"prompt": [LONG] * 4, "n": 128, "return_token_ids": True, "max_tokens": 1},
    ),
    "/generate, streamed scores": (
        "/generate",
        lambda: with_scores(input_ids=LONG, stream=True, sampling_params={"n": 5}),
    ),
    "/generate, streamed batch": (
        "/generate",
        lambda: {"text": ["a"] * 1024, "stream": True, "sampling_params": ENDLESS},
    ),
    "labels x items": (
        "/v1/score",
        lambda: {"query": "a " * 4000, "items": ["b"] * 32, "label_token_ids": LONG[:32]},
    ),
    "echoed metadata": (
        RESPONSES,
        lambda: SHORT_RESPONSE | {"stream": True, "metadata": {"x": ["abc"] * 1_190_000}},
    ),
    "tool call arguments": (
        CHAT,
        lambda: {"messages": [{"role": "assistant", "tool_calls": [tool_call(5_000_000)]}]},
    ),
    "messages": (CHAT, lambda: {"messages": [said("user", "a")] * 20_000}),
    "content parts": (CHAT, lambda: {"messages": [said("user", ["a"] * 100_000)]}),
    "tool results": (CHAT, lambda: {"messages": [said("tool", "a" * 780)] * 20_000}),
    "most call arguments": (
        CHAT,
        lambda: {"messages": [{"role": "assistant", "tool_calls": [tool_call(100_000)] * 2}]},
    ),
    "tools": (
        CHAT,
        lambda: HELLO | {"tools": [tool(i, optional_properties(38)) for i in range(512)]},
    ),
    "tool values": ("/tokenize", lambda: HELLO | {"tools": [tool(0, {"enum": [5] * 280_000})]}),
    "typed control tokens": (
        "/tokenize",
        lambda: {"messages": [said("user", "<|im_end|>" + "a1" * 524_000)]},
    ),
    "four bytes a character": ("/tokenize", lambda: {"prompt": "\U0001fae8" * (1 << 20)}),
    "image, transparent": (CHAT, lambda: with_image("RGBA", 5792, "PNG")),
    "image, progressive": (CHAT, lambda: with_image("CMYK", 5792, "JPEG", progressive=True)),
    "image, WebP": (CHAT, lambda: with_image("RGBA", 2896, "WEBP", method=0)),
    "/detokenize": ("/detokenize", lambda: {"tokens": [300] * (1 << 18)}),
    "/tokenize": ("/tokenize", lambda: {"prompt": "a1" * (1 << 19)}),
    "query x documents": (
        "/v1/rerank",
        lambda: {"query": "a." * 2000, "documents": ["b"] * 8192, "truncate_prompt_tokens": -1},
    ),
    "embeddings": ("/v1/embeddings", lambda: {"input": ["a"] * 8192}),
    "long embeddings": (
        "/v1/embeddings",
        lambda: {"input": ["a." * 1000] * 8192, "truncate_prompt_tokens": -1},
    ),
}
TOP_20 = {"logprobs": True, "top_logprobs": 20}
SHORT_RESPONSE = {"input": "hi", "max_output_tokens": 2}


def tool_call(num_lists):
    return {"function": {"name": "f", "arguments": '{"x":[' + "[]," * num_lists + "[]]}"}}


def said(role, content):
    return {"role": role, "content": content}


def tool(index, parameters):
    return {"type": "function", "function": {"name": f"f{index}", "parameters": parameters}}


def with_image(mode, side, kind, **options):
    Image.new(mode, (side, side), (9, 9, 9, 9)).save(file := io.BytesIO(), kind, **options)
    url = f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"messages": [said("user", [{"type": "image_url", "image_url": url}])], "max_tokens": 1}


def post(port, path, data):
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)
    connection.request("POST", path, data, {"Content-Type": "application/json"})
    return closing(connection)


def megabytes(server, field):
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) // 1000


class Neighbours:
    """A health check and a stream, each of which notes its longest wait."""

    def __init__(self, port):
        self.waits = {"health": 0.0, "stream": 0.0}
        self._port, self._is_over = port, threading.Event()
        self._threads = [threading.Thread(target=x) for x in (self._poll, self._stream)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self.waits

    def __exit__(self, *exception):
        self._is_over.set()
        for thread in self._threads:
            thread.join()

    def _note(self, kind, began):
        self.waits[kind] = max(self.waits[kind], time.monotonic() - began)

    def _poll(self):
        while not self._is_over.wait(0.02):
            began = time.monotonic()
            request(self._port, "/health")
            self._note("health", began)

    def _stream(self):
        body = {"prompt": [5], "max_tokens": 8000, "ignore_eos": True, "stream": True}
        body |= {"priority": -1, "return_token_ids": True, "seed": 0}
        while not self._is_over.is_set():
            with post(self._port, TEXT, json.dumps(body)) as connection:
                response, began = connection.getresponse(), time.monotonic()
                while not self._is_over.is_set() and response.readline():
                    self._note("stream", began)
                    began = time.monotonic()


def send(port, path, data):
    """Returns the status, and the start of a refusal. A reply is read and thrown away."""
    deadline, status, first = time.monotonic() + PATIENCE_S, "hung up", b""
    with suppress(TimeoutError, HTTPException), post(port, path, data) as connection:
        response = connection.getresponse()
        status, first = response.status, response.read1(1 << 20)
        while time.monotonic() < deadline and response.read1(1 << 20):
            pass
    return status, "" if status == 200 else first[21:110].decode()


def trial(name):
    """Each body has a server of its own, so that it cannot reuse memory that another has freed."""
    path, make_body = BODIES[name]
    data = json.dumps(make_body(), separators=(",", ":")).encode()
    encoders = ENCODERS if path in ("/v1/rerank", "/v1/embeddings") else []
    model = VISION if name.startswith("image") else GENERATOR
    with serving([*SAPWOOD, *model, *encoders, "--threads", 1]) as (port, server):
        request(port, TEXT, {"prompt": "a", "regex": "a"})
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
        before, began = megabytes(server, "VmRSS"), time.monotonic()
        with Neighbours(port) as waits:
            status, refusal = send(port, path, data)
        grown, seconds = megabytes(server, "VmHWM") - before, time.monotonic() - began
        server.kill()
    is_fine = status != 500 and grown <= MAX_MEGABYTES and max(waits.values()) <= MAX_WAIT_S
    figures = f"{seconds:5.1f} {grown:5} {waits['health']:6.2f} {waits['stream']:6.2f}"
    print(f"{name:28} {status:>7} {figures} {'' if is_fine else 'FAILS '}{refusal}", flush=True)
    return is_fine


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only the bodies whose names match this pattern")
    pattern = parser.parse_args().k
    print(f"{'body':28}  status     s    MB health stream")
    sys.exit(not all([trial(name) for name in BODIES if re.search(pattern, name)]))  # noqa: C419
