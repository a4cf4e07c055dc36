"""Sends one request, and times its reply."""

import asyncio
import json
import time
from array import array
from dataclasses import dataclass, field

from sapwood.bench.calls import Call
from sapwood.bench.events import Reply, StreamError, error_message, read_event
from sapwood.bench.wire import Address, exchange
from sapwood.core.errors import first_line

MAX_ERROR_BYTES = 1 << 16


@dataclass
class Outcome:
    """What became of one request. Times are readings of `time.perf_counter`."""

    index: int
    due: float
    ended: float = 0.0
    chunk_times: "array[float]" = field(default_factory=lambda: array("d"))
    reply: Reply = field(default_factory=Reply)
    status: int = 0
    failure: str | None = None

    @property
    def ttft(self) -> float:
        return (self.chunk_times[0] if self.chunk_times else self.ended) - self.due

    @property
    def e2e(self) -> float:
        return self.ended - self.due

    @property
    def tpot(self) -> float | None:
        """Time per output token, by the reported count, since a chunk may carry several."""
        num_tokens = (self.reply.output_tokens or 0) / (len(self.reply.choices) or 1)
        return (self.e2e - self.ttft) / (num_tokens - 1) if num_tokens > 1 else None


async def send(address: Address, call: Call, outcome: Outcome, timeout_s: float) -> None:
    stream = _Stream(call.route, outcome)
    try:
        async with asyncio.timeout(timeout_s):
            body = json.dumps(call.body).encode()
            outcome.status = await exchange(address, call.route, body, stream.feed)
        failure = stream.finish()
    except OSError as error:
        failure = stream.failure or describe(error, timeout_s)
    outcome.ended = outcome.ended or time.perf_counter()
    outcome.failure = failure and first_line(address.without_key(failure))


def describe(error: OSError, timeout_s: float) -> str:
    if isinstance(error, TimeoutError) and not error.errno:
        return f"timed out after {timeout_s:g} s"
    return error.strerror or first_line(error)


class _Stream:
    """Reads one reply's server-sent events as they arrive, and times them."""

    def __init__(self, route: str, outcome: Outcome) -> None:
        self.failure: str | None = None
        self._route, self._outcome = route, outcome
        self._pending = b""

    def feed(self, status: int, data: bytes) -> None:
        if status != 200:
            self._pending = (self._pending + data)[:MAX_ERROR_BYTES]
            return
        now = time.perf_counter()
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and not self.failure:
                self._read(line[5:].strip(), now)

    def finish(self) -> str | None:
        """Returns why the request failed, or None if it did not."""
        if (status := self._outcome.status) != 200:
            text = self._pending.decode(errors="replace")
            try:
                return f"HTTP {status}: {error_message(json.loads(text))}"
            except (ValueError, RecursionError):
                return f"HTTP {status}: {text.strip()}"
        self.feed(status, b"\n")
        reasons = {choice.finish_reason for choice in self._outcome.reply.choices.values()}
        if self.failure:
            return self.failure
        if not reasons:
            return "the reply is not a stream of events"
        if None in reasons:
            return "the stream ended without a finish reason"
        return "the server aborted the reply" if reasons & {"abort", "error"} else None

    def _read(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self._outcome.ended = now
        elif data:
            try:
                if read_event(self._outcome.reply, self._route, json.loads(data.decode())):
                    self._outcome.chunk_times.append(now)
            except StreamError as error:
                self.failure = f"error in the stream: {error}"
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                self.failure = "an event in the stream is malformed"
