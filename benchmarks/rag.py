"""Embedding beside sentence-transformers, and a second question about an image: median (range).

python -m benchmarks.rag [--only embedding|image]
"""

import random
import time
from pathlib import Path

from PIL import Image

from benchmarks.peer import make_parser, ratio, summary
from sapwood import LLM, SamplingParams

EMBEDDER, SEER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolVLM-256M-Instruct"


def timed(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def embedding(args):
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(args.threads)
    words, rng = (Path(__file__).parents[1] / "LICENSE").read_text().split(), random.Random(0)
    spans = [(rng.randrange(1300), int(5 * 36 ** rng.random())) for _ in range(1000)]
    texts = [" ".join(words[start : start + length]) for start, length in spans]
    peer, ours, theirs = SentenceTransformer(EMBEDDER, device="cpu"), [], []
    with LLM(EMBEDDER, device="cpu", threads=args.threads) as llm:
        for _ in range(args.runs):
            ours.append(timed(llm.embed, texts, truncate_prompt_tokens=-1))
            theirs.append(timed(peer.encode, texts))
    print(f"1,000 passages: {summary(ours)} s against {summary(theirs)}: {ratio(theirs, ours)}")


def image(args):
    times, params = {"What is this?": [], "What colour is it?": []}, SamplingParams(max_tokens=1)
    size = {"size": {"longest_edge": args.longest_edge}}
    with LLM(SEER, device="cpu", threads=args.threads, mm_processor_kwargs=size) as llm:
        for _ in range(args.runs):
            part = {"type": "image", "image": Image.effect_noise((800, 600), 64)}
            for text, own in times.items():
                messages = [{"role": "user", "content": [part, {"type": "text", "text": text}]}]
                own.append(1000 * timed(llm.chat, messages, params, use_tqdm=False))
    first, second = times.values()
    print(f"First token: {summary(first)} ms, then {summary(second)}: {ratio(first, second)}")


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=["embedding", "image"])
    parser.add_argument("--longest-edge", type=int, default=1024)
    arguments = parser.parse_args()
    for part in (embedding, image):
        if arguments.only in (None, part.__name__):
            part(arguments)
