"""An HTTP response that runs requests, and aborts them the moment that its client leaves."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from sapwood.core.errors import DeadEndError, EngineError
from sapwood.core.outputs import Update
from sapwood.engine.inputs.group import RequestGroup
from sapwood.server.errors import error_response, json_response
from sapwood.server.fields.bodies import Json
from sapwood.server.monitoring.metrics import RequestMetrics
from sapwood.server.replies.base import Reply
from sapwood.server.replies.disconnects import until_disconnect
from sapwood.server.replies.size_limits import HeldOutput
from sapwood.server.service import Service

MAX_UNREAD_UPDATES = 4096  # A stream that falls further behind is cut off.
# Past either of these, chunks are written in a thread, and not on the event loop.
MAX_INLINE_UPDATES, MAX_INLINE_TOKENS = 256, 8192
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

T = TypeVar("T")


class GenerationResponse(Response):
    """Submits a body's requests to the engine, and sends their reply.

    A background response has a `receipt`. That is sent at once, and the requests run on unread.
    """

    def __init__(
        self,
        service: Service,
        group: RequestGroup,
        reply: Reply,
        *,
        stream: bool,
        receipt: Response | None = None,
    ) -> None:
        super().__init__()
        self._engine, self._output_queue = service.engine, service.output_queue
        self._group, self._reply, self._stream, self._receipt = group, reply, stream, receipt
        self._queue_limit = service.queue_limit
        self._metrics = RequestMetrics(service.metrics, group.specs)
        self._held = HeldOutput(reply.num_prompt_logprobs)
        self._unread: list[Update] = []
        self._arrival: asyncio.Future[None] | None = None  # What the reader is waiting for.
        self._max_unread = MAX_UNREAD_UPDATES + 4 * len(group.specs)
        self._is_overrun = asyncio.Event()
        self._finished: set[int] = set()
        self._num_unended = len(group.specs)  # Choices whose last update has not been read.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop = asyncio.get_running_loop()
        post = partial(self._output_queue.post, self._loop)  # The engine's thread calls this.
        places = self._queue_limit.holding(len(self._group.specs), num_held=1, path=scope["path"])
        try:
            with places as release_place, self._metrics:
                on_update = partial(self._on_update, release_place)
                self._engine.submit(self._group, partial(post, on_update))
                if self._receipt is not None:
                    await self._receipt(scope, receive, send)
                    await self._send_stream(_discard)
                elif self._stream:
                    await until_disconnect(
                        receive, self._send_stream(send), self._is_overrun.wait()
                    )
                else:
                    await until_disconnect(receive, self._send_whole(scope, receive, send))
        finally:
            self._engine.abort(self._group)
            await self._run(self._reply.close)

    def _on_update(self, release_place: Callable[[], None], update: Update) -> None:
        """Queues an update for the sender, on the event loop. A last one frees a queue place."""
        if update.index in self._finished:  # The reply has ended this choice before the engine.
            return
        self._reply.observe(update)
        if update.finish_reason:
            self._finished.add(update.index)
            release_place()
        self._metrics.observe(update)
        self._unread.append(update)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
        elif len(self._unread) > self._max_unread:
            self._is_overrun.set()

    def _next_arrival(self) -> asyncio.Future[None]:
        self._arrival = self._loop.create_future()
        return self._arrival

    def _take_unread(self, *, is_held: bool) -> list[Update]:
        """Takes the waiting updates. An error is raised once those before it have been taken.

        Output that `is_held` until the reply ends counts against the limits on its size.
        """
        updates, self._unread = self._unread, []
        for index, update in enumerate(updates):
            if update.error:
                if not index:
                    raise update.error
                self._unread = updates[index:]
                return updates[:index]
            if is_held:
                self._held.add(update)
            if update.finish_reason:
                self._num_unended -= 1
        return updates

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        outputs = [Update(index) for index in range(len(self._group.specs))]
        try:
            while self._num_unended:
                if not self._unread:
                    await self._next_arrival()
                for update in self._take_unread(is_held=True):
                    outputs[update.index].extend(update)
            response = await asyncio.to_thread(lambda: json_response(self._reply.whole(outputs)))
        except EngineError as error:
            self._engine.abort(self._group)
            response = error_response(scope, self._error_status(error), str(error))
        await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        reply = self._reply

        async def write(make_chunks: Callable[[], Iterable[Json]]) -> None:
            if body := await self._run(lambda: b"".join(map(reply.frame, make_chunks()))):
                await send({"type": "http.response.body", "body": body, "more_body": True})

        headers = [(b"content-type", reply.content_type), *STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while self._num_unended:
                if not self._unread:
                    await self._next_arrival()
                updates = self._take_unread(is_held=reply.keeps_output)
                if len(updates) > MAX_INLINE_UPDATES or self._is_long:
                    body = await asyncio.to_thread(reply.frames, updates)
                else:
                    body = reply.frames(updates)
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            await write(reply.last_chunks)
        except EngineError as error:
            self._engine.abort(self._group)
            status, message = self._error_status(error), str(error)
            await write(lambda: [reply.failure(status, message)])
        await send({"type": "http.response.body", "body": reply.last_frame})

    async def _run(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work) if self._is_long else work()

    @property
    def _is_long(self) -> bool:
        """Whether the reply's work could hold up the event loop, and so needs a thread."""
        return self._reply.is_large or self._held.num_tokens > MAX_INLINE_TOKENS

    def _error_status(self, error: EngineError) -> int:
        if isinstance(error, DeadEndError):
            return 400
        return 500 if self._engine.is_alive else 503


async def _discard(message: Message) -> None:
    pass
