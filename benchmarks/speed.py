"""Prefill and one-stream decode beside llama-bench, in tokens a second: median (range).

    python -m benchmarks.speed LLAMA_VENV FILE.gguf [FILE.gguf ...]

Runs alternate, each in a new process. Sapwood is timed through `LLM.generate`, scheduling, sampling
and detokenising included; llama-bench times the model alone.
"""

import json
import random
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.peer import LlamaCpp, make_parser, output_of, ratio, summary
from sapwood import LLM, SamplingParams

PROMPT_TOKENS, NEW_TOKENS = 512, 64


def time_sapwood(file, threads, instruction_set):
    options = {"device": "cpu", "threads": threads, "instruction_set": instruction_set}
    with LLM(file, enable_prefix_caching=False, **options) as llm:

        def seconds(num_prompt, num_new):
            prompt = random.Random(0).choices(range(1000), k=num_prompt)
            params = SamplingParams(temperature=0, max_tokens=num_new, ignore_eos=True)
            began = time.perf_counter()
            llm.generate(prompt, params, use_tqdm=False)
            return time.perf_counter() - began

        seconds(PROMPT_TOKENS, 1)  # llama-bench warms up in the same way.
        return PROMPT_TOKENS / seconds(PROMPT_TOKENS, 1), NEW_TOKENS / seconds(1, NEW_TOKENS)


def time_llama(llama, file, threads):
    sizes = ["-p", PROMPT_TOKENS, "-n", NEW_TOKENS]
    command = [llama.tool("llama-bench"), "-m", file, "-t", threads, *sizes, "-r", 1, "-o", "json"]
    return [row["avg_ts"] for row in json.loads(output_of(command, llama.environment))]


def main():
    parser = make_parser(__doc__)
    parser.add_argument("llama", type=LlamaCpp)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--instruction-set", default="auto")
    args = parser.parse_args()
    print("| File | | Sapwood | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for file in args.files:
        ours, theirs = [], []
        for _ in range(args.runs):
            with ProcessPoolExecutor(1) as process:
                ours += process.map(time_sapwood, [file], [args.threads], [args.instruction_set])
            theirs.append(time_llama(args.llama, file, args.threads))
        for i, phase in enumerate(("prefill", "decode")):
            a, b = [run[i] for run in ours], [run[i] for run in theirs]
            print(f"| {file.stem} | {phase} | {summary(a)} | {summary(b)} | {ratio(a, b)} |")


if __name__ == "__main__":
    main()
