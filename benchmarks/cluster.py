"""Cache hits with 2 replicas and 8 documents, and what killing a replica loses: median (range).

    python -m benchmarks.cluster MODEL

Each cache holds 5 of the documents. Ray runs in a network namespace that has only loopback.
"""

import json
import os
import random
import signal
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from benchmarks.peer import make_parser, summary
from sapwood.core.options import EngineOptions
from sapwood.engine.startup.checkpoints import open_checkpoint, open_tokenizer
from sapwood.weights.hub import locate
from tests.cluster.isolation import Island
from tests.cluster.remote import Remote, total

NUM_DOCUMENTS, NUM_CACHED = 8, 5
REQUEST_TOKENS = 80  # A document's place in the cache also holds its template, question and reply.
WORDS = [
    "the",
    "old",
    "oak",
    "ash",
    "river",
    "stone",
    "wind",
    "bark",
    "root",
    "leaf",
    "grows",
    "falls",
    "near",
    "under",
    "and",
    "slowly",
]
CHAT = "/v1/chat/completions"


def write_document(rng, tokenizer, num_tokens):
    text = " ".join(rng.choices(WORDS, k=num_tokens))
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:num_tokens])


def question(rng, document):
    asking = f"What comes after {' '.join(rng.choices(WORDS, k=3))}?"
    messages = [
        {"role": "system", "content": "Answer from the document."},
        {"role": "user", "content": f"{document}\n\n{asking}"},
    ]
    return {"messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def measure_hits(server, rng, documents, args):
    """Percent of prompt tokens, and requests a second, once each document has been asked about."""

    def usage(body):
        status, reply = server.call(CHAT, body)
        if status != 200:
            sys.exit(f"HTTP {status}: {reply}")
        return reply["usage"]

    with ThreadPoolExecutor(args.clients) as clients:
        warming = [*rng.sample(documents, len(documents)), *rng.choices(documents, k=8)]
        list(clients.map(usage, [question(rng, x) for x in warming]))
        bodies = [question(rng, x) for x in rng.choices(documents, k=args.requests)]
        began = time.perf_counter()
        usages = list(clients.map(usage, bodies))
    num_hits = sum(x["prompt_tokens_details"]["cached_tokens"] for x in usages)
    rate = len(bodies) / (time.perf_counter() - began)
    return 100 * num_hits / sum(x["prompt_tokens"] for x in usages), rate


def outcome(server, body):
    """How the request ended, and its text."""
    status, reply = server.call(CHAT, body)
    if status != 200:
        return "lost", None
    if not body["stream"]:
        return "answered", reply["choices"][0]["message"]["content"]
    chunks = [json.loads(x[len("data: ") :]) for x in reply.split("\n\n")[:-2]]
    if "error" in chunks[-1]:
        return "cut after it began" if len(chunks) > 1 else "lost", None
    return "answered", "".join(x["choices"][0]["delta"].get("content") or "" for x in chunks)


def measure_kill(server, rng, documents):
    """Kills a replica once the first of 16 requests, half of them streamed, has been answered."""
    bodies = [question(rng, x) | {"stream": stream} for x in documents for stream in (False, True)]
    num_before = total(server.metrics(), "sapwood:retried_requests_total", "lost")
    with ThreadPoolExecutor(len(bodies)) as clients:
        running = [clients.submit(outcome, server, body) for body in bodies]
        while not any(x.done() for x in running):
            time.sleep(0.001)
        os.kill(rng.choice(server.replica_pids()), signal.SIGKILL)
        outcomes = [x.result() for x in running]
    counts = Counter(kind for kind, _ in outcomes)
    num_retried = total(server.metrics(), "sapwood:retried_requests_total", "lost") - num_before
    server.wait_for(2)
    for body, (kind, text) in zip(bodies, outcomes, strict=True):
        if kind == "answered" and text != outcome(server, body)[1]:
            sys.exit("a reply differs from its solo run")
    return counts + Counter(retried=int(num_retried))


def main():
    parser = make_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--document-tokens", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--clients", type=int, default=4)
    args = parser.parse_args()
    options = EngineOptions(str(locate(args.model)))  # The hub cannot be reached from inside.
    tokenizer = open_tokenizer(open_checkpoint(options)[0], options)
    capacity = NUM_CACHED * (args.document_tokens + REQUEST_TOKENS)
    flags = ["--dp", 2, "--device", "cpu", "--threads", max(1, args.threads // 2)]
    flags += ["--max-total-tokens", capacity, "--max-model-len", capacity]

    results, kills = defaultdict(list), Counter()
    for routing in ("prefix", "round_robin"):
        with Island() as island:
            server = Remote(island, options.model, *flags, "--routing", routing)
            for seed in range(args.runs):
                rng = random.Random(seed)
                server.wait_for(2).call("/flush_cache")
                sizes = [args.document_tokens] * 2 * NUM_DOCUMENTS
                documents = [write_document(rng, tokenizer, size) for size in sizes]
                results[routing].append(measure_hits(server, rng, documents[:NUM_DOCUMENTS], args))
                print(routing, results[routing][-1], file=sys.stderr)
                if routing == "prefix":
                    kills += measure_kill(server, rng, documents[NUM_DOCUMENTS:])
            server.process.terminate()
            server.process.wait()

    print("| Routing | Percent of prompt tokens that hit | Requests a second |\n|---|---|---|")
    for routing, rows in results.items():
        print(f"| {routing} | {' | '.join(map(summary, zip(*rows, strict=True)))} |")
    kinds = ("answered", "retried", "cut after it began", "lost")
    print(f"\nOver {args.runs} kills: " + ", ".join(f"{kills[kind]} {kind}" for kind in kinds))


if __name__ == "__main__":
    main()
