"""Keeps a server with far too small a cache and queue busy, with clients that misbehave.

    python -m benchmarks.soak MODEL [--seconds 1200] [--clients 200]

It fails on a 500, a hang, a page that is not returned, an answer unlike the one given alone, or a
queue that never overflowed.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.peer import SAPWOOD, serving
from benchmarks.random_adapter import write_adapters

HANG_S = 600
WORDS = ["the", "oak", "grows", "slowly", "by", "a", "river", "while", "birds", "sing"]
SCHEMA = {"type": "object", "properties": {"tall": {"type": "boolean"}, "age": {"type": "integer"}}}
BAD = [b"{", b"[" * 999, b'{"prompt": []}', b'{"prompt": "a", "regex": "("}', b'{"prompt": [-1]}']


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list)
    megabytes: list = field(default_factory=list)  # Of the server, after each tenth of the time.


def make_prompt(rng):
    return " ".join(WORDS * rng.randrange(3) + rng.choices(WORDS, k=rng.randint(1, 12)))


def make_job(rng):
    prompts = [make_prompt(rng) for _ in range(rng.choice([1, 1, 3]))]
    job = {"prompt": prompts, "seed": rng.randrange(99), "max_tokens": rng.choice([1, 9, 24, 90])}
    job |= {"ignore_eos": True, "logprobs": 1, "model": rng.choice("0123mm")}
    job |= rng.choice([{"temperature": 0}, {"temperature": 1}, {"temperature": 1, "n": 4}])
    return job | rng.choice([{}, {"stop": "e "}, {"json_schema": SCHEMA, "ignore_eos": False}])


def send(port, body, path="/v1/completions", patience_s=None):
    """With `patience_s`, it hangs up after that long."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=HANG_S)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(
            "POST" if body else "GET", path, data, {"Content-Type": "application/json"}
        )
        if patience_s is not None:
            time.sleep(patience_s)
            return None
        response = connection.getresponse()
        return response.status, response.read().decode()


def answer(text):
    """The text, logprobs and finish reason of each choice, from a whole reply or a stream."""
    answers = {}
    for piece in re.findall(r"^data: ({.*)$", text, re.MULTILINE) or [text]:
        for choice in json.loads(piece)["choices"]:
            so_far, logprobs, _ = answers.get(choice["index"], ("", [], None))
            logprobs = logprobs + choice["logprobs"]["token_logprobs"]
            answers[choice["index"]] = so_far + choice["text"], logprobs, choice["finish_reason"]
    return answers


def misbehave(port, jobs, rng):
    """One request. Returns what became of it, or raises what was wrong."""
    (job, alone), chance = rng.choice(jobs), rng.random()
    job = job | {"stream": rng.random() < 0.5}
    if chance < 0.2:
        send(port, job | {"max_tokens": 99}, patience_s=rng.choice([0, 0.1, 2]) * rng.random())
        return "hung up"
    status, text = send(port, rng.choice(BAD) if chance < 0.3 else job)
    if status == 503:
        time.sleep(1)
        return "told to wait"
    if status != (400 if chance < 0.3 else 200) or (status == 200 and answer(text) != alone):
        raise ValueError(f"{status} {text[:300]} for {job}")
    return "same as alone" if status == 200 else "refused as bad"


def client(port, jobs, seed, deadline):
    rng, report = random.Random(seed), Report()
    while time.monotonic() < deadline:
        try:
            report.counts[misbehave(port, jobs, rng)] += 1
        except Exception as error:
            report.faults.append(repr(error))
    return report


def metric(port, name):
    return float(re.search(rf"^vllm:{name}{{.* (\S+)$", send(port, None, "/metrics")[1], re.M)[1])


def run(model, seconds, num_clients, num_jobs=60):
    report, rng = Report(), random.Random(0)
    flags = ["--max-total-tokens", 320, "--max-loras", 3, "--served-model-name", "m"]
    flags += ["--max-queued-requests", num_clients // 2, "--lora-modules"]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving([*SAPWOOD, model, *flags, *write_adapters(model, Path(folder), 4)]) as (
            port,
            server,
        ),
        ThreadPoolExecutor(num_clients) as pool,
    ):
        jobs = [make_job(rng) for _ in range(num_jobs)]
        jobs = [(job, answer(send(port, job)[1])) for job in jobs]
        deadline = time.monotonic() + seconds
        clients = [pool.submit(client, port, jobs, seed, deadline) for seed in range(num_clients)]
        for _ in range(10):
            time.sleep(seconds / 10)
            status = Path(f"/proc/{server.pid}/status").read_text()
            report.megabytes.append(int(re.search(r"RssAnon:\s+(\d+)", status)[1]) // 1000)
        for each in clients:
            report.counts += each.result().counts
            report.faults += each.result().faults
        send(port, jobs[0][0])  # It queues behind whatever is left.
        report.counts["preemptions"] = int(metric(port, "num_preemptions_total"))
        report.faults += ["the queue never overflowed"] * (not report.counts["told to wait"])
        for name in ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"):
            report.faults += [f"{name} is not 0"] * (metric(port, name) != 0)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--clients", type=int, default=200)
    args = parser.parse_args()
    result = run(args.model, args.seconds, args.clients)
    print(dict(result.counts), f"private MB: {result.megabytes}", *result.faults[:20], sep="\n")
    sys.exit(bool(result.faults))
