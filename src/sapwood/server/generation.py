"""An HTTP response that runs requests, and aborts them the moment that its client leaves."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from sapwood.core.errors import EngineError
from sapwood.core.outputs import Update
from sapwood.engine.engine import Engine
from sapwood.engine.request import Request
from sapwood.server.errors import encode, error_body, error_response, json_response

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Protocol):
    """A dialect's way of writing updates."""

    def whole(self, outputs: Sequence[Update]) -> Any: ...
    def chunks(self, update: Update) -> Iterable[Any]: ...
    def last_chunks(self) -> Iterable[Any]: ...


class Generation(Response):
    def __init__(
        self, engine: Engine, requests: Sequence[Request], reply: Reply, *, stream: bool
    ) -> None:
        super().__init__()
        self._engine, self._requests, self._reply, self._stream = engine, requests, reply, stream
        self._updates: asyncio.Queue[Update] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def listen(update: Update) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._updates.put_nowait, update)

        self._engine.submit(self._requests, listen)
        answer = self._send_stream(send) if self._stream else self._send_whole(scope, receive, send)
        tasks = [asyncio.create_task(answer), asyncio.create_task(_until_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            self._engine.abort(self._requests)
            for task in tasks:
                task.cancel()

    async def _read_updates(self) -> AsyncIterator[Update]:
        num_running = len(self._requests)
        while num_running:
            update = await self._updates.get()
            if update.error:
                raise EngineError(update.error)
            num_running -= update.finish_reason is not None
            yield update

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        outputs = [Update(index) for index in range(len(self._requests))]
        try:
            async for update in self._read_updates():
                outputs[update.index].extend(update)
            # A long prompt's logprobs take long enough to write that other streams would notice.
            response = await asyncio.to_thread(lambda: json_response(self._reply.whole(outputs)))
        except EngineError as error:
            response = error_response(self._error_status(), str(error))
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        async def write(chunks: Iterable[Any]) -> None:
            if body := b"".join(b"data: %b\n\n" % encode(chunk) for chunk in chunks):
                await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for update in self._read_updates():
                await write(self._reply.chunks(update))
            await write(self._reply.last_chunks())
        except EngineError as error:
            await write([error_body(self._error_status(), str(error))])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _error_status(self) -> int:
        return 500 if self._engine.is_alive else 503


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
