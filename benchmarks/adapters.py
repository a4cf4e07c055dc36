"""Tokens a second for 16 streams with no shared prefix, with rank-16 adapters and without.

    python -m benchmarks.adapters MODEL

Each run has 48 requests of 32 tokens in and 48 out. Then cold adapters load beside 15 streams.
"""

import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.peer import add_requests, make_parser, summary
from benchmarks.random_adapter import write_adapters
from sapwood import SamplingParams
from sapwood.core.options import EngineOptions
from sapwood.engine.startup.loading import load

NUM_STREAMS, NUM_ADAPTERS = 16, 200


def add(input_processor, core, name, rng, num_prompt=32, num_output=48):
    prompt = [rng.randrange(100, 10000) for _ in range(num_prompt)]
    params = SamplingParams(max_tokens=num_output, ignore_eos=True)
    [request] = add_requests(
        input_processor, core, prompt, params, adapter=input_processor.adapters.get(str(name))
    )
    return request


def step(core):
    began = time.perf_counter()
    if not core.step():
        time.sleep(0.002)
    return time.perf_counter() - began


def throughput(input_processor, core, names, rng):
    began, left, scheduler = time.perf_counter(), list(names), core.scheduler
    while left or core.has_work:
        while left and len(scheduler.running) + len(scheduler.waiting) < NUM_STREAMS:
            add(input_processor, core, left.pop(), rng)
        step(core)
    return 48 * len(names) / (time.perf_counter() - began)


def cold_load(input_processor, core, name, rng):
    """The time that the other streams lose, in steps."""
    streams = [add(input_processor, core, i % 8, rng, 1, 500) for i in range(NUM_STREAMS - 1)]
    while not all(request.is_streaming for request in streams):
        step(core)
    usual_s, times = statistics.median(step(core) for _ in range(9)), []
    cold = add(input_processor, core, name, rng, 1, 1)
    while not cold.is_finished:
        times.append(step(core))
    for request in streams:
        core.abort(request)
    return sum(times) / usual_s - len(times)


def main():
    parser = make_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float16", choices=["float16", "float32"])
    args, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        modules = write_adapters(args.model, Path(folder), NUM_ADAPTERS + args.runs, 16, args.dtype)
        plain = {"device": "cpu", "speculative_config": "off"}
        engine = load(
            EngineOptions(args.model, threads=args.threads, lora_modules=modules, **plain)
        )
        weights = list(itertools.accumulate(1 / rank for rank in range(1, NUM_ADAPTERS + 1)))
        kinds = {
            "The base model": lambda: [None] * 48,
            "8 adapters": lambda: list(range(8)) * 6,
            "200, by Zipf's law": lambda: rng.choices(
                range(NUM_ADAPTERS), cum_weights=weights, k=48
            ),
        }
        rates, losses = {name: [] for name in kinds}, []
        for run in range(args.runs):
            for name, choose in kinds.items():
                rates[name].append(throughput(*engine, choose(), rng))
            losses.append(cold_load(*engine, NUM_ADAPTERS + run, rng))
    for name, values in rates.items():
        share = statistics.median(values) / statistics.median(rates["The base model"])
        print(f"| {name} | {summary(values)} | {share:.0%} |")
    print(
        f"{engine[1].slots.num_loads} loads. A cold one costs the others {summary(losses)} steps."
    )


if __name__ == "__main__":
    main()
