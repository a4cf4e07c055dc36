"""Finds where a prompt's messages end, from the control tokens that a chat template wrote."""

from collections.abc import Sequence, Set

# Control tokens this close to the first of them are one boundary: an end, then a role's header.
BOUNDARY_TOKENS = 8


def find_message_ends(token_ids: Sequence[int], control_ids: Set[int]) -> tuple[int, ...]:
    """The position of each boundary's first token. A repeated token, as for an image, is one."""
    ends = [0]
    for position in [i for i, token_id in enumerate(token_ids) if token_id in control_ids]:
        is_repeat = token_ids[position] == token_ids[position - 1]
        if position > ends[-1] + BOUNDARY_TOKENS and not is_repeat:
            ends.append(position)
    return tuple(ends[1:])
