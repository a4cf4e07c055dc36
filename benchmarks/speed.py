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

NEW_TOKENS = 64


def time_sapwood(file, threads, instruction_set, prompt_tokens):
    options = {"device": "cpu", "threads": threads, "instruction_set": instruction_set}
    with LLM(file, enable_prefix_caching=False, **options) as llm:

        def seconds(num_prompt, num_new):
            prompt = random.Random(0).choices(range(1000), k=num_prompt)
            params = SamplingParams(temperature=0, max_tokens=num_new, ignore_eos=True)
            began = time.perf_counter()
            llm.generate(prompt, params, use_tqdm=False)
            return time.perf_counter() - began

        seconds(prompt_tokens, 1)  # llama-bench warms up in the same way.
        return prompt_tokens / seconds(prompt_tokens, 1), NEW_TOKENS / seconds(1, NEW_TOKENS)


def time_llama(llama, file, threads, prompt_tokens):
    sizes = ["-p", prompt_tokens, "-n", NEW_TOKENS]
    command = [llama.tool("llama-bench"), "-m", file, "-t", threads, *sizes, "-r", 1, "-o", "json"]
    return [row["avg_ts"] for row in json.loads(output_of(command, llama.environment))]


def main():
    parser = make_parser(__doc__)
    parser.add_argument("llama", type=LlamaCpp)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--instruction-set", default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    args = parser.parse_args()
    print("| File | | Sapwood | llama.cpp | Ratio |\n|---|---|---|---|---|")
    for file in args.files:
        ours, theirs = [], []
        for _ in range(args.runs):
            with ProcessPoolExecutor(1) as process:
                settings = args.threads, args.instruction_set, args.prompt_tokens
                ours.append(process.submit(time_sapwood, file, *settings).result())
            theirs.append(time_llama(args.llama, file, args.threads, args.prompt_tokens))
        for i, phase in enumerate(("prefill", "decode")):
            a, b = [run[i] for run in ours], [run[i] for run in theirs]
            print(f"| {file.stem} | {phase} | {summary(a)} | {summary(b)} | {ratio(a, b)} |")


if __name__ == "__main__":
    main()
