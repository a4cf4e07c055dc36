"""What passes between the engine's loop and its callers."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct, field

from sapwood.core.batch import SampledToken
from sapwood.core.errors import EngineError
from sapwood.core.outputs import Admission
from sapwood.engine.inputs.spec import RequestId, RequestSpec


class AddRequests(NamedTuple):
    """Each spec comes with its compiled constraint, since compiling must stay off the loop.

    That is None or a `GrammarMatcher`, or on the way to the engine's process a handle to one.
    """

    requests: Sequence[tuple[RequestSpec, Any]]


class AbortRequests(NamedTuple):
    """Ids that have finished, or were never added, are ignored."""

    request_ids: Sequence[RequestId]


class CountCached(NamedTuple):
    """Asks how many of a prompt's first tokens the device holds, without running it."""

    spec: RequestSpec
    partition: Hashable


class ClearCache:
    """Asks to empty every tier but storage. The answer is False if there are requests."""


class Shutdown:
    pass


class EngineOutput(Struct, array_like=True, omit_defaults=True, gc=False):
    """The tokens that one request has gained in a step. Its last output has a finish reason."""

    request_id: RequestId
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[SampledToken] = field(default_factory=list)
    prompt_logprobs: list[SampledToken] | None = None  # Whole, in the first output.
    admission: Admission | None = None  # In the first output.
    finish_reason: str | None = None  # stop, length, abort or error
    error: EngineError | None = None


class CoreLimits(NamedTuple):
    """What callers need to know of a core, and only loading it tells."""

    max_model_len: int
    max_running: int
    max_adapter_rank: int | None
    cache_tokens: int
    join_refusal: str | None  # Why passages cannot be computed apart and joined.


class SpeculationStats(NamedTuple):
    num_drafts: int
    num_drafted: int
    num_accepted: int


class AdapterStats(NamedTuple):
    num_slots: int
    num_loaded: int
    num_loads: int
    names: Mapping[str, Sequence[str]]  # Of the adapters in use, under "running" and "waiting".


class EngineStats(NamedTuple):
    """A snapshot of the engine's sizes and counters."""

    num_running: int
    num_waiting: int
    num_preemptions: int
    cache_usage: float  # The share of pages that requests hold.
    num_pages: int
    page_tokens: int
    step_tokens: int
    speculation: SpeculationStats | None
    adapters: AdapterStats | None

    @property
    def is_busy(self) -> bool:
        return bool(self.num_running or self.num_waiting)


def stop_message(failure: str | None) -> str:
    return "the engine has stopped" + (f": {failure}" if failure else "")
