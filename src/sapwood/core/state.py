"""The kinds of state that a model keeps between steps. All are made of one pool's equal pages."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StateLayout:
    """What a sequence needs besides its table of full-attention pages."""

    windows: tuple[int, ...] = ()  # In tokens, for each group of sliding-window layers.
    state_pages: int = 0  # How many pages hold one state of all the recurrent layers.
    max_pending: int = 16  # How many drafted tokens' inputs a recurrent state can carry.
