"""Divides a prompt's tokens into the passages that `document_reuse: independent` computes apart."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.inputs.prompt import MIN_RECOMPUTED, Prompt
from sapwood.text.control_tokens import RenderedPrompt
from sapwood.text.tokenizer import Tokenizer

MAX_PASSAGES = 128  # Each that is not cached takes a step of its own.


@dataclass(frozen=True)
class PassageProcessor:
    """Checks a prompt with passages against what the engine can join."""

    tokenizer: Tokenizer
    cache_tokens: int
    refusal: str | None  # Why this engine can join none.

    def divide(
        self, text: RenderedPrompt, prompt: Prompt, params: SamplingParams, *, has_images: bool
    ) -> tuple[Prompt, int]:
        """Returns the prompt with its bounds, and the most tokens that it and a reply may have."""
        for is_refused, problem in (
            (self.refusal, self.refusal),
            (has_images, "the chat has images"),
            (params.prompt_logprobs is not None, "prompt_logprobs needs every token's logits"),
            (prompt.num_truncated, "truncate_prompt_tokens has cut the prompt"),
            (
                len(text.passage_bounds) > MAX_PASSAGES + 1,
                f"it takes at most {MAX_PASSAGES} documents",
            ),
        ):
            if is_refused:
                raise _refuse(problem)
        ids, starts = self.tokenizer.encode_with_starts(text)
        num_added = int(prompt.token_ids[: len(ids)] != ids)  # A BOS, if the request asks for one.
        last = len(prompt.token_ids) - 1
        bounds = sorted(
            {min(last, num_added + bisect_left(starts, x)) for x in text.passage_bounds}
        )
        if len(bounds) < 3 or bounds[-1] - bounds[1] <= MIN_RECOMPUTED:
            return prompt, self.cache_tokens  # Joining would compute all of it again.
        prompt = replace(prompt, passage_bounds=tuple(bounds))
        if (needed := len(prompt.token_ids) + prompt.num_borrowed) >= self.cache_tokens:
            raise _refuse(f"it needs {needed:,} tokens of cache, which holds {self.cache_tokens:,}")
        return prompt, self.cache_tokens - prompt.num_borrowed


def _refuse(problem: object) -> RequestError:
    return RequestError(f"document_reuse independent is not possible: {problem}", "document_reuse")
