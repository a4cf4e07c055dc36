"""Carries updates from the engine's thread to the event loop, waking it once for a step's worth."""

import asyncio
from collections import deque

from sapwood.core.outputs import Update
from sapwood.engine.outputs.tracker import Listener


class OutputQueue:
    def __init__(self) -> None:
        self._updates: deque[tuple[Listener, Update]] = deque()
        self._is_awake = False

    def post(self, loop: asyncio.AbstractEventLoop, listener: Listener, update: Update) -> None:
        self._updates.append((listener, update))
        if not self._is_awake and not loop.is_closed():
            self._is_awake = True
            loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_awake = False  # Cleared first, so that an update posted meanwhile is delivered.
        while self._updates:
            listener, update = self._updates.popleft()
            listener(update)
