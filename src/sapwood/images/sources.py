"""Gets an image's bytes: from a data URL, or from a host that the server's owner has allowed."""

import binascii
import socket
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urljoin, urlsplit

from sapwood.core.errors import RequestError, first_line

MAX_BYTES = 12_000_000
MAX_REDIRECTS, MAX_URL_CHARS = 5, 1 << 16
FETCH_S = 10
# For all of a request's images together.
MAX_TOTAL_BYTES, MAX_TOTAL_PIXELS, TOTAL_FETCH_S = 48_000_000, 1 << 28, 20


class ImageBudget:
    """What one request's images may still take, together."""

    def __init__(self) -> None:
        self.deadline = time.monotonic() + TOTAL_FETCH_S
        self._num_bytes = self._num_pixels = 0

    def spend(self, num_bytes: int, num_pixels: int) -> None:
        self._num_bytes += num_bytes
        self._num_pixels += num_pixels
        if self._num_bytes > MAX_TOTAL_BYTES or self._num_pixels > MAX_TOTAL_PIXELS:
            limits = f"{MAX_TOTAL_BYTES:,} bytes and {MAX_TOTAL_PIXELS:,} pixels"
            raise RequestError(f"the images together are over the limit of {limits}", "messages")


def read_url(url: str, hosts: Collection[str], budget: ImageBudget) -> bytes:
    if url[:5].lower() != "data:":
        return _fetch_in_time(url, {host.lower() for host in hosts}, budget)
    head, _, text = url.partition(",")
    if len(text) * 3 // 4 > MAX_BYTES:
        raise refusal(f"has {len(text) * 3 // 4:,} bytes; the limit is {MAX_BYTES:,}")
    try:
        if head.lower().endswith(";base64"):
            return binascii.a2b_base64(text + "==")
    except ValueError:
        pass
    raise refusal("has a data URL that is not in base64")


def refusal(problem: str) -> RequestError:
    return RequestError(f"an image {problem}", "messages")


def _fetch_in_time(url: str, hosts: set[str], budget: ImageBudget) -> bytes:
    """Fetches in another thread, because nothing can interrupt the look-up of a host's name."""
    deadline, result = min(budget.deadline, time.monotonic() + FETCH_S), Future[bytes]()

    def run() -> None:
        try:
            result.set_result(_fetch(url, hosts, deadline))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return result.result(deadline - time.monotonic())
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(error, TimeoutError) or time.monotonic() >= deadline:
            limits = f"{FETCH_S} s, and {TOTAL_FETCH_S} s for all of a request's"
            raise refusal(f"took too long to fetch; the limit is {limits}") from None
        is_ours = isinstance(error, RequestError)
        raise refusal(
            str(error) if is_ours else f"cannot be fetched: {first_line(error)}"
        ) from None


def _fetch(url: str, hosts: set[str], deadline: float) -> bytes:
    """Follows each redirect itself, so that it checks each host."""
    for _ in range(MAX_REDIRECTS + 1):
        if len(url) > MAX_URL_CHARS:
            raise RequestError(f"has a URL of over {MAX_URL_CHARS:,} characters")
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise RequestError("must be a data URL, or an http or https one")
        if parts.hostname not in hosts:
            raise RequestError(
                f"is at {parts.hostname!r:.100}, which --allowed-media-domains does not name; "
                "send it as a data URL"
            )
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        with closing(kind(parts.hostname, parts.port, timeout=_time_left(deadline))) as connection:
            connection.connect()
            # A socket's timeout is for each read, so a host that drips bytes would never meet it.
            watchdog = threading.Timer(_time_left(deadline), _cut_off, [connection.sock])
            watchdog.start()
            try:
                target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
                connection.request("GET", target, headers={"User-Agent": "sapwood"})
                with connection.getresponse() as response:
                    if response.status not in (301, 302, 303, 307, 308):
                        return _read_body(response, deadline)
                    url = urljoin(url, response.getheader("Location", ""))
            finally:
                watchdog.cancel()
    raise RequestError(f"is behind more than {MAX_REDIRECTS} redirects")


def _read_body(response: HTTPResponse, deadline: float) -> bytes:
    if response.status != 200:
        raise RequestError(f"cannot be fetched: its host answered {response.status}")
    data = bytearray()
    while len(data) + (response.length or 0) <= MAX_BYTES:
        piece = response.read1(1 << 16)
        _time_left(deadline)  # A connection that the watchdog has cut looks as if it had ended.
        if not piece:
            return bytes(data)
        data += piece
    raise RequestError(f"has more bytes than the limit of {MAX_BYTES:,}")


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _cut_off(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
