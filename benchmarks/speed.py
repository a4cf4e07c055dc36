"""Prefill and one-stream decode beside llama-bench, in tokens a second: median (range).

    python -m benchmarks.speed FILE.gguf [FILE.gguf ...] [--llama LLAMA] [--ik IK_BUILD/bin]

LLAMA is a venv with llama-cpp-python's tools, or the folder of llama.cpp's llama-bench.
Runs alternate, each in a new process. Sapwood is timed through `LLM.generate`, scheduling, sampling
and detokenising included; llama-bench times the model alone. The ratio is to the faster peer. A
plain read of 1 GB, timed in each run, is the ceiling for decoding, in a dense model: a token reads
the whole file. Memory is Sapwood's peak, cache included, less the file's size.
"""

import json
import random
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.ceilings import plain_read
from benchmarks.peer import LlamaCpp, make_parser, output_of, ratio, summary
from sapwood import LLM, SamplingParams
from sapwood.weights.gguf import read_gguf

NEW_TOKENS = 64


def time_sapwood(instruction_set, file, threads, prompt_tokens):
    options = {"device": "cpu", "threads": threads, "instruction_set": instruction_set}
    with LLM(file, enable_prefix_caching=False, speculative_config="off", **options) as llm:

        def seconds(num_prompt, num_new):
            prompt = random.Random(0).choices(range(1000), k=num_prompt)
            params = SamplingParams(temperature=0, max_tokens=num_new, ignore_eos=True)
            began = time.perf_counter()
            llm.generate(prompt, params, use_tqdm=False)
            return time.perf_counter() - began

        seconds(prompt_tokens, 1)  # llama-bench warms up in the same way.
        rates = prompt_tokens / seconds(prompt_tokens, 1), NEW_TOKENS / seconds(1, NEW_TOKENS)
        return *rates, peak_bytes()


def peak_bytes():
    """`ru_maxrss` would not do: a forked process begins with its parent's."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def is_read_whole(file):
    """A token reads only some experts, and one row of embeddings that are not the head."""
    names = read_gguf(file).weights
    return "output.weight" not in names and not any("_exps" in x or "per_layer" in x for x in names)


def time_peer(bench, environment, file, threads, prompt_tokens):
    sizes = ["-p", prompt_tokens, "-n", NEW_TOKENS]
    command = [*bench, "-m", file, "-t", threads, *sizes, "-r", 1, "-o", "json"]
    return [row["avg_ts"] for row in json.loads(output_of(command, environment))]


def time_in_new_process(*arguments):
    with ProcessPoolExecutor(1) as process:
        return process.submit(time_sapwood, *arguments).result()


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--llama", type=LlamaCpp)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--ik", type=Path, help="the folder of ik_llama.cpp's llama-bench")
    parser.add_argument("--instruction-set", default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    args = parser.parse_args()
    if not (args.llama or args.ik):
        parser.error("name a peer, with --llama or --ik")
    engines = {"Sapwood": partial(time_in_new_process, args.instruction_set)}
    if llama := args.llama:
        engines["llama.cpp"] = partial(time_peer, [llama.tool("llama-bench")], llama.environment)
    if args.ik:
        engines["ik_llama.cpp"] = partial(time_peer, [args.ik / "llama-bench", "-rtr", 1], None)
    print("| File | |", " | ".join(engines), "| Ratio |\n" + "|---" * (len(engines) + 3) + "|")
    for file in args.files:
        runs, reads = {name: [] for name in engines}, []
        for _ in range(args.runs):
            reads.append(plain_read(args.threads))
            for name, measure in engines.items():
                runs[name].append(measure(file, args.threads, args.prompt_tokens))
        for i, phase in enumerate(("prefill", "decode")):
            ours, *peers = ([run[i] for run in each] for each in runs.values())
            cells = *map(summary, (ours, *peers)), ratio(ours, max(peers, key=statistics.median))
            print(f"| {file.stem} | {phase} |", " | ".join(cells), "|")
        extra = [(peak - file.stat().st_size) / 1e6 for *_, peak in runs["Sapwood"]]
        print(f"| {file.stem} | memory, MB | {summary(extra)} |", " |" * len(engines))
        if not is_read_whole(file):
            continue
        ours = [decode * file.stat().st_size / 1e9 for _, decode, _ in runs["Sapwood"]]
        cells = summary(ours), f"plain read: {summary(reads)}", *[""] * (len(engines) - 2)
        print(f"| {file.stem} | decode, GB/s |", " | ".join(cells), f"| {ratio(ours, reads)} |")


if __name__ == "__main__":
    main()
