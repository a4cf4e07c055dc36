"""Guesses that a text goes on as it did the last time that it ended this way.

There is no index to keep: a search is one pass over an array, and costs nothing until it is wanted.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sapwood.core.weight import Indices
from sapwood.engine.scheduling.sequence import SequenceState
from sapwood.engine.speculation.drafts import Draft, Drafter, Guess

MAX_MATCH = 32
MAX_PLACES = 32  # Only the latest so many candidate matches are compared in full.
SALT_TOKENS, ALL_TOKENS = 1 << 18, 1 << 22  # Limits on the earlier outputs that are kept.
MAX_SALTS = 4096
NOTHING = -1  # In place of a token: it pads a text, and parts one output from the next.


class _Text:
    """A growing array of tokens, padded at its start so that no comparison runs off it."""

    def __init__(self) -> None:
        self.cells = np.full(2 * MAX_MATCH, NOTHING, np.int32)
        self.end = MAX_MATCH

    def write(self, at: int, token_ids: Sequence[int]) -> None:
        """Replaces all from `at` on."""
        self.end = at + len(token_ids)
        if self.end > len(self.cells):
            self.cells = np.resize(self.cells, 2 * self.end)
        self.cells[at : self.end] = token_ids

    def search(self, own: "_Text", longest: int) -> "_Match":
        """The places that follow the longest match with the end of `own`."""
        cells, tail = self.cells, own.cells[own.end - longest : own.end][::-1]
        places = np.flatnonzero(cells[: self.end - 1] == tail[0]) + 1
        for depth in range(1, longest):
            if len(places) <= MAX_PLACES:
                break
            if not len(narrower := places[cells[places - depth - 1] == tail[depth]]):
                break
            places = narrower
        if not len(places := places[cells[places] != NOTHING][-MAX_PLACES:]):
            return _Match(self, places, 0)
        agrees = (cells[places[:, None] - np.arange(1, longest + 1)] == tail) & (tail != NOTHING)
        lengths = agrees.cumprod(1).sum(1)
        return _Match(self, places[lengths == lengths.max()], int(lengths.max()))


@dataclass
class _Match:
    """The places in a text that follow the same `length` tokens as the draft's end."""

    text: _Text
    places: Indices
    length: int

    def follow(self, token_id: int) -> None:
        self.places = self.places[self.text.cells[self.places] == token_id] + 1
        self.length += 1


class LookupDrafter(Drafter):
    """Drafts by n-gram lookup in the request, and if it `remembers`, in its salt's outputs."""

    def __init__(self, *, remembers: bool, shortest: int = 1, longest: int = MAX_MATCH) -> None:
        self._remembers, self._shortest = remembers, shortest
        self._longest = min(longest, MAX_MATCH)
        # Each sequence's text, and how many of its tokens are not drafted.
        self._texts: dict[SequenceState, tuple[_Text, int]] = {}
        self._matches: dict[SequenceState, _Match] = {}
        self._outputs: OrderedDict[str | None, _Text] = OrderedDict()  # Least recently used first.
        self._num_cells = 0

    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [self._guess(draft) for draft in drafts]

    def forget(self, sequence: SequenceState) -> None:
        self._texts.pop(sequence, None)
        self._matches.pop(sequence, None)
        num_prompt = len(sequence.prompt.token_ids)
        if not self._remembers or len(sequence.tokens) < num_prompt + 3:
            return
        # The prompt's last tokens lead to the output's first.
        output = sequence.token_ids(max(0, num_prompt - 4))[-SALT_TOKENS // 4 :]
        if text := self._outputs.pop(sequence.spec.cache_salt, None):
            self._num_cells -= len(text.cells)
        text = self._outputs[sequence.spec.cache_salt] = text or _Text()
        if text.end + len(output) > SALT_TOKENS:
            text.write(MAX_MATCH, text.cells[text.end - SALT_TOKENS // 2 : text.end].tolist())
        text.write(text.end, [*(x for x in output if x >= 0), NOTHING])
        self._num_cells += len(text.cells)
        while self._num_cells > ALL_TOKENS or len(self._outputs) > MAX_SALTS:
            self._num_cells -= len(self._outputs.popitem(last=False)[1].cells)

    def clear(self) -> None:
        self._outputs.clear()
        self._num_cells = 0

    def _guess(self, draft: Draft) -> Guess | None:
        sequence = draft.sequence
        own, num_known = self._texts.get(sequence) or (_Text(), 0)
        own.write(MAX_MATCH + num_known, sequence.token_ids(num_known) + draft.token_ids)
        self._texts[sequence] = own, len(sequence.tokens)
        if draft.token_ids:
            (match := self._matches[sequence]).follow(draft.token_ids[-1])
        else:
            texts = filter(None, (own, self._outputs.get(sequence.spec.cache_salt)))
            matches = (text.search(own, self._longest) for text in texts)
            match = self._matches[sequence] = max(matches, key=lambda x: x.length)
        votes = Counter(match.text.cells[match.places[::-1]].tolist())
        del votes[NOTHING]
        if not votes or match.length < self._shortest:
            return None
        [(token_id, count)] = votes.most_common(1)
        # A guess's kind joins its match's length, how far the matches agree, and whose text it is.
        share, length = count / votes.total(), min(match.length, MAX_MATCH)
        support = 0 if share < 0.6 else 1 if count == 1 else 2
        size = length if length < 4 else length.bit_length() + 1
        kind = (size * 3 + support) * 2 + (match.text is own)
        return Guess(token_id, kind, share * length / (length + 3))
