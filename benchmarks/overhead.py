"""What is spent outside the kernels, and what a long prompt does to a stream: median (range).

python -m benchmarks.overhead MODEL
"""

import itertools
import json
import multiprocessing
import random
import socket
import statistics
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.peer import add_requests, make_parser, request, summary
from sapwood import SamplingParams
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.engine.startup.loading import load
from sapwood.server.app import create_app
from sapwood.server.listening import create_server
from sapwood.server.service import open_service

NUM_STREAMS = 16
QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "head_dim": 128}
QWEN3 |= {"intermediate_size": 3072, "num_hidden_layers": 28, "tie_word_embeddings": True}
QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "max_position_embeddings": 4096}
SMALLEST = QWEN3 | {"vocab_size": 10000, "hidden_size": 32, "head_dim": 16, "num_hidden_layers": 1}


def random_ids(count):
    return [random.randrange(100, 10000) for _ in range(count)]


@contextmanager
def served(model, **options):
    """Yields its port and its executor."""
    engine, own = (
        EngineOptions(model, device="cpu", speculative_config="off", **options),
        ServerOptions(),
    )
    with open_service(engine, own) as service, socket.create_server(("127.0.0.1", 0)) as bound:
        server = create_server(create_app(service), own)
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        yield bound.getsockname()[1], service.engine.core.executor
        server.should_exit = True
        thread.join()


def stream(port, num_tokens, **fields):
    """Yields the time of each token."""
    body = {"prompt": random_ids(8), "max_tokens": num_tokens, "ignore_eos": True, **fields}
    body |= {"stream": True, "return_token_ids": True}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(
            "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        yield from (time.perf_counter() for line in connection.getresponse() if line.strip())


def clients(port, fields):
    for each in [
        threading.Thread(target=list, args=[stream(port, 40, **fields)]) for _ in range(NUM_STREAMS)
    ]:
        each.start()


def outside_kernels(port, executor, **fields):
    """In percent, from the start of the first full step of decoding to the end of the last."""
    program, spans = executor._program, []

    class Timed:
        def __getattr__(self, name):
            return getattr(program, name)

        def step(self, batch):
            began, rows = time.perf_counter(), program.step(batch)
            if sum(len(x.token_ids) for x in batch) == len(batch) == NUM_STREAMS:
                spans.append((began, time.perf_counter()))
            return rows

    executor._program = Timed()
    (
        others := multiprocessing.get_context("spawn").Process(target=clients, args=(port, fields))
    ).start()
    others.join()
    executor._program = program
    return 100 * (1 - sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0]))


def longest_gap(port):
    body = {"prompt": random_ids(3000), "max_tokens": 1}
    long, tokens = (
        threading.Thread(target=request, args=(port, "/v1/completions", body)),
        stream(port, 999),
    )
    times = [next(tokens)]
    long.start()
    times += itertools.takewhile(lambda _: long.is_alive(), tokens)
    tokens.close()
    return 1000 * max(b - a for a, b in itertools.pairwise(times))


def planning(model, num_waiting, num_cached_pages):
    """Microseconds in a step, but for the backend's, while requests end and are admitted."""
    options = {"load_format": "dummy", "speculative_config": "off", "max_num_seqs": NUM_STREAMS}
    input_processor, core = load(EngineOptions(model, device="cpu", **options))
    launch, inside = core.executor.launch, []

    def timed(batch):
        began, wait = time.perf_counter(), launch(batch)
        inside.append(time.perf_counter() - began)
        return wait

    def add(count, num_prompt, most_output):
        for _ in range(count):
            params = SamplingParams(max_tokens=random.randint(1, most_output))
            add_requests(input_processor, core, random_ids(num_prompt), params)

    add(num_cached_pages // 4, 64, 1)
    while core.has_work:
        core.step()
    core.executor.launch, times = timed, []
    for _ in range(300):
        add(num_waiting - len(core.scheduler.waiting), 20, 30)
        began = time.perf_counter()
        core.step()
        times.append(time.perf_counter() - began - inside[-1])
    return 1e6 * statistics.mean(times)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("model")
    args = parser.parse_args()

    def report(name, measure, *arguments, **options):
        values = [measure(*arguments, **options) for _ in range(args.runs)]
        print(f"| {name} | {summary(values)} |", flush=True)

    with served(args.model, threads=args.threads) as (port, executor):
        report("Outside kernels, %", outside_kernels, port, executor, temperature=0)
        report("Longest gap, ms", longest_gap, port)
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder) / "config.json").write_text(json.dumps(QWEN3))
        with served(
            folder, threads=args.threads, load_format="dummy", quantization="q8_0"
        ) as server:
            report(
                "Outside kernels, Qwen3-0.6B's shapes, top-p, %",
                outside_kernels,
                *server,
                top_p=0.9,
            )
        config.write_text(json.dumps(SMALLEST))
        for sizes in ((100, 1000), (1000, 1000), (100, 10000)):
            report(
                "Planning, {} waiting, {} pages cached, µs".format(*sizes), planning, folder, *sizes
            )


if __name__ == "__main__":
    main()
