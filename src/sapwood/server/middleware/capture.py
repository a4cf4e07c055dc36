"""Records generation requests as JSON Lines, for `sapwood bench --trace`."""

import hashlib
import json
import logging
import os
import queue
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.core.errors import LoadError

logger = logging.getLogger(__name__)

VERSION = 1
OPENING = b'{"version": %d, ' % VERSION
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
SECRET_FIELDS = ("api_key", "authorization", "authorization_token", "headers", "extra_headers")
MAX_BACKLOG_BYTES = 64 << 20
CLOSE_TIMEOUT_S = 5


class CaptureFile:
    """Appends bodies from a thread of its own. A full or stuck disk ends only the capture."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._fd = _open(path)
        except OSError as error:
            raise LoadError(f"cannot capture to {path}: {error.strerror}") from None
        self._backlog = queue.SimpleQueue[tuple[float, str, bytes] | None]()
        self._bytes_added = self._bytes_taken = 0  # Each counter has one writer, so no lock.
        self._stopped = threading.Lock()  # Taken once, by whoever stops the capture.
        self._thread = threading.Thread(target=self._drain, name="capture", daemon=True)
        self._thread.start()

    def add(self, time_s: float, route: str, body: bytes) -> None:
        if self._bytes_added - self._bytes_taken > MAX_BACKLOG_BYTES:
            self._stop("the disk cannot keep up")
        if not self._stopped.locked():
            self._bytes_added += len(body)
            self._backlog.put((time_s, route, body))

    def close(self) -> None:
        self._backlog.put(None)
        self._thread.join(CLOSE_TIMEOUT_S)

    def _drain(self) -> None:
        try:
            while item := self._backlog.get():
                self._append(_line(*item))
                self._bytes_taken += len(item[2])
        except OSError as error:
            self._stop(error.strerror)
        finally:
            os.close(self._fd)

    def _append(self, line: bytes) -> None:
        num_written = 0
        try:
            while num_written < len(line):
                num_written += os.write(self._fd, line[num_written:])
        except OSError:
            with suppress(OSError):  # Leave whole lines, so that a later server can add to them.
                os.ftruncate(self._fd, os.fstat(self._fd).st_size - num_written)
            raise

    def _stop(self, cause: str | None) -> None:
        if self._stopped.acquire(blocking=False):
            logger.error("stopped capturing to %s: %s", self._path, cause)


class CaptureMiddleware:
    """Sees a body as the application reads it: a request refused before that is left out."""

    def __init__(self, app: ASGIApp, file: CaptureFile) -> None:
        self._app, self._file = app, file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in ROUTES:
            return await self._app(scope, receive, send)
        arrived, pieces = time.time(), []

        async def recorded() -> Message:
            message = await receive()
            if message["type"] == "http.request":
                pieces.append(message.get("body", b""))
                if not message.get("more_body"):
                    self._file.add(arrived, scope["path"], b"".join(pieces))
                    pieces.clear()
            return message

        return await self._app(scope, recorded, send)


@contextmanager
def capturing(path: str | None) -> Iterator[CaptureFile | None]:
    with closing(CaptureFile(path)) if path else nullcontext() as file:
        yield file


def _open(path: str) -> int:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        if stat.S_ISREG((status := os.fstat(fd)).st_mode):
            if not OPENING.startswith(os.pread(fd, len(OPENING), 0)):
                raise LoadError(f"{path} exists, and is not a capture of version {VERSION}")
            os.fchmod(fd, 0o600)
            if status.st_size and os.pread(fd, 1, status.st_size - 1) != b"\n":
                os.write(fd, b"\n")
    except (OSError, LoadError):
        os.close(fd)
        raise
    return fd


def _line(time_s: float, route: str, data: bytes) -> bytes:
    """The line to record for a body, which is empty unless the body is a JSON object."""
    try:
        if not isinstance(body := json.loads(data), dict):
            return b""
        record = {"version": VERSION, "time": round(time_s, 6), "url": route, "body": _public(body)}
        return json.dumps(record).encode() + b"\n"
    except (ValueError, RecursionError):
        return b""


def _public(body: dict[str, Any]) -> dict[str, Any]:
    """A body less its secrets: some clients put keys in it, and remote tools carry their own."""
    kept = {name: value for name, value in body.items() if name not in SECRET_FIELDS}
    for name in ("tools", "mcp_servers"):
        if isinstance(kept.get(name), list):
            kept[name] = [_public(x) if isinstance(x, dict) else x for x in kept[name]]
    if salt := kept.get("cache_salt"):  # The hash of a salt divides the cache as the salt does.
        kept["cache_salt"] = hashlib.sha256(json.dumps(salt).encode()).hexdigest()[:32]
    return kept
