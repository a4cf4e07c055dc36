"""The rate of a pipeline over one stage's, with the real scheduler on a simulated device.

python -m benchmarks.pipeline --stages 4

A step through the whole model takes 40 ms, or 0.6 ms a token if that is longer. Each stage takes
its share of that, and passing a step on takes 0.2 ms.
"""

import argparse
import random
import time
from statistics import median

from benchmarks.simulated import SimulatedExecutor
from sapwood import SamplingParams
from sapwood.core.options import EngineOptions
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.startup.loading import make_core
from sapwood.engine.startup.prefix_cache import measure_state
from sapwood.text.tokenizer import NoTokenizer

TIMES = {"step_ms": 40, "token_ms": 0.6, "link_ms": 0.2}
# The requests that are open at once, and the ranges of their prompts' and their replies' tokens.
LOADS = {
    "256 streams": (256, (1, 1), (4000, 4000)),
    "256 chats that come and go": (256, (20, 100), (5, 40)),
    "2 long prompts at a time": (2, (10_000, 30_000), (1, 1)),
    "16 streams": (16, (1, 1), (4000, 4000)),
}


def tokens_per_s(num_stages, load, seconds):
    """Of the tokens whose steps have come back, prompts' and replies' alike."""
    num_open, prompts, replies = load
    options = EngineOptions("simulated", pipeline_parallel_size=num_stages)
    executor = SimulatedExecutor(num_stages=num_stages, **TIMES)
    core, rng = make_core(executor, measure_state(executor), options), random.Random(0)
    inputs = InputProcessor(
        NoTokenizer(), vocab_size=2000, max_model_len=1 << 15, end_ids=frozenset(), defaults={}
    )

    def run_for(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            while len(core.sequences) < num_open:
                prompt = rng.choices(range(2000), k=rng.randint(*prompts))
                params = SamplingParams(max_tokens=rng.randint(*replies))
                core.add(*inputs.add(RequestGroup(), prompt, params))
            core.step()
            core.take_outputs()
        return executor.num_done_tokens, executor.last_done_at

    (first, began), (last, ended) = run_for(seconds / 3), run_for(seconds)
    return (last - first) / (ended - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--stages", type=int, default=4)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3.6)
    args = parser.parse_args()
    print(f"| Load | 1 stage (tokens/s) | {args.stages} stages | Ratio |\n|---|---|---|---|")
    for name, load in LOADS.items():
        sizes = (1, args.stages)
        runs = [[tokens_per_s(x, load, args.seconds) for x in sizes] for _ in range(args.runs)]
        one, many = map(median, zip(*runs, strict=True))
        print(f"| {name} | {one:,.0f} | {many:,.0f} | {many / one:.2f} |", flush=True)


if __name__ == "__main__":
    main()
