"""Where a sequence leaves checkpoints: the positions at which later requests are likely to part.

A model with window or recurrent layers can resume only at a checkpoint, where the cache keeps the
window of tokens before it and a snapshot of the recurrent state. Other models need none.
"""

from bisect import bisect_right, insort
from collections.abc import Sequence

from sapwood.cache.prefix_cache import PrefixCache
from sapwood.engine.scheduling.sequence import SequenceState

NUM_LAST_MESSAGES = 2  # The end of the last comes just before the generation prompt.
QUESTION_TOKENS = 128  # A long last message may be a shared document and then a question.
INTERVAL_COSTS = 4  # A long prompt's first interval is this many times a checkpoint's cost.


def plan_checkpoints(sequence: SequenceState, cache: PrefixCache) -> list[int]:
    """For a sequence that is being admitted with its hit. Those before the hit are only renewed."""
    hit, length, ends = sequence.hit, len(sequence.prompt.token_ids), sequence.spec.message_ends
    places = {*ends[:1], *ends[-NUM_LAST_MESSAGES:], length - 1}
    if length - max(ends[-2:-1], default=0) > 2 * QUESTION_TOKENS:
        places.add(length - QUESTION_TOKENS)
    position = INTERVAL_COSTS * cache.checkpoint_tokens
    while position + position // 2 <= length:
        places.add(position)
        position *= 2
    places.add(
        hit.num_matched
    )  # Past the hit, it is a fork that an earlier request did not expect.
    checkpoints = sorted({x for x in places if x < hit.num_tokens} | {hit.num_tokens})
    for position in sorted(places):
        if position >= checkpoints[-1] + cache.page_tokens:
            checkpoints.append(position)
    return [position for position in checkpoints if position]


def add_forks(
    leader: SequenceState, end: int, waiting: Sequence[SequenceState], page_tokens: int
) -> None:
    """Adds checkpoints where waiting sequences part from the chunk that `leader` will compute."""
    assert leader.page_table is not None
    start, checkpoints = leader.num_computed, leader.page_table.checkpoints
    forks = sorted(fork_position(x, leader, start, end + 2) for x in waiting)
    for rank, fork in enumerate(forks):
        if start < fork <= end:
            index = bisect_right(checkpoints, fork)
            num_saved = (fork - (checkpoints[index - 1] if index else 0)) * (len(forks) - rank)
            if num_saved >= page_tokens:
                insort(checkpoints, fork)


def fork_position(sequence: SequenceState, leader: SequenceState, least: int, most: int) -> int:
    """The longest hit, up to about `most`, that `leader` could give. 0 unless past `least`."""
    own, other = sequence.tokens, leader.tokens
    limit = len(sequence.prompt.token_ids) - 1 if sequence.is_scoring else sequence.first_output
    most = min(most, len(own), len(other))
    if least >= most or own[least] != other[least] or sequence.partition != leader.partition:
        return 0
    # A node in both paths shows that all tokens before it are equal, which saves comparing them.
    path, others = sequence.hit.path, leader.page_table.path if leader.page_table else []
    depth = min(len(path), len(others) - 1)  # The leader's last page may be partial.
    first = depth * len(path[0].tokens) if depth > 0 and path[depth - 1] is others[depth - 1] else 0
    if own[first:least] != other[first:least]:
        return 0
    shared = next((i for i in range(least, most) if own[i] != other[i]), most)
    # Scoring the first token that differs needs the logits of the one before it.
    return fork if (fork := min(limit, shared - sequence.is_scoring)) > least else 0
