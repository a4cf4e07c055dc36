"""`sapwood serve` with replicas, in a network of its own."""

import json
import sys
import time
from contextlib import closing, suppress

PORT = 8000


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


class Remote:
    def __init__(self, island, model, *flags):
        self.island, self._log = island, island.home / "log"
        command = [sys.executable, "-m", "sapwood", "serve", model, "--port", PORT, *flags]
        with self._log.open("w") as log:
            self.process = island.start(command, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text()

    def wait_for(self, num_replicas):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError):
                if f"sapwood:replicas {num_replicas}.0" in self.metrics():
                    return self
            time.sleep(0.1)
        raise RuntimeError(f"there never were {num_replicas} replicas:\n{self.log()}")

    def begin(self, *request):
        return begin(self.island.connect(PORT), *request)

    def call(self, *request):
        return finish(self.begin(*request))

    def metrics(self):
        return self.call("/metrics")[1]

    def replica_pids(self):
        return [pid for pid, line in self.island.processes().items() if "ray::ServeReplica" in line]
