"""A draft as it grows, and what a drafter must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from sapwood.core.batch import SampleSpec
from sapwood.core.errors import EngineError
from sapwood.core.weight import Floats
from sapwood.engine.scheduling.sequence import SequenceState

MAX_MASK_S = 0.003  # A grammar whose masks take longer is not worth drafting under.


class Draft:
    def __init__(self, sequence: SequenceState) -> None:
        self.sequence = sequence
        self.token_ids: list[int] = []
        self.chance = 1.0  # That all of them are right.
        self._matcher = sequence.matcher

    def next_sample_spec(self) -> SampleSpec:
        """As the model will draw the next token, noise and all."""
        drafted = self.sequence.draft
        return drafted[-1][1] if drafted else self.sequence.sample_spec((), self._matcher)

    def push(self, token_id: int) -> bool:
        """False, and the draft is over, if no draw would come straight after this token."""
        sampling = self.sequence.sampling
        if token_id in sampling.end_ids:
            return False
        try:
            if matcher := self._matcher:
                if matcher.last_mask_s > MAX_MASK_S or not matcher.may_take(token_id):
                    return False
                self._matcher = matcher = matcher if self.token_ids else matcher.copy()
                if matcher.follow([token_id]) or matcher.is_complete:
                    return False
            sample_spec = self.sequence.sample_spec([*self.token_ids, token_id], matcher)
        except EngineError:
            return False
        self.token_ids.append(token_id)
        self.sequence.draft = [*self.sequence.draft, (token_id, sample_spec)]
        return True


class Guess(NamedTuple):
    token_id: int
    kind: int  # Guesses of a kind rest on like evidence, and are right about as often.
    chance: float  # The drafter's own estimate, until that has been measured.


class Drafter(ABC):
    """Runs in the engine's thread."""

    reads_states = False

    def backlog(self, draft: Draft) -> int:
        """The work that its next guess takes, in units of which one is the least."""
        return 1

    @abstractmethod
    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        """One more token for each."""

    def take_states(self, states: Sequence[tuple[SequenceState, int, Floats]]) -> None:  # noqa: B027
        """What the model exposed in a step, from each of these positions on."""

    def forget(self, sequence: SequenceState) -> None:  # noqa: B027
        """It has finished."""

    def clear(self) -> None:  # noqa: B027
        """Forgets all that it keeps of finished requests."""

    def close(self) -> None:  # noqa: B027
        pass
