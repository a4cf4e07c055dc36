"""A real server on loopback, in this process so that tests can see its engine."""

import socket
import threading

import anthropic
import openai

from sapwood.chat.turn import Chat
from sapwood.core.options import EngineOptions
from sapwood.engine.engine import Engine
from sapwood.engine.loading import load
from sapwood.server.app import create_server
from sapwood.server.service import Service


class Running:
    def __init__(self, model, **options):
        fixed = {"device": "cpu", "kv_cache_memory_bytes": "200M"}
        settings = EngineOptions(str(model), **fixed | options)
        self.engine = Engine(*load(settings))
        chat = Chat(self.engine.intake.tokenizer, settings)
        self._service = Service(self.engine, chat, str(model), ["m", "alias"])
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        common = {"api_key": "none", "max_retries": 0, "timeout": 120}
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", **common)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **common)
        self._server = create_server(self._service)
        self._thread = threading.Thread(target=self._server.run, args=([listener],))
        self._thread.start()

    def restyle(self, **options):
        self._service.chat = Chat(self.engine.intake.tokenizer, EngineOptions("m", **options))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.anthropic.close()
        self._server.should_exit = True
        self._thread.join()
        self.engine.close()
