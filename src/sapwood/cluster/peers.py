"""Keeps the proxies' routers in agreement. No request waits for it."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from sapwood.cluster.balancer import Balancer, Note

PAUSE_S = 0.02  # For each peer, so that a proxy hears at most about 50 reports a second.

CallPeers = Callable[..., Awaitable[list[Any]]]  # Takes a method's name, and its arguments.


class Status(NamedTuple):
    """An ingress's open requests by replica, and its counters."""

    name: str
    loads: Counter[str]
    counts: Counter[tuple[str, str]]


class Peers:
    """Tells the other ingresses what this one has sent where, and hears the same from them."""

    def __init__(self, balancer: Balancer, call: CallPeers) -> None:
        self._name, self._balancer, self._call = uuid.uuid4().hex, balancer, call
        self._loads: dict[str, Counter[str]] = {}
        self._counts = {self._name: balancer.counts}  # Those of peers that have left are kept.

    async def join(self) -> bool:
        """Learns the others' recent choices, and returns whether they have made any."""
        notes = [note for history in await self._call("history") for note in history]
        self._balancer.learn(sorted(notes, key=lambda note: note.time_s))
        return bool(notes)

    async def run(self) -> None:
        while await self._balancer.has_news.wait():
            await asyncio.sleep(PAUSE_S * max(1, len(self._loads)))
            self._balancer.has_news.clear()
            await self.exchange()

    async def exchange(self) -> None:
        statuses = await self._call("hear", self._status(), self._balancer.take_news())
        self._loads.clear()  # A peer that has died has no open requests.
        self._record(*statuses)

    def history(self) -> list[Note]:
        return list(self._balancer.notes)

    def hear(self, status: Status, notes: list[Note]) -> Status:
        self._record(status)
        self._balancer.learn(notes)
        return self._status()

    def counts(self) -> Counter[tuple[str, str]]:
        return sum(self._counts.values(), Counter())

    def _status(self) -> Status:
        return Status(self._name, self._balancer.loads.copy(), self._balancer.counts.copy())

    def _record(self, *statuses: Status) -> None:
        for name, loads, counts in statuses:
            self._loads[name], self._counts[name] = loads, counts
        self._balancer.peer_loads = sum(self._loads.values(), Counter())
