"""Recurrent state: two states that a running sequence alternates between, and snapshots.

The snapshot at position p belongs to the node of the last whole page before p, under the *tail* of
tokens after that page. Siblings that part later in the same page therefore all find it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable

from sapwood.cache.attachments import Attachments
from sapwood.cache.page_table import PageTable, RecurrentStates
from sapwood.cache.sizes import StateSizes
from sapwood.cache.tree import Attachment, Node, Tokens
from sapwood.core.batch import Chunk


def nearest_snapshot(node: Node | None, tail: Tokens, limit: int) -> Attachment | None:
    """The last snapshot at or before position `limit`, along `node`'s path and then `tail`."""
    while node is not None:
        if snapshots := node.snapshots:
            for length in range(len(tail), -1, -1):
                if (found := snapshots.get(tail[:length])) and found.position <= limit:
                    return found
        tail = node.tokens
        node = node.parent
    return None


def tokens_saved(node: Node | None, tail: Tokens, position: int) -> int:
    """The tokens that a snapshot here saves, over resuming from the one before it."""
    previous = nearest_snapshot(node, tail, position - 1)
    return position - (previous.position if previous else 0)


class Snapshots:
    """Chooses the states that each chunk reads and writes, and keeps some as snapshots.

    A backend works in the order given, so a state's pages may be reused once the step that reads
    them has been launched.
    """

    def __init__(
        self,
        sizes: StateSizes,
        attachments: Attachments,
        take_if_free: Callable[[int], list[int] | None],
        copy_page: Callable[[int, int], None],
    ) -> None:
        self._sizes, self._attachments = sizes, attachments
        self._take_if_free, self._copy_page = take_if_free, copy_page

    def prepare(self, table: PageTable, states: RecurrentStates, chunk: Chunk, end: int) -> None:
        """Has the chunk fold in the tokens before `end`, with a snapshot at each checkpoint.

        Until `advance`, preparing the same chunk again gives the same result.
        """
        size, current, checkpoints = self._sizes.state_pages, states.current, table.checkpoints
        folded = current.position if current else 0
        first = bisect_left(checkpoints, max(chunk.start, folded + 1))
        written = []
        for position in checkpoints[first : bisect_right(checkpoints, end)]:
            if position not in states.planned:
                if (pages := self._take_if_free(self._sizes.snapshot_pages)) is None:
                    continue
                states.planned[position] = Attachment(pages, position)
            written.append(states.planned[position])
        if not written or written[-1].position < end:
            assert states.spare is not None
            written.append(Attachment(states.spare, end))
        states.upcoming = written[-1]
        chunk.state_in = current.page_ids[:size] if current else ()
        chunk.num_replayed = chunk.start - folded
        chunk.state_out = [(x.position, x.page_ids[:size]) for x in written]

    def advance(self, states: RecurrentStates) -> None:
        """Once the prepared chunk is launched, the state that it writes is the current one."""
        old, new = states.current, states.upcoming
        assert new is not None
        if new.page_ids is states.spare:
            states.spare = None
        else:  # A snapshot serves as the running state too.
            self._attachments.hold(new)
        if old and states.spare is None and old.num_users == 1 and not (old.node or old.stored):
            states.spare = old.page_ids
        elif old:
            self._attachments.release(old)
        states.current = new
        states.in_flight.append(new)

    def confirm(self, table: PageTable, states: RecurrentStates, end: int) -> None:
        """Keeps the snapshots of the oldest chunk in flight, which is published up to `end`."""
        states.confirmed = done = states.in_flight.popleft()
        for position in [x for x in states.planned if x <= min(end, done.position)]:
            self._attach(table, snapshot := states.planned.pop(position), 1)
            self._attachments.release(snapshot)

    def cancel_planned(self, states: RecurrentStates) -> None:
        while states.planned:
            self._attachments.release(states.planned.popitem()[1])

    def close(self, table: PageTable, states: RecurrentStates) -> None:
        """Keeps the last confirmed state as a snapshot, and lets go of the rest."""
        last, held = states.confirmed, [states.current] if states.current else []
        if states.spare is not None:
            # After a step that was launched ahead, the spare pages still hold the confirmed state.
            is_last = last is not None and last.page_ids is states.spare
            held.append(last if last and is_last else Attachment(states.spare))
        if last and last in held and last.node is None and not last.stored:
            self._attach(table, last, self._sizes.page_tokens)
        self.cancel_planned(states)
        for state in held:
            self._attachments.release(state)

    def _attach(self, table: PageTable, state: Attachment, least_saved: int) -> None:
        """Puts a state in the tree, if it is new there and saves `least_saved` tokens or more."""
        if not table.path:  # Nothing is published: caching is off.
            return
        index, offset = divmod(state.position, self._sizes.page_tokens)
        owner = table.path[index - 1] if index else table.path[0].parent
        tail = table.path[index].tokens[:offset] if offset else ()
        assert owner is not None
        if (
            tail in (owner.snapshots or ())
            or tokens_saved(owner, tail, state.position) < least_saved
        ):
            return
        owner.add_snapshot(tail, state)
        if offset:
            groups = [table.page_ids, *(table.windows.page_ids if table.windows else ())]
            copies = state.page_ids[self._sizes.state_pages :]
            for page_ids, target in zip(groups, copies, strict=True):
                self._copy_page(page_ids[index], target)
