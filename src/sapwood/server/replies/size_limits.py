"""Bounds the output that the server holds for one body until its reply is written."""

from collections.abc import Sequence

from sapwood.core.errors import DeadEndError, RequestError
from sapwood.core.outputs import Update
from sapwood.engine.inputs.spec import RequestSpec

MAX_HELD_LOGPROBS = 1 << 20  # Each token counts once, and so does each of its alternatives.
MAX_HELD_TOKENS = 1 << 22
MAX_HELD_CHARS = 1 << 24


def check_prompt_output(
    specs: Sequence[RequestSpec], param: str, *, repeats_prompt: bool, echo_chars: int = 0
) -> int:
    """Refuses a reply that would repeat too much of its prompts, and counts their logprobs.

    `specs` has a request for each time that the reply describes a prompt.
    """
    num_logprobs = sum(
        len(spec.prompt.token_ids) * (1 + depth)
        for spec in specs
        if (depth := spec.sampling.params.prompt_logprobs) is not None
    )
    num_tokens = sum(len(spec.prompt.token_ids) for spec in specs) if repeats_prompt else 0
    if problem := _excess(num_logprobs, num_tokens, echo_chars):
        raise RequestError(f"the reply to {param} would have {problem}: send less at once", param)
    return num_logprobs


class HeldOutput:
    """Counts what a reply has gathered, since its length is not known before it runs."""

    def __init__(self, num_prompt_logprobs: int) -> None:
        self.num_tokens = 0
        self._num_logprobs, self._num_chars = num_prompt_logprobs, 0

    def add(self, update: Update) -> None:
        self.num_tokens += len(update.token_ids)
        self._num_chars += len(update.text)
        self._num_logprobs += sum(1 + len(row.top) for row in update.logprobs)
        if problem := _excess(self._num_logprobs, self.num_tokens, self._num_chars):
            raise DeadEndError(f"the reply has {problem}: ask for less at once")


def _excess(num_logprobs: int, num_tokens: int, num_chars: int) -> str | None:
    counts = (
        (num_logprobs, MAX_HELD_LOGPROBS, "logprobs"),
        (num_tokens, MAX_HELD_TOKENS, "tokens"),
        (num_chars, MAX_HELD_CHARS, "characters"),
    )
    return next((f"over {limit:,} {name}" for count, limit, name in counts if count > limit), None)
