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
    """It died, left or cannot be reached, and its reply will not be finished."""


@dataclass(frozen=True, repr=False)  # Ray's messages can quote a call's arguments.
class HttpRequest:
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
    """Some of a reply. The first has its status and headers, and always some of its body."""

    body: bytes = b""
    is_last: bool = False
    status: int = 0
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)


class Fleet(Protocol):
    def members(self) -> Collection[str]:
        """The replicas that are running."""

    def ask(self, replica: str, call: HttpRequest) -> AsyncGenerator[ResponseChunk, None]:
        """Ends when the replica's work does, which may be after the last piece.

        Raises `ReplicaLostError` if there will be no last piece. Closing it aborts the request.
        """


async def to_the_end(pieces: AsyncIterable[ResponseChunk]) -> AsyncGenerator[ResponseChunk, None]:
    piece = ResponseChunk()
    async for piece in pieces:
        yield piece
    if not piece.is_last:
        raise ReplicaLostError("it stopped answering")


async def ask_whole(
    fleet: Fleet, replica: str, call: HttpRequest, timeout_s: float
) -> ResponseChunk:
    try:
        async with asyncio.timeout(timeout_s), aclosing(fleet.ask(replica, call)) as reply:
            pieces = [piece async for piece in reply]
    except TimeoutError:
        raise ReplicaLostError(f"no answer in {timeout_s:g} s") from None
    return ResponseChunk(
        b"".join(x.body for x in pieces), True, pieces[0].status, pieces[0].headers
    )


async def ask_each(
    fleet: Fleet, replicas: Collection[str], call: HttpRequest, timeout_s: float
) -> dict[str, ResponseChunk]:
    """The replies of those that give one."""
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

    A dead engine says nothing, so that another replica gets the request.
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
        piece = ResponseChunk()
        while message := await messages.get():
            if message["type"] == "http.response.start":
                # The request's id is the gateway's to give.
                piece.headers = [x for x in message["headers"] if x[0] != b"x-request-id"]
                piece.status = message["status"]
                continue
            piece.body += message.get("body", b"")
            piece.is_last = not message.get("more_body")
            # Each piece costs a trip through Ray, so those that are waiting go as one.
            if piece.is_last or (piece.body and messages.empty()):
                if piece.status and not service.is_alive:
                    return
                yield piece
                piece = ResponseChunk()
    finally:
        is_gone.set()
