"""Checks what callers ask for and turns it into requests, in their threads and not the engine's."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sapwood.core.constraints import Constraint
from sapwood.core.errors import TEXT_ONLY, EngineError, LoadError, RequestError
from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.adapters.registry import Adapter, LoraRegistry
from sapwood.engine.inputs.prompt import Prompt
from sapwood.engine.inputs.sampling import Sampling, checked_ids, noise_seed
from sapwood.engine.inputs.vision import VisionEncoder
from sapwood.engine.scheduling.sequence import Request
from sapwood.text.compiler import GrammarCompiler
from sapwood.text.lark import Lark
from sapwood.text.stream import TextStream
from sapwood.text.structured import add_answer
from sapwood.text.tokenizer import Tokenizer, check_length

logger = logging.getLogger(__name__)

INHERITED = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# Shorter text is simply tokenised, so that its refusal can give an exact count.
ALWAYS_TOKENIZED_CHARS = 1 << 18


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `SamplingParams` that a model's generation config sets."""
    values = {"max_tokens": generation_config.get("max_new_tokens"), **generation_config}
    defaults = {}
    for name in INHERITED:
        if values.get(name) is not None:
            try:
                SamplingParams(**{name: values[name]})
                defaults[name] = values[name]
            except RequestError as error:
                logger.warning("ignoring one of the model's sampling defaults: %s", error)
    return defaults


def check_overrides(overrides: Mapping[str, Any]) -> None:
    if unknown := overrides.keys() - {*INHERITED, "max_new_tokens"}:
        raise LoadError(
            f"{min(unknown)!r:.40} cannot be a sampling default; {', '.join(INHERITED)} can"
        )


def _plain_constraint(params: SamplingParams) -> Constraint:
    if params.thinking_token_budget is not None:
        raise RequestError("thinking_token_budget applies only to a chat", "thinking_token_budget")
    if params.structured_outputs is None:
        return Constraint()
    lark = Lark(params.structured_outputs.param)
    return Constraint(lark.finish(add_answer(lark, params.structured_outputs)))


class InputProcessor:
    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        vocab_size: int,
        max_model_len: int,
        end_ids: frozenset[int],
        defaults: Mapping[str, Any],
        seed: int | None = None,
        adapters: LoraRegistry | None = None,
        vision: VisionEncoder | None = None,
    ) -> None:
        self.adapters, self.vision = adapters, vision
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.defaults = dict(defaults)
        if self.defaults.get("max_tokens", 0) > max_model_len:
            self.defaults["max_tokens"] = None
        self._end_ids = end_ids
        self._compiler = GrammarCompiler(tokenizer, vocab_size, end_ids)
        self._seeds = random.Random(seed)

    def requests(
        self,
        prompt: str | Sequence[int],
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        priority: int = 0,
        cache_salt: str | None = None,
        param: str = "prompt",
        constraint: Constraint | None = None,
        adapter: Adapter | None = None,
        images: Sequence[object] = (),
    ) -> list[Request]:
        """One for each choice. `param` is the caller's name for the prompt.

        A chat brings its own `constraint`, which covers the one in `params`.
        """
        params = replace(params)  # Checks it again, and keeps it from later changes.
        if not isinstance(priority, int):
            raise RequestError("priority must be an integer", "priority")
        if not isinstance(cache_salt, str | None):
            raise RequestError("cache_salt must be a string", "cache_salt")
        for name in ("max_tokens", "truncate_prompt_tokens"):
            if (value := getattr(params, name) or 0) > self.max_model_len:
                raise self._too_long(f"{name} is {value}", name)
        sampling = Sampling(params, self.tokenizer, self.vocab_size, self._end_ids)
        if images and adapter and adapter.is_text_only:
            problem = "changes the vision tower, which is not supported: send it only text"
            raise RequestError(f"the adapter {adapter.name!r} {problem}", "model")
        prompt, pictures = self.expand(prompt, images) if images else (prompt, [])
        checked = self._prompt(prompt, params, add_special_tokens, param)
        if self.vision and pictures:
            if checked.num_truncated:
                raise RequestError("a prompt with images cannot be cut", "truncate_prompt_tokens")
            checked = self.vision.fill(checked, pictures, cache_salt)
        room = self.max_model_len - len(checked.token_ids)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        constraint = constraint or _plain_constraint(params)
        try:
            return [
                Request(
                    checked,
                    sampling,
                    TextStream(self.tokenizer, params, shows_markers=constraint != Constraint()),
                    max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
                    noise_seed=noise_seed(seed, choice),
                    priority=priority,
                    cache_salt=cache_salt,
                    prompt_logprobs=None if params.prompt_logprobs is None or choice else [],
                    matcher=self._compiler.matcher(constraint),
                    adapter=adapter,
                )
                for choice in range(params.n)
            ]
        except EngineError as error:  # From a grammar's first step.
            name = constraint.grammar.pieces[0][0] if constraint.grammar else param
            raise RequestError(f"{name} cannot be enforced: {error}", name) from None

    def expand(
        self, prompt: str | Sequence[int], images: Sequence[object]
    ) -> tuple[str, list[Any]]:
        """The text with its images written out, and those."""
        if self.vision is None:
            raise RequestError(TEXT_ONLY, "messages")
        if not isinstance(prompt, str):
            raise RequestError("a prompt with images must be text, not token ids", "prompt")
        return self.vision.expand(prompt, images)

    def encode(self, text: str, images: Sequence[object], *, add_special_tokens: bool) -> list[int]:
        """As a chat's prompt would be, however long. No image is decoded."""
        text = self.expand(text, images)[0] if images else text
        check_length(text, self.max_model_len, "messages")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, param="messages")

    def _prompt(
        self, prompt: str | Sequence[int], params: SamplingParams, add_special: bool, param: str
    ) -> Prompt:
        keep = params.truncate_prompt_tokens
        if isinstance(prompt, str):
            if keep is None and self._cannot_fit(prompt):
                raise self._too_long(f"the prompt has {len(prompt)} characters", param)
            check_length(prompt, self.max_model_len, param)
            prompt = self.tokenizer.encode(prompt, add_special_tokens=add_special, param=param)
        limit = self.max_model_len - (params.max_tokens != 0)
        kept = prompt if keep is None else prompt[-(limit if keep == -1 else min(keep, limit)) :]
        if len(kept) > limit:
            raise self._too_long(
                f"the prompt has {len(kept)} tokens, and a reply needs room", param
            )
        if len(kept) == 0:
            raise RequestError(f"{param} must not be empty", param)
        return Prompt(checked_ids(kept, self.vocab_size, param), len(prompt) - len(kept))

    def _cannot_fit(self, text: str) -> bool:
        return (
            len(text) > ALWAYS_TOKENIZED_CHARS
            and len(text) > self.max_model_len * self.tokenizer.longest_token
        )

    def _too_long(self, problem: str, param: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, but {problem}.",
            param,
        )
