"""Perplexity with each type of KV cache.

    python -m benchmarks.perplexity MODEL [MODEL ...]

The text is the first 2,048 tokens of this project's licence, and of a module of Python's library.
"""

import argparse
import math
import statistics
from pathlib import Path

from benchmarks.peer import make_parser
from sapwood import LLM, SamplingParams

NUM_TOKENS = 2048
TEXTS = [Path(__file__).parents[1] / "LICENSE", Path(argparse.__file__)]


def perplexity(model, **options):
    with LLM(model, device="cpu", **options) as llm:
        prompts = [llm.get_tokenizer().encode(x.read_text())[:NUM_TOKENS] for x in TEXTS]
        outputs = llm.generate(
            prompts, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False
        )
    rows = [row for output in outputs for row in output.prompt_logprobs[1:]]
    return math.exp(-statistics.mean(entry.logprob for row in rows for entry in row.values()))


def main():
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="+")
    args = parser.parse_args()
    print("| Model | FP16 | 8 bits | Change |\n|---|---|---|---|")
    for model in args.models:
        a, b = (perplexity(model, threads=args.threads, kv_cache_dtype=x) for x in ("auto", "int8"))
        print(f"| {Path(model).stem} | {a:.4f} | {b:.4f} | {b / a - 1:+.2%} |")


if __name__ == "__main__":
    main()
