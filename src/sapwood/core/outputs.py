"""What the engine sends as a request runs, and what `LLM` returns when it is done."""

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from sapwood.core.batch import SampledToken
from sapwood.core.errors import EngineError

T = TypeVar("T")


@dataclass(slots=True)
class Update:
    """What one choice has produced since its last update."""

    index: int  # Which of the requests that were submitted together.
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[SampledToken] = field(default_factory=list)
    # For every prompt token but the first. Comes whole, with the first choice's first update.
    prompt_logprobs: list[SampledToken] | None = None
    num_cached_tokens: int = 0
    finish_reason: str | None = None  # stop, length, abort or error
    stop_reason: str | int | None = None
    error: EngineError | None = None

    def extend(self, later: "Update") -> None:
        self.text += later.text
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = later.prompt_logprobs
        self.num_cached_tokens = later.num_cached_tokens
        self.finish_reason = later.finish_reason
        self.stop_reason = later.stop_reason
        self.error = later.error


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None
    message: dict[str, Any] | None = None  # From `chat`: the text, read as an assistant's message.


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    finished: bool = True
