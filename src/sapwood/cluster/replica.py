"""A whole server without its socket."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import asdict, replace

from starlette.types import Message

from sapwood.cluster.adapters import AdapterSync, SharedSet
from sapwood.cluster.broadcasts import INGRESS_SETTINGS
from sapwood.cluster.calls import HttpRequest, ResponseChunk
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import BusyError, EngineError
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.server.app import create_app
from sapwood.server.errors import unavailable
from sapwood.server.middleware.request_ids import ID_IS_ECHOED
from sapwood.server.service import open_service

logger = logging.getLogger(__name__)

MAX_CHUNK_BYTES = 1 << 20  # Serve's gRPC carries at most 4 MB in a message.


class Replica:
    """Holds one engine, and runs each call as an HTTP server would."""

    rank = 0  # Its `engine` label.

    def __init__(
        self,
        name: str,
        engine: EngineOptions,
        server: ServerOptions,
        cluster: ClusterOptions,
        adapter_changes: SharedSet,
    ) -> None:
        self.settings = {  # For the ingresses.
            "server": asdict(server) | {"api_key": server.api_key or []},
            "cluster": asdict(cluster),
            "model_names": server.served_model_name or [engine.model],
            "min_replicas": cluster.bounds[0],
            "max_load": engine.max_num_seqs + server.max_num_queued_reqs,
            "started_s": time.time(),
        }
        self._stack, self._running = ExitStack(), set[asyncio.Task[None]]()
        server = replace(server, **{x: getattr(ServerOptions, x) for x in INGRESS_SETTINGS})
        self.service = self._stack.enter_context(open_service(engine, server))
        self.service.response_store.owner = name
        self._app, registry = create_app(self.service), self.service.catalog.adapters
        registry = registry if registry and registry.folder else None
        self._adapters = AdapterSync(registry, adapter_changes) if registry else None
        self._catching_up: asyncio.Future[None] | None = None
        if self._adapters:
            self._adapters.catch_up()

    async def answer(
        self, call: HttpRequest, adapter: str | None = None, route: None = None
    ) -> AsyncGenerator[ResponseChunk, None]:
        """Closing the generator is the client's disconnect.

        A replica whose engine has died yields nothing, so that another replica gets the request.
        """
        messages: asyncio.Queue[Message | None] = asyncio.Queue()
        unread, is_gone = [{"type": "http.request", "body": call.body}], asyncio.Event()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await is_gone.wait()
            return {"type": "http.disconnect"}

        async def run() -> None:
            scope = {**call.scope, ID_IS_ECHOED: True}
            try:
                is_lacking = self._adapters and adapter in self._adapters.lacking
                refusal = BusyError(f"the replica cannot load the adapter {adapter!r:.80}")
                app = unavailable(scope, refusal) if is_lacking else self._app
                await app(scope, receive, messages.put)
            except Exception:
                logger.exception("a request failed")
            finally:
                messages.put_nowait(None)

        self._running.add(task := asyncio.create_task(run()))  # The loop's references are weak.
        task.add_done_callback(self._running.discard)
        try:
            chunk = ResponseChunk()
            while message := await messages.get():
                if message["type"] == "http.response.start":
                    chunk.status, chunk.headers = message["status"], message["headers"]
                    continue
                chunk.body += message.get("body", b"")
                chunk.is_last = not message.get("more_body")
                # Each chunk costs a trip through Ray, so those that are waiting go as one.
                is_due = messages.empty() or len(chunk.body) > MAX_CHUNK_BYTES
                if chunk.is_last or (chunk.body and is_due):
                    if chunk.status and not self.service.is_alive:
                        return
                    yield chunk
                    chunk = ResponseChunk()
        finally:
            is_gone.set()

    async def answer_whole(self, call: HttpRequest) -> tuple[int, ResponseChunk] | None:
        if not (chunks := [chunk async for chunk in self.answer(call)]):
            return None
        return self.rank, replace(chunks[0], body=b"".join(x.body for x in chunks))

    async def record_adapter(self, time_ns: int, name: str, source: str | None) -> None:
        if self._adapters:
            await asyncio.to_thread(self._adapters.record, time_ns, name, source)

    async def check_health(self) -> None:
        if not self.service.is_alive:
            raise EngineError(self.service.engine.failure)
        # A replica that was starting or out of reach missed the change. Its health does not wait.
        if self._adapters and (not self._catching_up or self._catching_up.done()):
            self._catching_up = asyncio.create_task(asyncio.to_thread(self._adapters.catch_up))

    def close(self) -> None:
        self._stack.close()
