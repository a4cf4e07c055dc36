"""How often guesses have been right. A guess is scored whether or not the model checked it."""

from collections import deque

from sapwood.engine.speculation.drafts import Guess

MEMORY = 0.97  # The share of a kind's counts that is kept at each new guess.
PRIOR_GUESSES = 4  # A prior estimate counts as this many guesses.
NUM_RECENT = 12  # So many of the last guesses' chances predict the next one's.


class AcceptanceStats:
    """Acceptance rates by kind of guess, for one request, starting from the `common` rates."""

    def __init__(self, common: "AcceptanceStats | None" = None) -> None:
        self._common = common
        self._counts: dict[int, tuple[float, float]] = {}  # By kind: right, and all.
        self._recent: deque[float] = deque([*common._recent][-3:] if common else [0.7], NUM_RECENT)
        self._open: list[tuple[int, Guess]] = []  # Unscored guesses, by position.

    def chance(self, guess: Guess) -> float:
        prior = self._common.chance(guess) if self._common else guess.chance
        num_right, total = self._counts.get(guess.kind, (0, 0))
        return (num_right + PRIOR_GUESSES * prior) / (total + PRIOR_GUESSES)

    def expected_gain(self, reach: float, price: float) -> float:
        """The tokens that one more guess should gain, if those before it hold with `reach`."""
        return sum(max(0, reach * chance - price) for chance in self._recent) / len(self._recent)

    def note(self, position: int, guess: Guess | None) -> float:
        """Remembers a guess until its position is known, and returns its chance."""
        chance = self.chance(guess) if guess else 0.0
        self._open += [(position, guess)] if guess else []
        for record in filter(None, (self, self._common)):
            record._recent.append(chance)
        return chance

    def settle(self, tokens: list[int]) -> None:
        """Scores the remembered guesses against the tokens that really followed."""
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
