"""A chat server with known delays and faults, which records what it did."""

import asyncio
import json
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from os.path import commonprefix

import uvloop

DECISION = '{"parcel": "P1234", "depot": "east", "express": true}'
TOOL_CALL = {"index": 0, "function": {"name": "track_parcel", "arguments": '{"parcel": "P1234"}'}}


@dataclass
class Served:
    """Times are readings of `time.perf_counter`, and a token of the prompt is a word."""

    body: dict
    arrived: float
    fault: str | None = None
    slowness: float = 1.0
    first: float = 0.0
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0


@dataclass
class Mock:
    ttft_s: float = 0.0
    tpot_s: float = 0.0
    tokens_per_chunk: int = 1
    slots: int = 10_000
    faults: dict = field(default_factory=dict)  # By position among the measured requests.
    slowness: dict = field(default_factory=dict)  # Likewise: how many times the delays it takes.
    key: str | None = None
    models: tuple = ("base",)  # The others are adapters of the first.
    template_tokens: int = 0
    max_tokens: int = 1 << 30  # It cuts a longer reply short.
    has_usage: bool = True
    has_cache: bool = False
    absorbs_backlog: bool = False  # Delays count from when the kernel had the request.
    served: list = field(default_factory=list)  # Leaves out one-token probes and primers.
    most_in_flight: int = 0

    def __enter__(self):
        self._prompts, self._in_flight, ready = [], 0, threading.Event()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(ready)))
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._slots = asyncio.Semaphore(self.slots)
        server = await asyncio.start_server(self._handle, "127.0.0.1", 0, backlog=2048)
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        ready.set()
        await self._stop.wait()
        server.close()

    async def _handle(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            data = await reader.readexactly(int(headers.get("Content-Length", 0)))
            if first.startswith("GET /v1/models "):
                base, *adapters = self.models
                cards = [*({"id": x, "parent": base} for x in adapters), {"id": base}]
                _answer(writer, 200, {"data": cards})
            elif self.key and headers.get("Authorization") != f"Bearer {self.key}":
                _answer(writer, 401, {"error": f"{headers.get('Authorization')} is wrong"})
            elif (body := json.loads(data))["model"] not in self.models:
                _answer(writer, 404, {"error": {"message": "no such model"}})
            else:
                await self._generate(body, reader, writer)
        writer.close()

    async def _generate(self, body, reader, writer):
        served = Served(body, time.perf_counter())
        if body["max_tokens"] > 1:
            served.fault = self.faults.get(len(self.served))
            served.slowness = self.slowness.get(len(self.served), 1.0)
            self.served.append(served)
        words = [body["model"], *" ".join(x["content"] for x in body["messages"]).split()]
        served.prompt_tokens = len(words) + self.template_tokens
        if self.has_cache:
            hits = (commonprefix([words, x]) for x in self._prompts)  # noqa: RUF071
            served.cached_tokens = max(1, max(map(len, hits), default=0)) - 1
            self._prompts.append(words)
        if served.fault == "hang":
            await reader.read()
        elif served.fault and served.fault.startswith("503"):
            _answer(writer, 503, {"error": {"message": served.fault[4:] or "busy"}})
        else:
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
            async with self._slots:
                await self._stream(served, writer)
            self._in_flight -= 1

    async def _stream(self, served, writer):
        def emit(event):
            data = (
                f"data: {event if isinstance(event, str) else json.dumps(event)}\r\n\r\n".encode()
            )
            if not writer.is_closing():
                writer.write(b"%x\r\n%s\r\n" % (len(data), data))

        began, body = time.perf_counter(), served.body
        num_tokens = min(body["max_tokens"], self.max_tokens)
        if self.absorbs_backlog:
            began -= _seconds_since_data(writer)
        writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        emit({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        opening = {"content": DECISION if "response_format" in body else "word"}
        if served.fault == "prose":
            opening = {"content": "Sorry."}
        elif body.get("tool_choice") == "required":
            opening = {"tool_calls": [TOOL_CALL]}
        for index in (*range(0, num_tokens - 1, self.tokens_per_chunk), num_tokens - 1):
            due = began + (self.ttft_s + index * self.tpot_s) * served.slowness
            while (wait_s := due - time.perf_counter()) > 0:
                await asyncio.sleep(max(wait_s, 0.001))
            served.first = served.first or time.perf_counter()
            emit({"choices": [{"delta": {"content": " "} if index else opening}]})
        served.ended = time.perf_counter()
        if served.fault == "drop":
            return
        if served.fault in ("error", "garbage"):
            emit({"error": {"message": "out of memory"}} if served.fault == "error" else "{oops")
        elif served.fault != "unfinished":
            emit({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        if self.has_usage:
            usage = {"prompt_tokens": served.prompt_tokens, "completion_tokens": num_tokens}
            usage["prompt_tokens_details"] = {"cached_tokens": served.cached_tokens}
            emit({"choices": [], "usage": usage})
        emit("[DONE]")
        if not writer.is_closing():
            writer.write(b"0\r\n\r\n")


def _seconds_since_data(writer):
    """Linux's tcpi_last_data_recv. Accepting hundreds at once takes this mock tens of ms."""
    info = writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)
    return struct.unpack_from("I", info, 52)[0] / 1000


def _answer(writer, status, document):
    data = json.dumps(document).encode()
    writer.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data))
