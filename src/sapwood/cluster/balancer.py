"""One ingress's view of the replicas, from which its router chooses. Only its loop uses it."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from sapwood.cluster.policy import RoutingPolicy
from sapwood.cluster.prefixes import Block
from sapwood.cluster.routing_key import RoutingKey

MAX_WAIT_S = 120  # How long a request waits for a replica to load, when none is left.
SUSPENSION_S = 5  # Long enough for Serve's health checks to remove a replica that has failed.
MAX_NOTES = 4096


class Note(NamedTuple):
    """Says that a replica was sent a prompt or, with no replica, that the caches were flushed."""

    time_s: float
    replica: str | None
    blocks: list[Block]


@dataclass(eq=False)
class Route:
    """A request's search for a replica. It goes with the call as far as Serve's router."""

    key: RoutingKey
    is_question: bool = False  # It only asks what would happen, and must sway no later choice.
    replica: str | None = None
    full: set[str] = field(default_factory=set)
    deadline: asyncio.Timeout | None = None

    def expire_in(self, delay_s: float | None) -> None:
        if self.deadline and not self.deadline.expired():
            now_s = asyncio.get_running_loop().time()
            self.deadline.reschedule(None if delay_s is None else now_s + delay_s)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # The replica gets None.


class Balancer:
    """Applies the policy to the replicas that Serve lists, and counts what it sends to each."""

    def __init__(self) -> None:
        self._policy = RoutingPolicy()
        self._members: dict[str, float] = {}  # When each one's suspension ends.
        self._open: set[Route] = set()
        self.settings: Mapping[str, Any] = {}  # Those that the newest replica was started with.
        self.loads, self.peer_loads = Counter[str](), Counter[str]()
        self.counts = Counter[tuple[str, str]]()
        self.notes, self._num_unsent = deque[Note](maxlen=MAX_NOTES), 0
        self.has_news = asyncio.Event()

    def set_members(self, replicas: Mapping[str, Mapping[str, Any]]) -> None:
        """Takes each running replica's name and settings."""
        for replica in self._members.keys() - replicas.keys():
            self._policy.forget(replica)
            for route in self._open:  # It drains, or its machine is lost and closes no socket.
                if route.replica == replica:
                    route.expire_in(self.settings["server"]["shutdown_timeout"])
        for replica in replicas.keys() - self._members.keys():
            self._policy.welcome(replica)
        self._members = {replica: self._members.get(replica, 0) for replica in replicas}
        if replicas:
            self.settings = max(replicas.values(), key=lambda x: x["started_s"])
            self._policy.follows_prefixes = self.settings["cluster"]["routing"] == "prefix"

    def ready(self) -> list[str]:
        now_s = time.monotonic()
        return [replica for replica, until_s in self._members.items() if until_s <= now_s]

    def suspend(self, replica: str | None) -> None:
        if replica in self._members:
            self._members[replica] = time.monotonic() + SUSPENSION_S

    def candidates(self, route: Route) -> dict[str, int]:
        """The open requests of each replica that may have this one and has not refused it."""
        owner = route.key.owner
        replicas = [owner] if owner in self._members else self.ready()
        own, others = self.loads, self.peer_loads
        return {x: own.get(x, 0) + others.get(x, 0) for x in replicas if x not in route.full}

    def choose(self, route: Route) -> str | None:
        """Serve asks again for the same request if a replica dies or leaves before taking it."""
        if route.replica:
            self.suspend(route.replica)
            self.counts["retried", "lost"] += 1
            self.release(route)
            route.expire_in(MAX_WAIT_S)
        if not (loads := self.candidates(route)):
            route.full.clear()
            return None
        replica, reason = self._policy.choose(route.key, loads)
        route.replica = replica
        route.expire_in(None)
        self._open.add(route)
        self.loads[replica] += 1
        self.has_news.set()
        if not route.is_question:
            self.counts["routed", reason] += 1
            # A request that continues a response holds only the end of its prompt.
            self.note(replica, [] if reason == "response" else route.key.blocks)
        return replica

    def release(self, route: Route) -> None:
        if route.replica:
            self._open.remove(route)
            self.loads -= Counter([route.replica])
            route.replica = None
            self.has_news.set()

    def note(self, replica: str | None, blocks: list[Block]) -> None:
        self.learn([note := Note(time.time(), replica, blocks)])
        self.notes.append(note)
        self._num_unsent += 1
        self.has_news.set()

    def take_news(self) -> list[Note]:
        news, self._num_unsent = list(islice(reversed(self.notes), self._num_unsent)), 0
        return news[::-1]

    def learn(self, notes: Iterable[Note]) -> None:
        for _, replica, blocks in notes:
            if replica is None:
                self._policy.forget_prefixes()
            elif replica in self._members:
                self._policy.note_sent(blocks, replica)
