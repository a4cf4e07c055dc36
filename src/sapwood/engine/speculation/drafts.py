"""A draft as it grows, and what a drafter must do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from sapwood.core.batch import Draw
from sapwood.core.errors import EngineError
from sapwood.core.weight import Floats
from sapwood.engine.request import Request


class Draft:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.chance = 1.0  # That all of them are right.
        self._guide = request.guide

    def next_draw(self) -> Draw:
        """As the model will draw the next token, noise and all."""
        drafted = self.request.draft
        return drafted[-1][1] if drafted else self.request.draw((), self._guide)

    def push(self, token_id: int) -> bool:
        """False, and the draft is over, if no draw would come straight after this token."""
        sampling = self.request.sampling
        if token_id in sampling.end_ids:
            return False
        if guide := self._guide:
            if not guide.may_take(token_id):
                return False
            self._guide = guide = guide if self.token_ids else guide.copy()
            try:
                if (
                    guide.follow([token_id], jumps=not sampling.rules_out_tokens)
                    or guide.is_complete
                ):
                    return False
            except EngineError:
                return False
        self.token_ids.append(token_id)
        draw = self.request.draw(self.token_ids, guide)
        self.request.draft = [*self.request.draft, (token_id, draw)]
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
