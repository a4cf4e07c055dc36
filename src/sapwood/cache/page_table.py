"""What the cache finds for a sequence, and what it lends to one."""

import sys
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sapwood.cache.tree import Attachment, Node
from sapwood.core.retention_hint import RetentionHint


class CachedTokens(NamedTuple):
    """How much of a prompt's beginning one tier holds."""

    usable: int  # A request would not compute these.
    matched: int  # These have been seen before, though perhaps no checkpoint follows them.


@dataclass(slots=True)
class Hit:
    """A prompt's cached beginning: whole pages to share, then perhaps the start of one to copy.

    With window or recurrent layers a sequence may have to resume before the end of those pages.
    """

    path: list[Node] = field(default_factory=list)
    partial: Node | None = None
    num_matched: int = 0  # Tokens that have full-attention pages.
    num_tokens: int = 0  # Of those, the ones that need not be computed again.
    snapshot: Attachment | None = None  # The recurrent state at `num_tokens`.


@dataclass(slots=True)
class WindowTable:
    """A sequence's window pages, indexed as its full-attention pages are."""

    page_ids: list[list[int]]  # For each group, with -1 behind the window.
    first: int = 0  # The index of rows[0].
    rows: deque[Attachment] = field(default_factory=deque)


@dataclass(slots=True)
class RecurrentStates:
    """A sequence's recurrent states. A step reads `current` and writes the `spare` pages."""

    current: Attachment | None = None  # After the last launch; None stands for zeros.
    spare: list[int] | None = None
    upcoming: Attachment | None = None  # What the chunk that is being launched will write.
    in_flight: deque[Attachment] = field(default_factory=deque)
    confirmed: Attachment | None = None  # After the last step that came back. It is not held.
    planned: dict[int, Attachment] = field(default_factory=dict)  # Snapshots not yet confirmed.


@dataclass(eq=False, slots=True)
class PageTable:
    """A sequence's pages.

    page_ids:  | full pages, perhaps shared | its own partial page | reserved, still empty |
    path:      | their nodes .......................................|
    """

    partition: Hashable
    path: list[Node]
    page_ids: list[int]
    # Ascending positions at which others may part from it: a snapshot or a window is kept there.
    checkpoints: list[int] = field(default_factory=list)
    windows: WindowTable | None = None
    states: RecurrentStates | None = None
    retention: Sequence[RetentionHint] = ()
    max_published: int = sys.maxsize  # Later positions hold more than their tokens would give.
