import math
import shutil
import socket
import subprocess

import pytest
import redis

from sapwood.cache import fetch
from sapwood.engine.scheduling.token_budget import TokenBudget
from tests.support.http import wait_until


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A tiny model computes faster than any store reads, and a busy machine stalls any thread."""
    monkeypatch.setattr(TokenBudget, "seconds_per_token", lambda _: math.inf)
    monkeypatch.setattr(fetch, "MAX_WAIT_S", 30.0)


class RedisServer:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port, self.folder = probe.getsockname()[1], folder
        self.url = f"redis://:secret@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", "secret"]
        self.process = subprocess.Popen(
            ["redis-server", *flags, "--save", ""], cwd=self.folder, stdout=subprocess.DEVNULL
        )
        wait_until(self.is_listening)

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def redis_server(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not installed")
    (server := RedisServer(tmp_path)).start()
    yield server
    server.stop()


@pytest.fixture(params=["folder", "redis"])
def place(request, tmp_path):
    is_folder = request.param == "folder"
    return str(tmp_path / "kv") if is_folder else request.getfixturevalue("redis_server").url
