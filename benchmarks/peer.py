"""What the benchmarks share: finding llama.cpp, running servers, and reporting ratios."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

SAPWOOD = [sys.executable, "-m", "sapwood", "serve", "--device", "cpu"]


def make_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    return parser


class LlamaCpp:
    """A venv in which llama-cpp-python was built with its tools, or a folder of those tools."""

    def __init__(self, folder):
        self.python = Path(folder) / "bin/python"
        self._tools = libraries = Path(folder)
        for packages in Path(folder).glob("lib/python*/site-packages"):
            self._tools, libraries = packages / "bin", packages / "lib"
        self.environment = os.environ | {"LD_LIBRARY_PATH": str(libraries)}

    def tool(self, name):
        return self._tools / name


def output_of(command, environment=None):
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def request(port, path, body=None):
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        method, data = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read()
    if response.status != 200:
        raise ConnectionError(f"{path}: HTTP {response.status}: {text[:200]}")
    return json.loads(text or "null")


@contextmanager
def serving(command, environment=None):
    """Yields (port, process) once the server is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as process:
        try:
            deadline = time.monotonic() + 300
            while True:
                try:
                    request(port, "/health")
                    break
                except ConnectionError:
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit(f"this server did not start: {' '.join(command)}")
                    time.sleep(0.02)
            yield port, process
        finally:
            process.terminate()


def add_requests(input_processor, core, prompt, params, **options):
    """Puts a prompt's choices straight into an engine's core, and returns their sequences."""
    from sapwood.engine.inputs.group import RequestGroup

    input_processor.add(group := RequestGroup(), prompt, params, **options)
    return list(map(core.add, group.specs, group.matchers))


def summary(values):
    return f"{statistics.median(values):.1f} ({min(values):.1f}-{max(values):.1f})"


def ratio(numerators, denominators):
    return f"{statistics.median(numerators) / statistics.median(denominators):.2f}x"
