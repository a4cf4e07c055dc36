"""A radix tree whose edges are pages of tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from sapwood.core.batch import SampledToken

Tokens = tuple[int, ...]
_by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True, kw_only=True)
class Page:
    """A page of the device, as the tiers know it."""

    page_id: int = -1
    key: bytes = b""  # Its name in the tiers, once one needs it.
    stamps: dict[str, float] = field(default_factory=dict)  # By the name of each tier that has it.


@dataclass(eq=False, slots=True)
class Attachment:
    """Pages that a node may own besides its own: a row of window pages, or a recurrent state."""

    page_ids: list[int]
    position: int = 0  # A recurrent state covers the tokens before this position.
    worth: float = 0.0  # A row's, once a checkpoint needs it. `Attachments` gives the unit.
    num_users: int = 1
    node: "Node | None" = None
    tail: Tokens | None = None  # A snapshot's tokens after its node's.
    stored: list[Page] = field(default_factory=list)  # Its pages, once the tiers know them.

    def detach(self) -> None:
        if self.node and self.tail is None:
            self.node.row = None
        elif self.node and self.node.snapshots and self.tail is not None:
            del self.node.snapshots[self.tail]
        self.node = None


@dataclass(eq=False, slots=True)
class Node(Page):
    """A full-attention page, and its tokens. Only a whole page has children; a root has no page."""

    parent: "Node | None" = None
    tokens: Tokens = ()
    num_users: int = 0
    # Sorted, so that whichever shares most with a query is one of its two neighbours.
    children: list["Node"] = field(default_factory=list)
    # The prompt logprobs of its first tokens, and how many of the likeliest tokens each lists.
    scores: tuple[list[SampledToken | None], int] | None = None
    row: Attachment | None = None  # The window groups' pages for the same tokens.
    snapshots: dict[Tokens, Attachment] | None = None  # By their tails.

    def add_snapshot(self, tail: Tokens, state: Attachment) -> None:
        state.node, state.tail = self, tail
        self.snapshots = {**(self.snapshots or {}), tail: state}

    def attachments(self) -> list[Attachment]:
        return [x for x in (self.row, *(self.snapshots or {}).values()) if x]

    def offer_scores(self, scores: tuple[list[SampledToken | None], int] | None) -> None:
        """Keeps these prompt logprobs if they are more than the node has."""
        own = self.scores
        if scores and (own is None or (len(scores[0]), scores[1]) > (len(own[0]), own[1])):
            self.scores = scores

    def closest_child(self, tokens: Tokens) -> tuple["Node | None", int]:
        """The child that shares the longest beginning with `tokens`, and that length."""
        at = bisect_left(self.children, tokens, key=_by_tokens)
        if at < len(self.children) and self.children[at].tokens == tokens:
            return self.children[at], len(tokens)
        best, most = None, 0
        for child in self.children[max(0, at - 1) : at + 1]:
            if (shared := _shared_length(child.tokens, tokens)) > most:
                best, most = child, shared
        return best, most

    def add_child(self, tokens: Tokens, page_id: int) -> "Node":
        child = Node(self, tokens, page_id=page_id)
        insort(self.children, child, key=_by_tokens)
        return child

    def detach(self) -> "Node":
        """Takes this leaf out of the tree, and returns its parent."""
        assert self.parent is not None and not self.children
        parent, siblings, self.parent = self.parent, self.parent.children, None
        del siblings[siblings.index(self, bisect_left(siblings, self.tokens, key=_by_tokens))]
        return parent

    def is_covered(self) -> bool:
        """Whether a sibling begins with all of this node's tokens."""
        assert self.parent is not None
        siblings = self.parent.children
        at = bisect_left(siblings, self.tokens, key=_by_tokens)
        return at + 1 < len(siblings) and siblings[at + 1].tokens[: len(self.tokens)] == self.tokens

    def descendants(self) -> Iterator["Node"]:
        stack = list(self.children)
        while stack:
            yield (node := stack.pop())
            stack += node.children


def _shared_length(a: Tokens, b: Tokens) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
