"""An HTTP response that runs requests, and aborts them the moment that its client leaves."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from functools import partial

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from sapwood.core.errors import EngineError
from sapwood.core.outputs import Update
from sapwood.engine.request import Request
from sapwood.server.bodies import Json
from sapwood.server.errors import error_response, json_response
from sapwood.server.reply import Reply
from sapwood.server.service import Service

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Generation(Response):
    """Given a `receipt`, it answers with that at once, and runs on without its client."""

    def __init__(
        self,
        service: Service,
        requests: Sequence[Request],
        reply: Reply,
        *,
        stream: bool,
        receipt: Json | None = None,
    ) -> None:
        super().__init__()
        self._engine, self._mailbox = service.engine, service.mailbox
        self._requests, self._reply, self._stream, self._receipt = requests, reply, stream, receipt
        self._updates: asyncio.Queue[Update] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listener = partial(self._mailbox.post, asyncio.get_running_loop(), self._updates)
        try:
            self._engine.submit(self._requests, listener)
            if self._receipt is not None:
                await json_response(self._receipt)(scope, receive, send)
                await self._send_stream(_discard)
            elif self._stream:
                await _until_disconnect(receive, self._send_stream(send))
            else:
                await _until_disconnect(receive, self._send_whole(scope, receive, send))
        finally:
            self._engine.abort(self._requests)
            self._reply.close()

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
            response = error_response(scope, self._error_status(), str(error))
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        async def write(chunks: Iterable[Json]) -> None:
            if body := b"".join(map(self._reply.frame, chunks)):
                await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for update in self._read_updates():
                await write(self._reply.chunks(update))
            await write(self._reply.last_chunks())
        except EngineError as error:
            await write([self._reply.failure(self._error_status(), str(error))])
        await send({"type": "http.response.body", "body": self._reply.last_frame})

    def _error_status(self) -> int:
        return 500 if self._engine.is_alive else 503


async def _until_disconnect(receive: Receive, work: Coroutine[None, None, None]) -> None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(watch())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            task.result()
    finally:
        for task in tasks:
            task.cancel()


async def _discard(message: Message) -> None:
    pass
