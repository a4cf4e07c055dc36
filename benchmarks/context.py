"""What the cache saves on a long document, over HTTP: median (range).

    python -m benchmarks.context MODEL

Each figure comes from a new server, and each reply is compared with the cold one, logprobs and all.
It starts a Redis server on loopback. "From disk" first drops the files from the system's cache.
"""

import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from benchmarks.peer import SAPWOOD, make_parser, ratio, request, serving, summary

DOCUMENT_TOKENS, SCORED_TOKENS, ENDING_TOKENS, NUM_ENDINGS = 3000, 2000, 8, 10


@contextmanager
def redis_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.terminate()


def drop_from_memory(folder):
    os.sync()
    for path in Path(folder).glob("*/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("model")
    args, seconds = parser.parse_args(), defaultdict(list)

    def measure(name, body, *flags):
        with serving([*SAPWOOD, args.model, "--threads", args.threads, *flags]) as (port, _):
            began = time.perf_counter()
            choices = request(port, "/v1/completions", {"temperature": 0, "logprobs": 1, **body})[
                "choices"
            ]
            seconds[name].append(time.perf_counter() - began)
        return choices

    for seed in range(args.runs):
        rng = random.Random(seed)
        body = {"prompt": rng.choices(range(100, 30000), k=DOCUMENT_TOKENS), "max_tokens": 1}
        with tempfile.TemporaryDirectory() as folder, redis_server(folder) as url:
            replies = [measure("cold", body, "--cache-storage", x) for x in (folder, url)]
            replies.append(measure("from files in memory", body, "--cache-storage", folder))
            drop_from_memory(folder)
            replies.append(measure("from disk", body, "--cache-storage", folder))
            replies.append(measure("from Redis", body, "--cache-storage", url))
        document = body["prompt"][:SCORED_TOKENS]
        prompts = [
            document + rng.choices(range(100, 30000), k=ENDING_TOKENS) for _ in range(NUM_ENDINGS)
        ]
        scoring = {"echo": True, "max_tokens": 0}
        [one] = measure("scoring one ending", {"prompt": prompts[-1], **scoring})
        *_, last = measure("scoring ten endings", {"prompt": prompts, **scoring})
        if any(reply != replies[0] for reply in replies) or one["logprobs"] != last["logprobs"]:
            sys.exit("a reply differs from the cold one")

    print("| | Milliseconds | Ratio |\n|---|---|---|")
    for name, values in seconds.items():
        pair = (
            (values, seconds["scoring one ending"])
            if "scoring" in name
            else (seconds["cold"], values)
        )
        print(f"| {name} | {summary([1000 * x for x in values])} | {ratio(*pair)} |")


if __name__ == "__main__":
    main()
