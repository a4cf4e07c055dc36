"""Keeps finished requests' state from eviction for a while, at their clients' wish."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from sapwood.cache.tree import Attachment, Node

MAX_SHARE = 0.5  # Of the pool's pages, for all owners together.
MAX_PINS = 1024


@dataclass(eq=False)
class Pin:
    """A hold on whole pages, and on the rows and snapshots that hits at their end need."""

    owner: str
    expiry: float  # By `time.monotonic`.
    path: Sequence[Node]
    attachments: Sequence[Attachment]


@dataclass
class _Account:
    """One owner's pins, and how many pages they hold."""

    pins: list[Pin] = field(default_factory=list)  # Oldest first.
    num_pages: int = 0


class Pins:
    """Counts each owner's pages, and says which pin must end. The cache does the holding.

    The owner with the most pages always gives way first. So an owner that has less than an equal
    part of the share loses nothing to another's hints.
    """

    def __init__(self, num_pages: int) -> None:
        self._max_pages = int(num_pages * MAX_SHARE)
        self.num_attached_pages = 0
        self.holds = Counter[Node | Attachment]()  # Pins on each. Two owners share no page.
        self._accounts: dict[str, _Account] = {}
        self._next_expiry = math.inf

    def all(self) -> list[Pin]:
        return [pin for account in self._accounts.values() for pin in account.pins]

    def room_for(self, owner: str) -> int:
        """The most pages for a new pin: all that other owners leave, or else an equal part."""
        others = [x.num_pages for name, x in self._accounts.items() if name != owner]
        return max(self._max_pages - sum(others), self._max_pages // (len(others) + 1))

    def add(self, pin: Pin) -> None:
        self._accounts.setdefault(pin.owner, _Account()).pins.append(pin)
        self._next_expiry = min(self._next_expiry, pin.expiry)
        self._count(pin, 1)

    def remove(self, pin: Pin) -> None:
        self._count(pin, -1)
        (pins := self._accounts[pin.owner].pins).remove(pin)
        if not pins:
            del self._accounts[pin.owner]

    def expired(self, now: float) -> list[Pin]:
        """The pins whose time is up, which the caller must remove."""
        if now < self._next_expiry:
            return []
        pins = self.all()
        self._next_expiry = min((x.expiry for x in pins if x.expiry > now), default=math.inf)
        return [x for x in pins if x.expiry <= now]

    def replaced_by(self, new: Pin) -> list[Pin]:
        """The pins of earlier turns of `new`'s conversation, except those that outlast it."""
        account = self._accounts.get(new.owner, _Account())
        return [
            old
            for old in account.pins
            if old is not new
            and old.expiry <= new.expiry
            and old.path[-1] in new.path[len(old.path) - 1 : len(old.path)]
        ]

    def first_to_end(self) -> Pin | None:
        """The oldest pin of the owner that has the most pages."""
        account = max(self._accounts.values(), key=lambda x: x.num_pages, default=None)
        return account.pins[0] if account else None

    def over_limit(self) -> Pin | None:
        """The pin to end, if there are too many pages or too many pins."""
        accounts = self._accounts.values()
        if sum(x.num_pages for x in accounts) > self._max_pages:
            return self.first_to_end()
        if sum(len(x.pins) for x in accounts) > MAX_PINS:
            return max(accounts, key=lambda x: len(x.pins)).pins[0]
        return None

    def _count(self, pin: Pin, change: int) -> None:
        num_nodes = sum(self._is_changed(node, change) for node in pin.path)
        num_attached = sum(len(x.page_ids) for x in pin.attachments if self._is_changed(x, change))
        self.num_attached_pages += change * num_attached
        self._accounts[pin.owner].num_pages += change * (num_nodes + num_attached)

    def _is_changed(self, held: Node | Attachment, change: int) -> bool:
        """Counts a hold, and says whether it is the first to come or the last to go."""
        before = self.holds.pop(held, 0)
        if before + change:
            self.holds[held] = before + change
        return not (before and before + change)
