"""Gives each request an id, which its reply and any line about it in the log carry."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

PLAIN_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
ID_IS_ECHOED = "sapwood.id_is_echoed"  # In a scope: a hop nearer the client adds the header.


class RequestIdMiddleware:
    def __init__(self, app: ASGIApp, logs_all: bool) -> None:
        self._app, self._logs_all = app, logs_all

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
        began, status = time.monotonic(), 0

        async def labelled(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, own = message["status"], (b"x-request-id", request_id.encode())
                if ID_IS_ECHOED not in scope:
                    message = {**message, "headers": [*message.get("headers", ()), own]}
            await send(message)

        try:
            return await self._app(scope, receive, labelled)
        except Exception:
            status = 500
            raise
        finally:
            if self._logs_all or status == 500:
                outcome = status or "the client left", time.monotonic() - began
                where = request_id, scope["method"], scope["path"]
                logger.info("request %s: %s %.100r: %s in %.2f s", *where, *outcome)
