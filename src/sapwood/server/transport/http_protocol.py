"""Bounds the size of a request's head, and the time that a client may keep a connection waiting.

uvicorn has settings for neither when it parses with httptools, so this extends its protocol.
"""

import asyncio
import resource
import socket
import sys
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, NoReturn

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from sapwood.server.errors import RETRY_AFTER_S, encode, error_body
from sapwood.server.middleware.limits import PATIENCE_S

MAX_URL_BYTES, MAX_HEAD_BYTES, MAX_HEADERS = 8 << 10, 32 << 10, 100
MAX_FRAMING_BYTES = 1 << 20  # A request's head, chunk sizes, chunk extensions and trailers.
MAX_PIPELINED, MAX_CONNECTIONS = 32, 8192
HEAD_S = 10  # From a connection's opening, or from a later request's first byte.
# Many clients read a reply only once they have sent all of the body, even if it was refused.
DISCARD_S, MAX_DISCARDED_BYTES = 10, 64 << 20
FAREWELL_S = 1
MAX_UNSENT_BYTES = 8 << 20
SLICE_BYTES = 16 << 10  # Sizes are checked each time that the parser has had this much.
HEAD_TOO_LARGE = (
    431,
    f"the head is over the limit of {MAX_HEAD_BYTES} bytes or {MAX_HEADERS} fields",
)


class BoundedHttpProtocol(HttpToolsProtocol):
    """One connection. `BodyLimitsMiddleware` bounds the bodies that the application reads."""

    def __init__(
        self, *, waiting: dict["BoundedHttpProtocol", None], max_connections: int, **arguments: Any
    ) -> None:
        """`waiting` is the server's connections that are owed no reply, longest waiting first."""
        super().__init__(**arguments)
        self._waiting, self._max_connections = waiting, max_connections
        self._unanswered: list[RequestResponseCycle] = []
        self._is_in_head = self._is_in_body = self._is_refused = False
        self._num_requests = self._num_fields = self._field_bytes = 0
        self._framing_bytes = self._discarded_bytes = 0
        self._refusal = 400, "the request is not valid HTTP"
        self._phase = "", 0
        self._timer: asyncio.TimerHandle | None = None

    @classmethod
    def factory(cls, max_waiting: int = 0) -> Any:
        """uvicorn's `http` setting, for one server whose queue holds `max_waiting` requests."""
        return partial(cls, waiting={}, max_connections=_count_connections_allowed(max_waiting))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._max_connections:
            if not self._waiting:
                self._refuse(503, "the server has too many connections; try again soon")
                return
            next(iter(self._waiting))._drop()
        self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests.
            cycle.disconnected = True
            cycle.message_event.set()
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        for start in range(0, len(data), SLICE_BYTES):
            piece = data[start : start + SLICE_BYTES]
            if self._is_refused:
                self._discarded_bytes += len(piece)
                continue
            self._framing_bytes += len(piece)
            self._parse(piece)
            if not self._is_in_body and self._framing_bytes > MAX_HEAD_BYTES:
                self._refuse(*HEAD_TOO_LARGE)
            elif self._framing_bytes > MAX_FRAMING_BYTES:
                self._refuse(
                    413, f"the body's chunks have over {MAX_FRAMING_BYTES} bytes of framing"
                )
        if self._discarded_bytes > MAX_DISCARDED_BYTES:
            self._drop()
        self._update_timer()

    def on_message_begin(self) -> None:
        self._num_requests += 1
        if len(self._unanswered) >= MAX_PIPELINED:
            self._stop_parser(429, f"over {MAX_PIPELINED} requests are pipelined")
        self._is_in_head, self._num_fields, self._field_bytes = True, 0, 0
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        self._field_bytes += len(url)
        if self._field_bytes > MAX_URL_BYTES:
            self._stop_parser(414, f"the URL is over the limit of {MAX_URL_BYTES} bytes")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._num_fields += 1
        self._field_bytes += len(name) + len(value)
        if self._num_fields > MAX_HEADERS or self._field_bytes > MAX_HEAD_BYTES:
            self._stop_parser(*HEAD_TOO_LARGE)
        if self._is_in_head:  # Trailers come here too, and must not pass for headers.
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():  # `_parse` reads this head again.
            return
        super().on_headers_complete()
        self._is_in_head, self._is_in_body = False, True
        self._unanswered.append(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._framing_bytes -= len(body)
        if self.cycle.response_complete:
            self._discarded_bytes += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._is_in_body, self._framing_bytes, self._discarded_bytes = False, 0, 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        del self._unanswered[:1]
        super().on_response_complete()
        self._update_timer()

    def shutdown(self) -> None:
        super().shutdown()
        self._limit_farewell()

    def _parse(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:  # Or an error in one of the parser's callbacks.
            self._refuse(*self._refusal)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client and curl offer HTTP/2 in this way, and the parser would skip the body.
            fields = [b"%b: %b" % field for field in self.headers if field[0] != b"upgrade"]
            if len(fields) == len(self.headers):
                self._refuse(405, "this server opens no tunnels")
                return
            line = b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)
            self.parser = httptools.HttpRequestParser(self)
            self._parse(b"\r\n".join([line, *fields, b"", data[upgrade.args[0] :]]))

    def _stop_parser(self, status: int, message: str) -> NoReturn:
        self._refusal = status, message
        raise ValueError(message)

    def _refuse(self, status: int, message: str) -> None:
        """Takes no more requests, and says why unless that would break into another reply."""
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused = True
        if self._is_in_body and (self.cycle.response_started or len(self._unanswered) > 1):
            self.transport.close()
        elif self._unanswered and not self._is_in_body:
            self.cycle.keep_alive = False
        else:
            for cycle in self._unanswered:
                cycle.disconnected = True
                cycle.message_event.set()
            self._unanswered.clear()
            self.transport.write(_response(status, message))
            if self.transport.can_write_eof():  # TLS cannot.
                self.transport.write_eof()  # Closing with data unread could destroy the reply.
            self.flow.resume_reading()
        self._update_timer()

    def _update_timer(self) -> None:
        """Each wait for the client has one deadline, which no further byte puts off."""
        timeout_s: float
        if self._unanswered or self.transport.is_closing():
            self._stop_timer()
            return
        if self._is_refused or self._is_in_body:
            name, timeout_s = "discarding", DISCARD_S
        elif self._is_in_head or self._framing_bytes or not self._num_requests:
            name, timeout_s = "head", HEAD_S
        else:
            name, timeout_s = "idle", self.timeout_keep_alive
        if (phase := (name, self._num_requests - self._is_in_head)) != self._phase:
            self._stop_timer()
            self._phase, self._waiting[self] = phase, None
            self._timer = self.loop.call_later(timeout_s, self._time_out)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer, self._phase = None, ("", 0)
            del self._waiting[self]

    def _time_out(self) -> None:
        if self._is_in_head and not self._is_refused and not self.transport.is_closing():
            self.transport.write(_response(408, f"the head took over {HEAD_S} s to arrive"))
        self._stop_timer()
        self.transport.close()

    def _drop(self) -> None:
        self._stop_timer()
        self.connections.discard(self)
        self.transport.close()
        self._limit_farewell()

    def _limit_farewell(self) -> None:
        """Closing TLS waits 30 s for the client to close too, which an idle one never does."""
        if self.scheme == "https" and self.transport.is_closing():
            self.loop.call_later(FAREWELL_S, self.transport.abort)


def _response(status: int, message: str) -> bytes:
    body = encode(error_body(status, message))
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        *("content-type: application/json", f"content-length: {len(body)}", "connection: close"),
        *[f"retry-after: {RETRY_AFTER_S}"] * (status == HTTPStatus.SERVICE_UNAVAILABLE),
    ]
    return "\r\n".join([*lines, "", ""]).encode() + body


class RelayHttpProtocol(BoundedHttpProtocol):
    """For a stream that cannot be slowed, as a replica's: drops a client that is far behind."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(MAX_UNSENT_BYTES)
        if sys.platform == "linux":  # The kernel drops one that takes nothing at all.
            option = socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * PATIENCE_S
            transport.get_extra_info("socket").setsockopt(*option)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.cycle and self.cycle.chunked_encoding:
            self.transport.abort()


def _count_connections_allowed(max_waiting: int) -> int:
    """Raises the limit on open files if it can, and leaves a quarter of them for other uses."""
    wanted = max(MAX_CONNECTIONS, 2 * max_waiting)
    soft, hard = (
        4 * wanted if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < (raised := min(4 * wanted, hard)):
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (raised, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            soft = raised
    return min(wanted, soft * 3 // 4)
