"""Mean error of the logprobs beside llama.cpp's, on tiny random files from its converter.

python -m benchmarks.architectures LLAMA_VENV FOLDER

`python -m tests.support.llama_cpp` fills the folder.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from benchmarks.accuracy import NUM_TOKENS, llama_logits, sapwood_logits
from benchmarks.peer import LlamaCpp, make_parser
from tests.support.runs import random_ids

NAMES = "llama qwen2 qwen3 gemma2 gemma3 phi3 phi3-long smollm3 granite gpt2 mixtral qwen3-moe"
MAX_ERROR = 0.002


def main():
    parser = make_parser(__doc__)
    parser.add_argument("llama", type=LlamaCpp)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    ids, errors = np.array([random_ids(NUM_TOKENS)]), []
    print("| Architecture | Mean error |\n|---|---|")
    for name in NAMES.split():
        file = args.folder / name / "model.gguf"
        ours = torch.from_numpy(sapwood_logits(file, args.threads, ids))
        theirs = torch.from_numpy(llama_logits(args.llama, file, args.threads, ids))
        errors.append((ours.log_softmax(-1) - theirs.log_softmax(-1)).abs().mean())
        print(f"| {name} | {errors[-1]:.4f} |", flush=True)
    if not all(error < MAX_ERROR for error in errors):
        sys.exit(f"an error is over {MAX_ERROR}")


if __name__ == "__main__":
    main()
