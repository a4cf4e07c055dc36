"""An HTTP request and its reply, as they travel between the gateway and a replica."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Protocol

from starlette.types import ASGIApp, Message, Scope

from sapwood.server.service import Service

logger = logging.getLogger(__name__)

SCOPE_KEYS = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "root_path"),
    *("query_string", "headers", "client", "server"),
)
_running: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.


class ReplicaLostError(Exception):
    """A replica died, left or cannot be reached, so its reply will not be finished."""


@dataclass(frozen=True, repr=False)  # Ray's messages can quote a call's arguments.
class HttpRequest:
    """A request's ASGI scope and whole body, in a form that Ray can carry."""

    scope: Scope
    body: bytes = b""

    @classmethod
    def of(cls, scope: Scope, body: bytes = b"") -> "HttpRequest":
        return cls({key: scope[key] for key in SCOPE_KEYS if key in scope}, body)

    @classmethod
    def get(cls, path: str) -> "HttpRequest":
        empty: Scope = {"query_string": b"", "headers": [], "client": None, "server": None}
        return cls({"type": "http", "method": "GET", "scheme": "http", "path": path, **empty})


@dataclass
class ResponseChunk:
    """Part of a reply. The first chunk has the status, the headers and some of the body."""

    body: bytes = b""
    is_last: bool = False
    status: int = 0
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)


class Fleet(Protocol):
    """The replicas as the gateway reaches them: through Ray, or in one process in tests."""

    def members(self) -> Collection[str]:
        """The replicas that are running."""

    def ask(self, replica: str, call: HttpRequest) -> AsyncGenerator[ResponseChunk, None]:
        """Streams a reply, and ends when the replica's work does, perhaps after the last chunk.

        Raises `ReplicaLostError` if there will be no last chunk. Closing the stream aborts it.
        """


async def to_the_end(chunks: AsyncIterable[ResponseChunk]) -> AsyncGenerator[ResponseChunk, None]:
    chunk = ResponseChunk()
    async for chunk in chunks:
        yield chunk
    if not chunk.is_last:
        raise ReplicaLostError("it stopped answering")


async def ask_whole(
    fleet: Fleet, replica: str, call: HttpRequest, timeout_s: float
) -> ResponseChunk:
    try:
        async with asyncio.timeout(timeout_s), aclosing(fleet.ask(replica, call)) as reply:
            chunks = [chunk async for chunk in reply]
    except TimeoutError:
        raise ReplicaLostError(f"no answer in {timeout_s:g} s") from None
    return ResponseChunk(
        b"".join(x.body for x in chunks), True, chunks[0].status, chunks[0].headers
    )


async def ask_each(
    fleet: Fleet, replicas: Collection[str], call: HttpRequest, timeout_s: float
) -> dict[str, ResponseChunk]:
    """Sends a request to each replica, and returns the replies of those that answer."""
    replies = {}

    async def ask(replica: str) -> None:
        with suppress(ReplicaLostError):
            replies[replica] = await ask_whole(fleet, replica, call, timeout_s)

    await asyncio.gather(*map(ask, replicas))
    return replies


async def answer(
    app: ASGIApp, call: HttpRequest, service: Service
) -> AsyncGenerator[ResponseChunk, None]:
    """Runs a call as an HTTP server would. Closing the generator is the client's disconnect.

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
        try:
            await app(dict(call.scope), receive, messages.put)
        except Exception:
            logger.exception("a request failed")
        finally:
            messages.put_nowait(None)

    _running.add(task := asyncio.create_task(run()))
    task.add_done_callback(_running.discard)
    try:
        chunk = ResponseChunk()
        while message := await messages.get():
            if message["type"] == "http.response.start":
                # The request's id is the gateway's to give.
                chunk.headers = [x for x in message["headers"] if x[0] != b"x-request-id"]
                chunk.status = message["status"]
                continue
            chunk.body += message.get("body", b"")
            chunk.is_last = not message.get("more_body")
            # Each chunk costs a trip through Ray, so those that are waiting go as one.
            if chunk.is_last or (chunk.body and messages.empty()):
                if chunk.status and not service.is_alive:
                    return
                yield chunk
                chunk = ResponseChunk()
    finally:
        is_gone.set()
