"""Mean KL divergence from the original model in FP32, beside llama.cpp's on the same file.

    python -m benchmarks.accuracy LLAMA_VENV ORIGINAL FILE.gguf [FILE.gguf ...]

The text is the start of this project's licence, and of a source file from Python's library.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.peer import LlamaCpp, make_parser, output_of
from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.options import EngineOptions
from sapwood.engine.startup.loading import load

NUM_TOKENS = 512
TEXTS = [Path(__file__).parents[1] / "LICENSE", Path(argparse.__file__)]
LLAMA_LOGITS = """
import sys, llama_cpp, numpy
file, threads, ids, out = sys.argv[1:]
model = llama_cpp.Llama(
    file, n_ctx=512, n_threads=int(threads), n_threads_batch=int(threads), logits_all=True
)
logits = []
for row in numpy.load(ids):
    model.reset()
    model.eval(row.tolist())
    logits.append(model.scores[: len(row)].copy())
numpy.save(out, logits)
"""


def llama_logits(llama, file, threads, ids):
    with tempfile.TemporaryDirectory() as folder:
        np.save(given := f"{folder}/ids.npy", ids)
        output_of([llama.python, "-c", LLAMA_LOGITS, file, threads, given, f"{folder}/out.npy"])
        return np.load(f"{folder}/out.npy")


def sapwood_logits(file, threads, ids):
    """The API reports at most 20 logprobs a token, so this asks the backend."""
    _, core = load(EngineOptions(str(file), device="cpu", threads=threads))
    pages = list(range(NUM_TOKENS // core.executor.page_tokens))
    chunks = [Chunk(row, 0, pages, [SampleSpec()] * NUM_TOKENS) for row in ids.tolist()]
    return np.stack([core.executor.logits([chunk]) for chunk in chunks])


def divergence(original, logits):
    logprobs = torch.from_numpy(logits).double().log_softmax(-1)
    return (original.exp() * (original - logprobs)).sum(-1).mean().item()


def main():
    parser = make_parser(__doc__)
    parser.add_argument("llama", type=LlamaCpp)
    parser.add_argument("original")
    parser.add_argument("files", nargs="+", type=Path)
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.original)
    ids = np.array([tokenizer.encode(text.read_text()[:8000])[:NUM_TOKENS] for text in TEXTS])
    model = transformers.AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32)
    with torch.no_grad():
        original = model(torch.from_numpy(ids)).logits.double().log_softmax(-1)
    del model

    print("| File | Sapwood | llama.cpp | Ratio |\n|---|---|---|---|")
    for file in args.files:
        ours = divergence(original, sapwood_logits(file, args.threads, ids))
        theirs = divergence(original, llama_logits(args.llama, file, args.threads, ids))
        print(f"| {file.stem} | {ours:.5f} | {theirs:.5f} | {ours / theirs:.2f}x |")


if __name__ == "__main__":
    main()
