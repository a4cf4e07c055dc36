"""Two replicas and two proxies on two Ray nodes: median (range).

    python -m benchmarks.cluster MODEL [--parts delay rates hits kills] [--routing round_robin]

delay  What the path adds to the first token, beside a server with no replicas.
rates  Requests and stream chunks for each second of a proxy's processor time.
hits   Cache hits on 8 documents, when each cache holds 5 of them.
kills  What is lost when a replica or a proxy is killed.

Ray runs in a network namespace that has only loopback.
"""

import json
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPException
from pathlib import Path

from benchmarks.peer import make_parser, summary
from sapwood.core.options import EngineOptions
from sapwood.engine.startup.checkpoints import open_checkpoint, open_tokenizer
from sapwood.weights.hub import locate
from tests.cluster.isolation import Island
from tests.cluster.remote import PORT, RAY_ADDRESS, Remote, begin, finish, start_nodes, total

PARTS = ("delay", "rates", "hits", "kills")
NUM_DOCUMENTS, NUM_CACHED = 8, 5
REQUEST_TOKENS = 80  # A document's place in the cache also holds its template, question and reply.
VOCABULARY = "the old oak ash river stone wind bark root leaf grows falls near under and slowly"
WORDS = VOCABULARY.split()
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def write_document(rng, tokenizer, num_tokens):
    text = " ".join(rng.choices(WORDS, k=num_tokens))
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)[:num_tokens])


def question(rng, document):
    asking = f"What comes after {' '.join(rng.choices(WORDS, k=3))}?"
    messages = [
        {"role": "system", "content": "Answer from the document."},
        {"role": "user", "content": f"{document}\n\n{asking}"},
    ]
    steady = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return {"messages": messages, "user": rng.choice("01"), **steady}  # The user picks a proxy.


def measure_hits(server, rng, documents, args):
    """Percent of prompt tokens, and requests a second, once each document has been asked about."""

    def usage(body):
        status, reply = server.call(CHAT, body, node=body["user"] == "1")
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
    """How the request ended, and its text. As a load balancer would, it skips a closed port."""
    node = body["user"] == "1"
    try:
        connection = server.connect(node)
    except ConnectionRefusedError:
        connection = server.connect(node := not node)
    try:
        status, reply = finish(begin(connection, CHAT, body))
    except (OSError, HTTPException):
        return f"cut by proxy {node:d}", None
    if status != 200:
        return "lost", None
    if not body["stream"]:
        return "answered", reply["choices"][0]["message"]["content"]
    chunks = [json.loads(x[len("data: ") :]) for x in reply.split("\n\n")[:-2]]
    if "error" in chunks[-1]:
        return "cut after it began" if len(chunks) > 1 else "lost", None
    return "answered", "".join(x["choices"][0]["delta"].get("content") or "" for x in chunks)


def proxy_pid(server, node):
    """The process that has the socket of that node's port."""
    for pid in server.pids("ProxyActor"):
        folder = Path(f"/proc/{pid}")
        files = {Path(os.path.realpath(x)).name for x in (folder / "fd").iterdir()}
        for row in map(str.split, (folder / "net/tcp").read_text().splitlines()):
            if row[1].endswith(f":{PORT + node:04X}") and f"socket:[{row[9]}]" in files:
                return pid
    sys.exit(f"node {node} has no proxy")


def processor_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_kill(server, rng, documents, victim):
    """Sends 16 requests, half streamed, kills `victim` at the first answer, and sends 16 more."""
    bodies = [question(rng, x) | {"stream": stream} for x in documents for stream in (False, True)]
    num_before = total(server.metrics(), "sapwood:retried_requests_total", "lost")
    with ThreadPoolExecutor(2 * len(bodies)) as clients:
        running = [clients.submit(outcome, server, body) for body in bodies]
        while not any(x.done() for x in running):
            time.sleep(0.001)
        os.kill(victim, signal.SIGKILL)
        time.sleep(0.2)  # For the kernel to close its sockets.
        running += [clients.submit(outcome, server, body) for body in bodies]
        outcomes = [x.result() for x in running]
    counts = Counter(kind for kind, _ in outcomes[: len(bodies)])
    counts.update(f"sent later and {kind}" for kind, _ in outcomes[len(bodies) :])
    num_retried = total(server.metrics(), "sapwood:retried_requests_total", "lost") - num_before
    server.wait_for(2).wait_for(2, node=1)
    solo = [outcome(server, body) for body in bodies]
    if any(x[0] == "answered" and x != y for x, y in zip(outcomes, solo * 2, strict=True)):
        sys.exit("a reply differs from its solo run")
    return counts + Counter(retried=int(num_retried))


def measure_delay(servers):
    """Median milliseconds to the first token of a cached prompt, on each server in turn."""

    def first_token_ms(connection):
        time.sleep(0.03)
        body = {"prompt": "An oak is", "max_tokens": 1, "temperature": 0, "stream": True}
        began = time.perf_counter()
        response = begin(connection, COMPLETE, body).getresponse()
        if not response.readline().startswith(b"data: {"):
            sys.exit(f"HTTP {response.status}")
        taken_s = time.perf_counter() - began
        response.read()
        return 1000 * taken_s

    with closing(servers[0].connect()) as first, closing(servers[1].connect()) as second:
        rows = [(first_token_ms(first), first_token_ms(second)) for _ in range(44)][4:]
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def measure_rate(server, path, body, num_clients, num_requests):
    """Requests, and stream chunks, for each second of the head's proxy's processor time."""

    def run(_):
        with closing(server.connect()) as connection:
            replies = (begin(connection, path, body).getresponse() for _ in range(num_requests))
            return sum(reply.read().count(b"data: {") for reply in replies)

    before_s = processor_s(proxy := proxy_pid(server, 0))
    with ThreadPoolExecutor(num_clients) as clients:
        num_chunks = sum(clients.map(run, range(num_clients)))
    taken_s = processor_s(proxy) - before_s
    return num_clients * num_requests / taken_s, num_chunks / taken_s


def main():
    parser = make_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--routing", default="prefix")
    parser.add_argument("--document-tokens", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--clients", type=int, default=4)
    args = parser.parse_args()
    options = EngineOptions(str(locate(args.model)))  # The hub cannot be reached from inside.
    tokenizer = open_tokenizer(open_checkpoint(options)[0], options)
    capacity = NUM_CACHED * (args.document_tokens + REQUEST_TOKENS)
    num_threads = max(1, args.threads // 2)
    flags = ["--device", "cpu", "--threads", num_threads, "--speculative-config", "off"]
    flags += ["--max-total-tokens", capacity, "--max-model-len", capacity]
    runs = [random.Random(seed) for seed in range(args.runs)]

    def documents(rng, num_tokens=args.document_tokens):
        return [write_document(rng, tokenizer, num_tokens) for _ in range(NUM_DOCUMENTS)]

    def report(names, rows):
        for name, column in zip(names, zip(*rows, strict=True), strict=True):
            print(f"{name}: {summary(column)}", flush=True)

    with Island() as island:
        start_nodes(island, num_threads)
        own = "--dp", 2, "--ray-address", RAY_ADDRESS, "--routing", args.routing
        server = Remote(island, options.model, *flags, *own).wait_for(2).wait_for(2, node=1)
        if "delay" in args.parts:
            alone = Remote(island, options.model, *flags, port=PORT + 100).wait_for(None)
            rows = [measure_delay([server, alone]) for _ in runs]
            names = "First token through a proxy, ms", "With no replicas, ms", "Added, ms"
            report(names, [(x, y, x - y) for x, y in rows])
            alone.process.terminate()
        if "rates" in args.parts:
            asking = question(runs[0], documents(runs[0])[0]) | {"max_tokens": -1}  # Gets a 400.
            long = {"prompt": "An oak", "max_tokens": 32, "ignore_eos": True, "stream": True}
            loads = (CHAT, asking, 16, 16), (COMPLETE, long, 32, 1)
            rows = [[measure_rate(server, *x)[i] for i, x in enumerate(loads)] for _ in runs]
            report(("Requests a second", "Chunks a second"), rows)
        if "hits" in args.parts:
            rows = []
            for rng in runs:
                server.call("/flush_cache")
                rows.append(measure_hits(server, rng, documents(rng), args))
            report(("Prompt tokens that hit, %", "Requests a second, with the model"), rows)
        for kind in ("replica", "proxy") if "kills" in args.parts else ():
            counts = Counter()
            for rng in runs:
                victim = rng.choice(server.pids("ServeReplica"))
                victim = victim if kind == "replica" else proxy_pid(server, 1)
                counts += measure_kill(server, rng, documents(rng, 100), victim)
            print(f"Over {args.runs} kills of a {kind}: {dict(counts)}", flush=True)
        server.process.terminate()
        if server.process.wait():
            sys.exit(server.log())


if __name__ == "__main__":
    main()
