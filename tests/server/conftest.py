import socket
import threading

import openai
import pytest

from sapwood.chat.template import ChatTemplate
from sapwood.core.options import EngineOptions
from sapwood.engine.engine import Engine
from sapwood.engine.loading import load
from sapwood.server.app import create_server
from sapwood.server.service import Service


class Running:
    """A real server on loopback, in this process so that tests can see its engine."""

    def __init__(self, model):
        intake, stepper = load(
            EngineOptions(str(model), device="cpu", kv_cache_memory_bytes="200M")
        )
        self.engine = Engine(intake, stepper)
        service = Service(self.engine, ChatTemplate(intake.tokenizer), str(model), ["m", "alias"])
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key="none", max_retries=0, timeout=120
        )
        self._server = create_server(service)
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self._server.should_exit = True
        self._thread.join()
        self.engine.close()


@pytest.fixture(scope="module")
def server(smollm):
    with Running(smollm) as running:
        yield running


@pytest.fixture
def tiny_server(tiny):
    with Running(tiny) as running:
        yield running
