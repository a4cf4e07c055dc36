"""An HTTP request and its reply, as they travel between an ingress and a replica."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol

from starlette.types import Scope

from sapwood.cluster.balancer import Balancer, Route

SCOPE_KEYS = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "root_path"),
    *("query_string", "headers", "client", "server"),
)


class ReplicaLostError(Exception):
    """A replica died, left or cannot be reached, so its reply will not be finished."""


@dataclass(frozen=True, repr=False)  # Ray's messages can quote a call's arguments.
class HttpRequest:
    """A request's ASGI scope and whole body, in a form that Ray can carry."""

    scope: Scope
    body: bytes

    @classmethod
    def of(cls, scope: Scope, body: bytes) -> "HttpRequest":
        return cls({key: scope[key] for key in SCOPE_KEYS if key in scope}, body)


@dataclass
class ResponseChunk:
    """Part of a reply. The first chunk has the status, the headers and some of the body."""

    body: bytes = b""
    is_last: bool = False
    status: int = 0
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)


class Replicas(Protocol):
    """The replicas as an ingress reaches them: through Serve, or in one process in tests."""

    balancer: Balancer

    def answer(self, call: HttpRequest, route: Route) -> AsyncGenerator[ResponseChunk, None]:
        """Streams a reply from the replica that the router chooses. Closing the stream aborts it.

        Raises `ReplicaLostError` if that replica dies, or `BusyError` if too many requests wait.
        """

    async def broadcast(self, timeout_s: float, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of each replica, and returns the results that come in time."""
