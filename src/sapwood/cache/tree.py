"""A radix tree whose edges are pages of tokens."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from sapwood.core.batch import SampledToken

Tokens = tuple[int, ...]
_by_tokens = attrgetter("tokens")


@dataclass(eq=False, slots=True)
class Node:
    """A page, and the tokens computed in it. Only a full page has children; a root has no page."""

    parent: "Node | None" = None
    tokens: Tokens = ()
    page_id: int = -1
    num_users: int = 0
    # Sorted, so that whichever shares most with a query is one of its two neighbours.
    children: list["Node"] = field(default_factory=list)
    # The prompt logprobs of its first tokens, and how many of the likeliest tokens each lists.
    scores: tuple[list[SampledToken | None], int] | None = None
    key: bytes = b""  # Its name in the tiers, once one needs it.
    stamps: dict[str, float] = field(default_factory=dict)  # For each tier that has been given it.

    def offer_scores(self, scores: tuple[list[SampledToken | None], int] | None) -> None:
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
        child = Node(self, tokens, page_id)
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
