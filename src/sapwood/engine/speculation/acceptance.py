"""How often guesses have been right. A guess is scored whether or not the model checked it."""

from collections import deque

from sapwood.engine.speculation.drafts import Guess

MEMORY = 0.97  # For each guess of a kind.
PRIOR_GUESSES = 4  # What an estimate from elsewhere is worth.
RECENT = 12


class AcceptanceStats:
    """Of one request, which starts from the `common` one's experience."""

    def __init__(self, common: "AcceptanceStats | None" = None) -> None:
        self._common = common
        self._counts: dict[int, tuple[float, float]] = {}  # By kind: right, and all.
        self._recent: deque[float] = deque([*common._recent][-3:] if common else [0.7], RECENT)
        self._open: list[tuple[int, Guess]] = []  # With their positions, in order.

    def chance(self, guess: Guess) -> float:
        prior = self._common.chance(guess) if self._common else guess.chance
        num_right, total = self._counts.get(guess.kind, (0, 0))
        return (num_right + PRIOR_GUESSES * prior) / (total + PRIOR_GUESSES)

    def promise(self, reach: float, price: float) -> float:
        """The tokens that one more guess should gain, if those before it hold with `reach`."""
        return sum(max(0, reach * chance - price) for chance in self._recent) / len(self._recent)

    def note(self, position: int, guess: Guess | None) -> float:
        """Returns its chance."""
        chance = self.chance(guess) if guess else 0.0
        self._open += [(position, guess)] if guess else []
        for record in filter(None, (self, self._common)):
            record._recent.append(chance)
        return chance

    def settle(self, tokens: list[int]) -> None:
        for position, guess in self._open:
            if position >= len(tokens) or tokens[position] < 0:
                break
            is_right = tokens[position] == guess.token_id
            for record in filter(None, (self, self._common)):
                num_right, total = record._counts.get(guess.kind, (0, 0))
                record._counts[guess.kind] = MEMORY * num_right + is_right, MEMORY * total + 1
            if not is_right:  # What follows was guessed for another text.
                break
        self._open.clear()
