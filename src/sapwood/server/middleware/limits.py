"""Bounds what one client can make the server hold: a place in the queue, a body, and a reply."""

import asyncio
from contextlib import nullcontext, suppress

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.core.errors import BusyError, RequestError
from sapwood.core.json_limits import check_json
from sapwood.server.errors import error_response, unavailable
from sapwood.server.middleware.auth import OPEN_PATHS
from sapwood.server.middleware.queue_limit import QueueLimit

MAX_BODY_BYTES, MAX_HELD_BYTES = 16 << 20, 512 << 20
PATIENCE_S = 60  # For a whole body to arrive, and for each piece of a reply to be taken.
PIECE_BYTES = 1 << 18


class _ClientLeftError(Exception):
    pass


class BodyLimitsMiddleware:
    """Takes a place in the queue, reads the body within its limits, and drops a slow reader."""

    def __init__(self, app: ASGIApp, queue_limit: QueueLimit) -> None:
        self._app, self._queue_limit = app, queue_limit
        self._num_held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["path"] in OPEN_PATHS:  # These need no key, so no body is read for them.
            return await self._app(scope, _replaying(b"", receive), send)
        is_work = scope["method"] in ("POST", "PUT") and not scope["path"].endswith("/cancel")
        body = bytearray()
        try:
            with (
                self._queue_limit.holding(1) if is_work else nullcontext(),
                suppress(_ClientLeftError),
            ):
                await self._read(receive, body)
                await self._app(scope, _replaying(bytes(body), receive), _impatient(send))
        except BusyError as error:
            await unavailable(scope, error)(scope, receive, send)
        except HTTPException as error:
            await error_response(scope, error.status_code, error.detail)(scope, receive, send)
        finally:
            self._num_held_bytes -= len(body)
        return None

    async def _read(self, receive: Receive, body: bytearray) -> None:
        message: Message = {"more_body": True}
        try:
            async with asyncio.timeout(PATIENCE_S):
                while message.get("more_body"):
                    if (message := await receive())["type"] == "http.disconnect":
                        raise _ClientLeftError
                    self._add(body, message.get("body", b""))
        except TimeoutError:
            raise HTTPException(408, f"the body took over {PATIENCE_S} s to arrive") from None
        try:
            if len(body) > PIECE_BYTES:
                await asyncio.to_thread(check_json, body, "the body")
            else:
                check_json(body, "the body")
        except RequestError as error:
            raise HTTPException(400, str(error)) from None

    def _add(self, body: bytearray, piece: bytes) -> None:
        body += piece
        self._num_held_bytes += len(piece)
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES} bytes")
        if piece and self._num_held_bytes > MAX_HELD_BYTES:
            raise BusyError("the server holds too many large requests; try again soon")


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


def _impatient(send: Send) -> Send:
    """Sends a reply in pieces, each with a deadline: uvicorn would buffer it all for ever."""

    async def send_in_pieces(message: Message) -> None:
        body, first = message.get("body", b""), 0
        try:
            while len(body) - first > PIECE_BYTES:
                piece = body[first : (first := first + PIECE_BYTES)]
                async with asyncio.timeout(PATIENCE_S):
                    await send({**message, "body": piece, "more_body": True})
            async with asyncio.timeout(PATIENCE_S):
                await send({**message, "body": body[first:]} if first else message)
        except TimeoutError:
            raise _ClientLeftError from None

    return send_in_pieces
