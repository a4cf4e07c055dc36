"""The prefix cache of a model with window or recurrent layers beside its full-attention ones."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from sapwood.cache.attachments import FULL_WORTH, Attachments
from sapwood.cache.page_table import Hit, PageTable, RecurrentStates
from sapwood.cache.prefix_cache import PrefixCache
from sapwood.cache.retention import Pin
from sapwood.cache.sizes import StateSizes
from sapwood.cache.snapshots import Snapshots, nearest_snapshot, tokens_saved
from sapwood.cache.tree import Attachment, Node, Tokens
from sapwood.cache.windows import Windows, node_at
from sapwood.core.batch import Chunk

# A pin keeps those at the end of the reply, the prompt's last token and the last message's end.
NUM_RETAINED_CHECKPOINTS = 3


class HybridCache(PrefixCache):
    """A `PrefixCache` whose nodes also own window rows and snapshots, from the same pool."""

    follows_steps = True

    def __init__(
        self,
        num_pages: int,
        sizes: StateSizes,
        copy_page: Callable[[int, int], None],
        *,
        enabled: bool = True,
    ) -> None:
        super().__init__(num_pages, sizes.page_tokens, copy_page, enabled=enabled)
        self.sizes, self.max_chunk_tokens = sizes, sizes.chunk_tokens
        self.checkpoint_tokens = sizes.resume_tokens()
        self._attachments = Attachments(self._pool, self._worth, lambda x: self.on_evict(x))
        self._windows = Windows(sizes, self._attachments, self._take_pages)
        self._snapshots = Snapshots(sizes, self._attachments, self._take_if_free, copy_page)
        self._tables: dict[PageTable, None] = {}

    @property
    def num_available(self) -> int:
        return super().num_available + self._attachments.num_idle_pages

    def match(
        self, partition: Hashable, tokens: Sequence[int], limit: int, hit: Hit | None = None
    ) -> Hit:
        hit = self._match_pages(partition, tokens, limit, hit)
        if not self.sizes.state_pages:
            hit.num_tokens = self._windows.longest_hit(hit, hit.num_matched)
            return hit
        node = hit.path[-1] if hit.path else self._roots.get(partition)
        start = len(hit.path) * self.page_tokens
        tail = tuple(tokens[start : min(limit, start + self.page_tokens)])
        while (found := nearest_snapshot(node, tail, limit)) and self.sizes.row_pages:
            limit = self._windows.longest_hit(hit, found.position, has_last_page=True)
            if limit == found.position:
                break
        hit.snapshot, hit.num_tokens = found, found.position if found else 0
        return hit

    def has_room(self, hit: Hit, num_tokens: int, spare: int = 0) -> bool:
        """The room must also cover the rows and states that running sequences have yet to take."""
        spare = spare * (1 + self.sizes.row_pages) + sum(map(self._num_promised, self._tables))
        path = hit.path[: hit.num_tokens // self.page_tokens]
        return self._has_room_after(path, num_tokens, spare + self.sizes.extra_pages(num_tokens))

    def acquire(
        self, partition: Hashable, hit: Hit, num_tokens: int, spare: int
    ) -> PageTable | None:
        if not self._make_room(hit, num_tokens, spare):
            return None
        index, offset = divmod(hit.num_tokens, self.page_tokens)
        table = self._share(partition, hit.path[:index])
        self._tables[table] = None
        if self.sizes.row_pages:
            table.windows = self._windows.open(table.path, hit.num_tokens)
        if self.sizes.state_pages:
            table.states = RecurrentStates(hit.snapshot)
            if hit.snapshot:
                self._attachments.hold(hit.snapshot)
        if offset:
            own, *row = self._copy_pages(self._last_pages(hit))
            table.page_ids.append(own)
            if table.windows:
                self._windows.append(table.windows, Attachment(row))
        self.grow(table, num_tokens, hit.num_tokens)
        return table

    def grow(self, table: PageTable, num_tokens: int, start: int = 0) -> bool:
        chunk_end = min(num_tokens, start + self.max_chunk_tokens)
        num_new = max(0, self._num_pages_for(num_tokens) - len(table.page_ids))
        if table.windows:
            num_new += self._windows.num_missing(table.windows, chunk_end)
        if table.states and table.states.spare is None:
            num_new += self.sizes.snapshot_pages
        if num_new > self.num_available:
            for other in self._tables:  # A snapshot never causes a preemption.
                if other.states:
                    self._snapshots.cancel_planned(other.states)
            if not self._make_available(num_new):
                return False
        if table.windows:
            self._windows.grow(table.windows, chunk_end)
        if table.states and table.states.spare is None:
            table.states.spare = self._take_pages(self.sizes.snapshot_pages)
        return super().grow(table, num_tokens)

    def grow_for_draft(self, table: PageTable, num_tokens: int, start: int, length: int) -> bool:
        # One pending place is left for a token that may be sampled again.
        is_short = not table.states or length < self.sizes.max_pending
        fits = is_short and num_tokens - start <= self.max_chunk_tokens
        return fits and self.grow(table, num_tokens, start)

    def prepare(self, table: PageTable, chunk: Chunk, settled: int) -> None:
        if table.windows:
            chunk.window_page_ids = table.windows.page_ids
        if table.states:
            self._snapshots.prepare(table, table.states, chunk, settled)

    def advance(self, table: PageTable) -> None:
        if table.states:
            self._snapshots.advance(table.states)

    def publish(self, table: PageTable, tokens: Sequence[int], num_computed: int) -> None:
        first_new = len(table.path) - self._ends_in_partial_page(table)
        super().publish(table, tokens, num_computed)
        if table.windows:
            self._windows.publish(table.windows, table.path, first_new)
        if table.states:
            self._snapshots.confirm(table, table.states, num_computed)
        if table.windows:
            # The last token may be computed again, and the last snapshot precedes pending tokens.
            earliest = max(0, num_computed - max(1, self.sizes.max_pending))
            first = self.sizes.rows_to_keep(earliest).start
            self._windows.slide(table.windows, table.checkpoints, first)

    def release(self, table: PageTable) -> None:
        """Gives up a sequence's pages. Its end becomes its last checkpoint."""
        del self._tables[table]
        path, checkpoints = table.path, table.checkpoints
        end = path and (len(path) - 1) * self.page_tokens + len(path[-1].tokens)
        if table.states:
            self._snapshots.close(table, table.states)
            end = table.states.confirmed.position if table.states.confirmed else 0
        table.checkpoints = sorted({*checkpoints, end} if end else checkpoints)
        if table.windows:
            self._windows.slide(table.windows, table.checkpoints, len(table.page_ids))
        for entry in self.kept(table):
            self._attachments.touch(entry)
        super().release(table)

    def kept(self, table: PageTable) -> list[Attachment]:
        return self._kept_at(table, table.checkpoints)

    def restore_checkpoint(
        self,
        partition: Hashable,
        tokens: Sequence[int],
        position: int,
        write: Callable[[Sequence[int]], None],
    ) -> list[Attachment] | None:
        """Takes in the whole rows, and then the snapshot, that a hit at `position` needs.

        `write` fills their pages. None if the pages before them have gone, or there is no room.
        """
        sizes, (index, offset) = self.sizes, divmod(position, self.page_tokens)
        path = self._match_pages(partition, tokens, position - offset, None).path
        nodes = path[sizes.rows_before(position).start :] if sizes.row_pages else []
        num_pages = len(nodes) * sizes.row_pages + sizes.snapshot_pages
        if not 0 < index == len(path) or not self._has_room_after(
            path, position - offset, num_pages
        ):
            return None
        table = self._share(partition, path)
        entries = [Attachment(self._take_pages(sizes.row_pages), worth=FULL_WORTH) for _ in nodes]
        if sizes.state_pages:
            entries.append(Attachment(self._take_pages(sizes.snapshot_pages), position))
        write([page_id for entry in entries for page_id in entry.page_ids])
        for node, row in zip(nodes, entries, strict=False):
            if node.row is None:
                row.node, node.row = node, row
        tail: Tokens = tuple(tokens[position - offset : position])
        if sizes.state_pages and tail not in (path[-1].snapshots or ()):
            path[-1].add_snapshot(tail, entries[-1])
        for entry in entries:
            self._attachments.release(entry)
        self._release_pages(table)
        return [entry for entry in entries if entry.node]

    def clear(self) -> None:
        self._end_pins(self._pins.all())
        while self._attachments.evict_below(None):
            pass
        super().clear()

    def _other_pages(self, tables: Sequence[PageTable], nodes: Iterable[Node]) -> list[int]:
        users, spares = Counter(x for pin in self._pins.all() for x in pin.attachments), []
        assert set(tables) == set(self._tables)
        for table in tables:
            users.update(table.windows.rows if table.windows else ())
            if states := table.states:
                users.update(x for x in (states.current, *states.planned.values()) if x)
                spares += states.spare or []
        owners = {x: node for node in (*nodes, *self._roots.values()) for x in node.attachments()}
        entries, idle = {*users, *owners}, self._attachments.idle
        assert all(x.num_users == users[x] and x.node is owners.get(x) for x in entries)
        assert set(idle) == {x for x in owners if not x.num_users}
        assert self._attachments.num_idle_pages == sum(len(x.page_ids) for x in idle)
        return spares + [page_id for entry in entries for page_id in entry.page_ids]

    def _kept_at(self, table: PageTable, checkpoints: Sequence[int]) -> list[Attachment]:
        entries = list(self._windows.kept_rows(table, checkpoints))
        for position in checkpoints if table.states and table.path else ():
            index, offset = divmod(position, self.page_tokens)
            if index <= len(table.path):
                owner = table.path[index - 1] if index else table.path[0].parent
                last = table.path[index].tokens if index < len(table.path) else ()
                snapshots = (owner and owner.snapshots) or {}
                entries += [x for x in [snapshots.get(last[:offset])] if x]
        return entries

    def _to_retain(
        self, table: PageTable, whole: list[Node], num_tokens: int, max_pages: int
    ) -> tuple[list[Node], list[Attachment]]:
        """The last few checkpoints if they fit, or else the last one that does."""
        checkpoints = [x for x in table.checkpoints if x <= num_tokens]
        for chosen in (checkpoints[-NUM_RETAINED_CHECKPOINTS:], *([x] for x in checkpoints[::-1])):
            path = whole[: self._num_pages_for(max(chosen, default=0))]
            nodes = set(path)
            entries = [x for x in self._kept_at(table, chosen) if x.node in nodes]
            if entries and len(path) + sum(len(x.page_ids) for x in entries) <= max_pages:
                return path, entries
        return [], []

    def _begin_pin(self, pin: Pin) -> None:
        super()._begin_pin(pin)
        for entry in pin.attachments:
            entry.worth = entry.worth or FULL_WORTH  # Or the pin's end would drop a hit's row.
            self._attachments.hold(entry)

    def _end_pins(self, pins: Iterable[Pin]) -> None:
        for pin in pins:
            for entry in pin.attachments:
                self._attachments.release(entry)
            super()._end_pins([pin])

    def _let_go(self, path: Sequence[Node]) -> None:
        self._idle_rank = self._attachments.rank_of_full_page()
        super()._let_go(path)

    def _last_pages(self, hit: Hit) -> list[int]:
        """Each paged group's page that a hit ends inside."""
        if hit.snapshot:
            return hit.snapshot.page_ids[self.sizes.state_pages :]
        node = node_at(hit, hit.num_tokens // self.page_tokens)
        assert node.row is not None
        return [node.page_id, *node.row.page_ids]

    def _num_promised(self, table: PageTable) -> int:
        """Pages that a sequence was admitted with, and has not taken."""
        num_pages = 0
        if windows := table.windows:
            most_rows = min(len(table.page_ids) - windows.first, self.sizes.max_rows)
            num_pages += max(0, most_rows - len(windows.rows)) * self.sizes.row_pages
        if states := table.states:
            is_own = states.current is not None and states.current.node is None
            num_pages += (2 - is_own - (states.spare is not None)) * self.sizes.snapshot_pages
        return num_pages

    def _worth(self, entry: Attachment) -> float:
        if entry.tail is None:
            return entry.worth
        saved = tokens_saved(entry.node, entry.tail, entry.position)
        return saved / (len(entry.page_ids) * self.page_tokens)

    def _take_if_free(self, count: int) -> list[int] | None:
        return self._take_pages(count) if count <= self.num_available else None

    def _evict(self) -> None:
        node, rank = next(iter(self._idle.items()), (None, None))
        # The oldest node is a leaf, which no hit can use without a row or a snapshot of its own.
        is_useful = node is None or bool(node.snapshots if self.sizes.state_pages else node.row)
        if is_useful and self._attachments.evict_below(rank):
            return
        if is_useful and rank:
            self._attachments.note_eviction(rank)
        super()._evict()

    def _forget(self, node: Node) -> None:
        for entry in node.attachments():
            self._attachments.drop(entry)
