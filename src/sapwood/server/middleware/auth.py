"""Lets in only requests that bring a key, on every route that is not listed here."""

import hashlib
import hmac
from collections.abc import Sequence
from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from sapwood.server.errors import error_response

OPEN_PATHS = ("/", "/health", "/ping")

# A digest of the API key of the request at hand. It is empty if the server has none.
tenant: ContextVar[str] = ContextVar("tenant", default="")


def own_salt(cache_salt: str | None) -> str | None:
    """Joins the API key to a salt, so that each key has its own partitions of the cache."""
    return f"{tenant.get()} {cache_salt or ''}" if tenant.get() else cache_salt


class AuthMiddleware:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app, self._tenants = app, [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS:
            await self._app(scope, receive, send)
        elif known := self._identify(Headers(scope=scope)):
            token = tenant.set(known)
            try:
                await self._app(scope, receive, send)
            finally:
                tenant.reset(token)
        else:
            how = "send one as Authorization: Bearer KEY, or as x-api-key"
            response = error_response(scope, 401, f"the API key is missing or wrong: {how}")
            response.headers["WWW-Authenticate"] = "Bearer"
            await response(scope, receive, send)

    def _identify(self, headers: Headers) -> str | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            given = _digest(key.strip().encode("latin-1"))
            if any(hmac.compare_digest(given, known) for known in self._tenants):
                return given
        return None


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"sapwood key " + key).hexdigest()
