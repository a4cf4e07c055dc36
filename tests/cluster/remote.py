"""`sapwood serve` with replicas, in a network of its own."""

import json
import secrets
import subprocess
import sys
import time
from contextlib import closing, suppress

PORT, RAY_ADDRESS = 8000, "127.0.0.1:6379"
# `ray start` adds no node to a Ray that keeps to loopback.
NODES = """
import signal
from ray.cluster_utils import Cluster
sizes = dict(num_cpus={num_cpus}, object_store_memory=100 << 20)
head = dict(gcs_server_port=6379, include_dashboard=False)
cluster = Cluster(True, head_node_args=sizes | head)
cluster.add_node(**sizes)
print("started", flush=True)
signal.pause()
"""


def begin(connection, path, body=None, method=None, headers=()):
    data = None if body is None else json.dumps(body)
    headers = {"content-type": "application/json", **dict(headers)}
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
    return connection


def finish(connection):
    """The status, and the body: parsed if it is JSON."""
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.getheader("content-type") == "application/json"
    return response.status, json.loads(text) if is_json else text


def samples(page, name):
    """A metric's values, by their labels as they are written."""
    lines = (line.rpartition(" ") for line in page.splitlines() if line.startswith(name + "{"))
    return {labels.removeprefix(name): float(value) for labels, _, value in lines}


def total(page, name, label=""):
    return sum(value for labels, value in samples(page, name).items() if label in labels)


def start_nodes(island, num_cpus):
    """Two Ray nodes. The head's proxy will be at `PORT`, and the other's at the next port."""
    island.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment = {"RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(PORT + 1)}
    environment |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    command = [sys.executable, "-c", NODES.format(num_cpus=num_cpus)]
    with island.start(command, environment, stdout=subprocess.PIPE).stdout as output:
        assert b"started\n" in output, "Ray's nodes did not start"


class Remote:
    def __init__(self, island, model, *flags, port=PORT, env=()):
        self.island, self._port, self._log = island, port, island.home / f"log{port}"
        command = [sys.executable, "-m", "sapwood", "serve", model, "--port", port, *flags]
        with self._log.open("w") as log:
            self.process = island.start(command, env, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text()

    def wait_for(self, num_replicas, node=0):
        """With None, it waits for a server that has no replicas."""
        deadline = time.monotonic() + 180
        sign = "vllm:" if num_replicas is None else f"sapwood:replicas {num_replicas}.0"
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError):
                if sign in self.metrics(node):
                    return self
            time.sleep(0.1)
        raise RuntimeError(f"there never were {num_replicas} replicas:\n{self.log()}")

    def connect(self, node=0):
        return self.island.connect(self._port + node)

    def begin(self, *request, node=0):
        return begin(self.connect(node), *request)

    def call(self, *request, node=0):
        return finish(self.begin(*request, node=node))

    def metrics(self, node=0):
        return self.call("/metrics", node=node)[1]

    def pids(self, kind):
        """Of the actors that are each a `ServeReplica`, or each a `ProxyActor`."""
        return [pid for pid, line in self.island.processes().items() if f"ray::{kind}" in line]
