"""A whole server without its socket, which Serve starts, checks and stops."""

import gc
import logging
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing

from ray import serve

from sapwood.cluster.calls import HttpRequest, ResponseChunk, answer
from sapwood.cluster.placement import Placement
from sapwood.core.errors import EngineError
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.server.app import create_app
from sapwood.server.service import open_service


class Replica:
    """The Ray Serve deployment that holds one engine."""

    def __init__(
        self,
        engine: EngineOptions,
        server: ServerOptions,
        placement: Placement,
        environment: dict[str, str],
    ) -> None:
        self._stack, context = ExitStack(), serve.get_replica_context()
        self._name = context.replica_tag
        os.environ.update(environment)
        _log_as(self._name)
        options = placement.fit(engine, context.rank.rank)
        self._service = self._stack.enter_context(open_service(options, server))
        self._app = create_app(self._service)
        gc.freeze()  # What exists now lives for good; scanning it again would stall a step.

    async def answer(self, addressee: str, call: HttpRequest) -> AsyncIterator[ResponseChunk]:
        if addressee != self._name:
            return
        async with aclosing(answer(self._app, call, self._service)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def check_health(self) -> None:
        if not self._service.is_alive:
            raise EngineError(self._service.engine.failure)

    def __del__(self) -> None:
        """Serve calls this once the requests have drained."""
        self._stack.close()


def _log_as(name: str) -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("sapwood")
    layout = f"%(asctime)s %(levelname)s replica {name}: %(message)s"
    handler.setFormatter(logging.Formatter(layout, "%H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
