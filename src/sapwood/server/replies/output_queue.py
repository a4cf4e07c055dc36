"""Carries updates from the engine's thread to the event loop, a few in each of the loop's turns."""

import asyncio
import threading
from collections import deque

from sapwood.core.outputs import Update
from sapwood.engine.outputs.tracker import Listener

MAX_UNMERGED = 256  # With this many updates waiting, the event loop is falling behind.
TURN_UPDATES = 16
MAX_TURNS = 32  # A turn delivers at least 1/32 of the backlog, so that it cannot grow for ever.


class OutputQueue:
    """Joins a choice's updates while the event loop is behind, since any chunk costs the same.

    A turn of the loop accepts only one connection, and takes a new request only one stage further.
    With all of a step's updates in one turn, a busy server would keep new clients waiting.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[Listener, Update]] = deque()  # A turn is due unless it is empty.
        self._latest: dict[tuple[Listener, int], Update] = {}  # Each choice's last that waits.
        self._lock = threading.Lock()

    def post(self, loop: asyncio.AbstractEventLoop, listener: Listener, update: Update) -> None:
        key = listener, update.index
        with self._lock:
            earlier = self._latest.get(key) if len(self._waiting) >= MAX_UNMERGED else None
            # An error must follow the text before it, and logprobs take memory until they are read.
            if earlier and not (update.error or update.logprobs):
                earlier.extend(update)
                return
            if not self._waiting:
                if loop.is_closed():
                    return
                loop.call_soon_threadsafe(self._deliver)
            self._waiting.append((listener, update))
            self._latest[key] = update

    def _deliver(self) -> None:
        with self._lock:
            count = min(len(self._waiting), max(TURN_UPDATES, len(self._waiting) // MAX_TURNS))
            turn = [self._waiting.popleft() for _ in range(count)]
            for listener, update in turn:
                if self._latest[key := (listener, update.index)] is update:
                    del self._latest[key]
            if self._waiting:
                asyncio.get_running_loop().call_soon(self._deliver)
        for listener, update in turn:
            listener(update)
