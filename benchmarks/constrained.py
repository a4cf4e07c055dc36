"""Milliseconds for a step of 16 streams, free and under each kind of constraint: median (range).

    python -m benchmarks.constrained MODEL

The runs share an engine, and take their steps in turn. A step that jumps ahead is left out.
"""

import statistics
import time

from benchmarks.peer import add_requests, make_parser, ratio, summary
from sapwood import SamplingParams, StructuredOutputsParams
from sapwood.chat.conversation import Conversation
from sapwood.chat.processor import ChatProcessor
from sapwood.core.options import EngineOptions
from sapwood.engine.startup.loading import load

NUM_STREAMS, NUM_STEPS = 16, 24
ROW = {"type": "array", "items": {"type": ["string", "integer"]}, "minItems": 2}
TOOLS = [{"type": "function", "function": {"name": "wait"}}]
KINDS = {
    "free": (None, False),
    "a long string": ({"type": "string", "minLength": 2000}, False),
    "nested arrays": ({"type": "array", "items": ROW, "minItems": 500}, False),
    "text that may call a tool": (None, True),
}


def start(input_processor, core, chat, schema, may_call, seed):
    wanted = schema and StructuredOutputsParams(json=schema, whitespace_pattern=r"[ \n]{1,4}")
    params = SamplingParams(
        n=NUM_STREAMS, seed=seed, max_tokens=200, min_tokens=200, structured_outputs=wanted
    )
    messages = [{"role": "user", "content": "Write a long story about a forest."}]
    turn = chat.turn(Conversation(messages, TOOLS if may_call else None), params)
    prompt = chat.prompt(Conversation(messages))  # The same for all, so that attention is.
    requests = add_requests(input_processor, core, prompt, params, constraint=turn.constraint)
    while not all(request.is_streaming for request in requests):
        core.step()
    running, core.scheduler.running = core.scheduler.running, []
    return running


def main():
    parser = make_parser(__doc__)
    parser.add_argument("model")
    args = parser.parse_args()
    options = EngineOptions(
        args.model, device="cpu", threads=args.threads, speculative_config="off"
    )
    input_processor, core = load(options)
    chat, medians = ChatProcessor(input_processor.tokenizer, options), {name: [] for name in KINDS}
    for seed in range(args.runs):
        groups = {k: start(input_processor, core, chat, *kind, seed) for k, kind in KINDS.items()}
        times = {name: [] for name in KINDS}
        for _ in range(NUM_STEPS):
            for name, running in groups.items():
                core.scheduler.running = running
                is_plain = [request.backlog for request in running] == [1] * NUM_STREAMS
                began = time.perf_counter()
                core.step()
                times[name] += [1000 * (time.perf_counter() - began)] * is_plain
        core.scheduler.running = []
        for name in KINDS:
            medians[name].append(statistics.median(times[name]))
    print("| Reply | ms | Of a free step |\n|---|---|---|")
    for name, values in medians.items():
        print(f"| {name} | {summary(values)} | {ratio(values, medians['free'])} |")


if __name__ == "__main__":
    main()
