"""Chooses a replica for each request."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from sapwood.cluster.prefixes import BLOCK_CHARS, Block, PrefixIndex, passage_after
from sapwood.cluster.routing_key import RoutingKey

# How many more requests than the least busy one a replica may have and still be chosen.
MAX_SLACK = 8  # For a replica with a match: one for each block that it saves, up to this.
PLACEMENT_SLACK = 2  # For the replica that has been given the least text.


class Choice(NamedTuple):
    """The replica chosen for a request, and the name of the rule that chose it."""

    replica: str
    reason: str


class RoutingPolicy:
    """Chooses replicas. `loads` maps each one that may be chosen to its open requests."""

    def __init__(self, *, follows_prefixes: bool = True) -> None:
        self.follows_prefixes = follows_prefixes
        self._prefixes = PrefixIndex()
        self._num_chars_given: dict[str, int] = {}
        self._last_turns: Counter[str] = Counter()
        self._num_turns = 0

    def choose(self, routing_key: RoutingKey, loads: Mapping[str, int]) -> Choice:
        if routing_key.owner in loads:
            return Choice(routing_key.owner, "response")
        if not self.follows_prefixes:
            return Choice(min(loads, key=self._last_turns.__getitem__), "round_robin")

        blocks, least = routing_key.blocks, min(loads.values())
        match = self._prefixes.match(blocks, loads)
        has_passage = passage_after(match.num_chars, blocks) > 0
        # Following a common opening, such as a system prompt, would pile documents on one cache.
        is_common_opening = has_passage and match.num_chars_below > match.num_chars
        reason = "new"
        if match.holders and not is_common_opening:
            holder = min(match.holders, key=loads.__getitem__)
            if _has_room(loads[holder], least, min(MAX_SLACK, match.num_chars // BLOCK_CHARS)):
                is_adapter_alone = routing_key.adapter and match.num_chars == blocks[0].end
                return Choice(holder, "adapter" if is_adapter_alone else "prefix")
            reason = "overload"
        elif has_passage:
            roomy = [x for x, load in loads.items() if _has_room(load, least, PLACEMENT_SLACK)]
            return Choice(min(roomy, key=lambda x: (self._given(x), loads[x])), reason)
        return Choice(min(loads, key=lambda x: (loads[x], self._last_turns[x])), reason)

    def note_sent(self, blocks: list[Block], replica: str) -> None:
        """Records a request as it is sent, so that those that arrive together go together."""
        self._num_turns += 1
        self._last_turns[replica] = self._num_turns
        if self.follows_prefixes and blocks:
            num_new = self._prefixes.add(blocks, replica)
            self._num_chars_given[replica] = self._given(replica) + num_new

    def welcome(self, replica: str) -> None:
        """Starts a new replica level with the emptiest, or it would get all the new text."""
        self._num_chars_given.setdefault(replica, min(self._num_chars_given.values(), default=0))

    def forget(self, replica: str) -> None:
        self._prefixes.forget(replica)
        self._num_chars_given.pop(replica, None)
        self._last_turns.pop(replica, None)

    def forget_prefixes(self) -> None:
        self._prefixes = PrefixIndex()
        self._num_chars_given = dict.fromkeys(self._num_chars_given, 0)

    def _given(self, replica: str) -> int:
        return self._num_chars_given.get(replica, 0)


def _has_room(load: int, least: int, slack: int) -> bool:
    """Whether a replica is not overloaded. Slack grows with load, as chance differences do."""
    return load <= least + least // 2 + slack
