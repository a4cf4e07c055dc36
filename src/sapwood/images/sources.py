"""Gets an image's bytes: from a data URL, or from a host that the server's owner has allowed."""

import binascii
import time
from collections.abc import Collection
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urljoin, urlsplit

from sapwood.core.errors import RequestError, first_line

MAX_BYTES = 12_000_000
MAX_REDIRECTS = 5
FETCH_S = 10


def read_url(url: str, hosts: Collection[str]) -> bytes:
    if url[:5].lower() != "data:":
        try:
            return _fetch(url, {host.lower() for host in hosts})
        except (OSError, HTTPException, ValueError) as error:
            raise refusal(
                str(error)
                if isinstance(error, RequestError)
                else f"cannot be fetched: {first_line(error)}"
            ) from None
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


def _fetch(url: str, hosts: set[str]) -> bytes:
    """Follows each redirect itself, so that it checks each host."""
    deadline = time.monotonic() + FETCH_S
    for _ in range(MAX_REDIRECTS + 1):
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise RequestError("must be a data URL, or an http or https one")
        if parts.hostname not in hosts:
            raise RequestError(
                f"is at {parts.hostname!r:.100}, which --allowed-media-domains does not name; "
                "send it as a data URL"
            )
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        timeout_s = max(0.01, deadline - time.monotonic())
        with closing(kind(parts.hostname, parts.port, timeout=timeout_s)) as connection:
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", target, headers={"User-Agent": "sapwood"})
            response, data = connection.getresponse(), bytearray()
            if response.status in (301, 302, 303, 307, 308):
                url = urljoin(url, response.getheader("Location", ""))
                continue
            if response.status != 200:
                raise RequestError(f"cannot be fetched: its host answered {response.status}")
            while len(data) + (response.length or 0) <= MAX_BYTES:
                if not (piece := response.read1(1 << 16)):
                    return bytes(data)
                if time.monotonic() > deadline:
                    raise RequestError(f"took over {FETCH_S} s to fetch")
                data += piece
            raise RequestError(f"has more bytes than the limit of {MAX_BYTES:,}")
    raise RequestError(f"is behind more than {MAX_REDIRECTS} redirects")
