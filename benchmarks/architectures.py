"""Mean error of the logprobs beside llama.cpp's, on a tiny random FP32 file of each architecture.

python -m benchmarks.architectures LLAMA_VENV
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.accuracy import NUM_TOKENS, llama_logits, sapwood_logits
from benchmarks.convert import convert
from benchmarks.peer import LlamaCpp, make_parser
from tests.support.architectures import CASES
from tests.support.runs import random_ids
from tests.support.tiny import save_model

NAMES = "llama qwen2 qwen3 gemma2 gemma3 phi3 phi3-long smollm3 granite gpt2 mixtral qwen3-moe"
MAX_ERROR = 0.002


def main():
    parser = make_parser(__doc__)
    parser.add_argument("llama", type=LlamaCpp)
    args = parser.parse_args()
    ids, errors = np.array([random_ids(NUM_TOKENS)]), []
    print("| Architecture | Mean error |\n|---|---|")
    for name in NAMES.split():
        with tempfile.TemporaryDirectory() as folder:
            model_type, overrides = CASES[name]
            saved = save_model(Path(folder), model_type, **overrides)
            file = convert(saved, saved / "model.gguf", "F32")
            ours = torch.from_numpy(sapwood_logits(file, args.threads, ids))
            theirs = torch.from_numpy(llama_logits(args.llama, file, args.threads, ids))
        errors.append((ours.log_softmax(-1) - theirs.log_softmax(-1)).abs().mean())
        print(f"| {name} | {errors[-1]:.4f} |", flush=True)
    if not all(error < MAX_ERROR for error in errors):
        sys.exit(f"an error is over {MAX_ERROR}")


if __name__ == "__main__":
    main()
