"""Just enough HTTP/1.1 to time a stream. General clients cost more per chunk than a fast server."""

import asyncio
import fcntl
import functools
import os
import resource
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast
from urllib.parse import quote, urlsplit

import httptools

from sapwood.core.errors import LoadError

Sink = Callable[[int, bytes], None]  # Takes the status, and each piece of the body.
MAX_OPEN_FILES = 65536


@dataclass(frozen=True)
class Address:
    """Where a server is, and the key to send it."""

    host: str
    port: int
    is_tls: bool
    authority: str
    prefix: str  # The path before /v1.
    key: str | None = field(repr=False)

    @classmethod
    def parse(cls, url: str, key: str | None) -> "Address":
        if "@" in url or "?" in url:  # Not quoted: either may hold a secret.
            raise LoadError("a URL cannot hold a password or a query; use --api-key")
        if key and not (key.isascii() and key.isprintable()):
            raise LoadError("the API key has characters that a header cannot carry")
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            is_tls = parts.scheme == "https"
            port = parts.port or (443 if is_tls else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError
            authority = parts.netloc.encode("idna").decode()
        except ValueError:
            raise LoadError(f"{url!r} is not a URL such as http://127.0.0.1:8000") from None
        prefix = f"{parts.path}/".rsplit("/v1/", 1)[0].rstrip("/")
        return cls(parts.hostname, port, is_tls, authority, quote(prefix, safe="/%:"), key)

    @property
    def url(self) -> str:
        return f"{'https' if self.is_tls else 'http'}://{self.authority}{self.prefix}"

    def without_key(self, text: str) -> str:
        """Removes the API key from a text, since some servers quote it in errors."""
        return text.replace(self.key, "[key]") if self.key else text


def allow_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    with suppress(ValueError, OSError), socket.socket() as spare:
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        # Linux stalls a threaded process for 10 ms or more each time that its table of files
        # doubles. Grow it now, and not in mid-run.
        os.close(fcntl.fcntl(spare, fcntl.F_DUPFD, wanted - 1))


async def exchange(address: Address, route: str, body: bytes | None, sink: Sink) -> int:
    """Sends a POST, or a GET if there is no body, and returns the status once the reply has ended.

    Each request has its own connection: an idle one would hold a thread in some servers.
    """
    head = [
        f"{'GET' if body is None else 'POST'} {address.prefix}{route} HTTP/1.1",
        f"Host: {address.authority}",
        "User-Agent: sapwood-bench",
        "Connection: close",
    ]
    if body is not None:
        head += ["Content-Type: application/json", f"Content-Length: {len(body)}"]
    if address.key:
        head.append(f"Authorization: Bearer {address.key}")
    request = "\r\n".join([*head, "", ""]).encode() + (body or b"")
    tls = _tls() if address.is_tls else None
    transport, response = await asyncio.get_running_loop().create_connection(
        lambda: _Response(request, sink), address.host, address.port, ssl=tls
    )
    try:
        await response.ended.wait()
    finally:
        transport.abort()
    if response.fault:
        raise ConnectionError(response.fault)
    return response.status


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Response(asyncio.Protocol):
    """Parses one HTTP response, and passes its body to a sink."""

    def __init__(self, request: bytes, sink: Sink) -> None:
        self.status = 0
        self.fault: str | None = None
        self.ended = asyncio.Event()
        self._request, self._sink = request, sink
        self._parser = httptools.HttpResponseParser(self)
        self._is_framed = False  # Otherwise only the connection's end marks the body's.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(self._request)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end("the reply is not HTTP")

    def connection_lost(self, exc: Exception | None) -> None:
        is_whole = self.status and not self._is_framed and exc is None
        self._end(None if is_whole else "the connection closed before the reply ended")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._is_framed |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._sink(self.status, data)

    def on_message_complete(self) -> None:
        if self.status >= 200:
            self._end(None)

    def _end(self, fault: str | None) -> None:
        if not self.ended.is_set():
            self.fault = fault
            self.ended.set()
