"""Which replica was sent which text. It is a guess at their caches, made without a tokenizer."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

BLOCK_CHARS = 256
MAX_BLOCKS, BLOCKS_PER_REPLICA = 100_000, 4000  # The index holds whichever comes to more.
ADAPTER_CHARS = 2048  # Having an adapter ready counts for as much as having this much text.
PASSAGE_CHARS = 768  # Less new text than this is a question, and takes no room worth counting.
FRESH_REQUESTS = 8


class Block(NamedTuple):
    """A run of a prompt's text, known by a hash."""

    key: bytes  # Covers all the text up to `end`.
    end: int


class Match(NamedTuple):
    """The replicas that were sent the longest prefix of a prompt, and that prefix's length."""

    holders: list[str]
    num_chars: int = 0
    num_chars_below: int = 0  # The length of all the passages that have followed the prefix.


@dataclass(slots=True)
class _Entry:
    """What the index knows of one block."""

    # Each holder's count of requests when it last used the block. The latest holder is last.
    holders: dict[str, int] = field(default_factory=dict)
    num_chars_below: int = 0


def blocks_of(text: str, partition: str, adapter: str | None) -> Iterator[Block]:
    """Blocks lengthen with their depth, so that a million characters make only a hundred."""
    digest, start = hashlib.blake2b(digest_size=12), 0
    if adapter:
        digest.update(_encode(adapter))
        yield Block(digest.digest(), start := ADAPTER_CHARS)
    digest.update(_encode(f"\0{partition}\0"))
    at = 0
    while (end := at + max(BLOCK_CHARS, at // 16)) <= len(text):
        digest.update(_encode(text[at:end]))
        yield Block(digest.digest(), start + (at := end))


def passage_after(num_chars: int, blocks: list[Block]) -> int:
    """The length of the text after `num_chars`, less its first block; 0 for a question."""
    ends = [block.end for block in blocks if block.end > num_chars]
    return ends[-1] - ends[0] if ends and ends[-1] - ends[0] >= PASSAGE_CHARS else 0


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class PrefixIndex:
    """An index from blocks of text to the replicas that were sent them."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # Least recently used first.
        self._num_requests: Counter[str] = Counter()

    def match(self, blocks: list[Block], replicas: Collection[str]) -> Match:
        """Finds the longest prefix of `blocks` that any of `replicas` holds.

        Its latest holder counts, and others only while they keep using it. So a prompt that most
        requests share stays on many replicas, and a document that has moved is left to be evicted.
        """
        for key, end in reversed(blocks):
            entry = self._entries.get(key)
            if entry and (holders := [x for x in entry.holders if x in replicas]):
                ages = {x: self._num_requests[x] - entry.holders[x] for x in holders[:-1]}
                fresh = [x for x, age in ages.items() if age < FRESH_REQUESTS]
                return Match([holders[-1], *fresh], end, entry.num_chars_below)
        return Match([])

    def add(self, blocks: list[Block], replica: str) -> int:
        """Records a prompt, and returns the length of the passage that is new to the replica."""
        self._num_requests[replica] += 1
        num_held = self.match(blocks, [replica]).num_chars
        num_new = passage_after(num_held, blocks)
        # Blocks enter last first, so that a document's end is forgotten before its beginning.
        for key, end in reversed(blocks):
            entry = self._entries[key] = self._entries.pop(key, _Entry())
            entry.holders.pop(replica, None)
            entry.holders[replica] = self._num_requests[replica]
            entry.num_chars_below += min(num_new, blocks[-1].end - end)
        while len(self._entries) > max(MAX_BLOCKS, BLOCKS_PER_REPLICA * len(self._num_requests)):
            self._entries.popitem(last=False)
        return num_new

    def forget(self, replica: str) -> None:
        self._num_requests.pop(replica, None)
        for entry in self._entries.values():
            entry.holders.pop(replica, None)
