"""What sizes a large cluster: routing's rates and the shared cache's. Median (range).

    python -m benchmarks.cluster_rates [--page-bytes N]

It needs `redis-server`, but no Ray and no model.
"""

import asyncio
import json
import os
import pickle
import random
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.cluster import CHAT, WORDS, processor_s, question
from benchmarks.peer import make_parser, summary
from sapwood.cache.stores.redis import RedisStore
from sapwood.cluster.balancer import Balancer, Route
from sapwood.cluster.routing_key import read_routing_key
from tests.support.http import wait_until

NUM_REPLICAS, NUM_REQUESTS, NUM_DOCUMENTS, NUM_PAGES = 100, 2000, 500, 256


def make_balancer():
    settings = {"cluster": {"routing": "prefix"}, "started_s": 0}
    balancer = Balancer()
    balancer.set_members({f"{index:08}": settings for index in range(NUM_REPLICAS)})
    return balancer


async def measure_routing(rng):
    """Decisions a second, from a body of 1,000 words, and a peer's notes learnt a second."""
    documents = [" ".join(rng.choices(WORDS, k=1000)) for _ in range(NUM_DOCUMENTS)]
    bodies = [json.dumps(question(rng, x)).encode() for x in rng.choices(documents, k=NUM_REQUESTS)]
    own, peer, began = make_balancer(), make_balancer(), time.process_time()
    for body in bodies:
        own.choose(route := Route(read_routing_key(CHAT, body, "", ["m"])))
        own.release(route)
    choosing_s, news = time.process_time() - began, pickle.dumps(own.take_news())
    began = time.process_time()
    peer.learn(pickle.loads(news))
    return NUM_REQUESTS / choosing_s, NUM_REQUESTS / (time.process_time() - began)


def measure_store(store, pid, page_bytes):
    """MB written and read, and keys looked up, for each second of Redis's processor time."""
    keys, page = [os.urandom(32) for _ in range(NUM_PAGES)], os.urandom(page_bytes)
    works = (
        (lambda: [store.put(key, page, 0) for key in keys], page_bytes / 1e6),
        (lambda: [store.get(keys[i : i + 8]) for i in range(0, NUM_PAGES, 8)], page_bytes / 1e6),
        (lambda: store.has(keys), 1),
    )
    for work, size in works:
        before_s, count = processor_s(pid), 0
        while (taken_s := processor_s(pid) - before_s) < 0.2:
            work()
            count += NUM_PAGES
        yield count * size / taken_s


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--page-bytes", type=int, default=2 << 20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "log"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", log]
        redis = subprocess.Popen(["redis-server", *flags], cwd=folder)
        try:
            wait_until(lambda: log.exists() and "Ready to accept" in log.read_text())
            store = RedisStore(f"redis://127.0.0.1:{port}/0", NUM_PAGES * args.page_bytes)
            rows = [
                (
                    *asyncio.run(measure_routing(random.Random(seed))),
                    *measure_store(store, redis.pid, args.page_bytes),
                )
                for seed in range(args.runs)
            ]
        finally:
            redis.kill()
            redis.wait()
    names = "Decisions", "Notes learnt", "MB written", "MB read", "Keys looked up"
    for name, column in zip(names, zip(*rows, strict=True), strict=True):
        print(f"{name} a second: {summary(column)}")


if __name__ == "__main__":
    main()
