"""A draft as it grows, and what a drafter must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from sapwood.core.batch import SampleSpec
from sapwood.core.errors import EngineError
from sapwood.core.weight import Floats
from sapwood.engine.scheduling.sequence import Request


class Draft:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.chance = 1.0  # That all of them are right.
        self._matcher = request.matcher

    def next_sample_spec(self) -> SampleSpec:
        """As the model will draw the next token, noise and all."""
        drafted = self.request.draft
        return drafted[-1][1] if drafted else self.request.sample_spec((), self._matcher)

    def push(self, token_id: int) -> bool:
        """False, and the draft is over, if no draw would come straight after this token."""
        sampling = self.request.sampling
        if token_id in sampling.end_ids:
            return False
        if matcher := self._matcher:
            if not matcher.may_take(token_id):
                return False
            self._matcher = matcher = matcher if self.token_ids else matcher.copy()
            try:
                if (
                    matcher.follow([token_id], jumps=not sampling.rules_out_tokens)
                    or matcher.is_complete
                ):
                    return False
            except EngineError:
                return False
        self.token_ids.append(token_id)
        sample_spec = self.request.sample_spec(self.token_ids, matcher)
        self.request.draft = [*self.request.draft, (token_id, sample_spec)]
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

    def take_states(self, states: Sequence[tuple[Request, int, Floats]]) -> None:  # noqa: B027
        """What the model exposed in a step, from each of these positions on."""

    def forget(self, request: Request) -> None:  # noqa: B027
        """It has finished."""

    def clear(self) -> None:  # noqa: B027
        """Forgets all that it keeps of finished requests."""

    def close(self) -> None:  # noqa: B027
        pass
