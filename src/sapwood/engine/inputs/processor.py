"""Checks what callers ask for and turns it into requests, in their threads and not the engine's."""

import logging
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sapwood.core.constraints import Constraint
from sapwood.core.errors import TEXT_ONLY, DeadEndError, LoadError, PromptTooLongError, RequestError
from sapwood.core.retention_hint import RetentionHint
from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.adapters.registry import Adapter, LoraRegistry
from sapwood.engine.inputs.group import CompiledConstraint, RequestGroup
from sapwood.engine.inputs.message_ends import find_message_ends
from sapwood.engine.inputs.passages import PassageProcessor
from sapwood.engine.inputs.prompt import Prompt
from sapwood.engine.inputs.sampling import Sampling, checked_ids, noise_seed
from sapwood.engine.inputs.spec import RequestId, RequestSpec
from sapwood.engine.inputs.vision import VisionEncoder
from sapwood.text.compiler import ConstraintCompiler, GrammarCompiler
from sapwood.text.control_tokens import RenderedPrompt
from sapwood.text.lark import Lark
from sapwood.text.stream import TextStream
from sapwood.text.structured import add_answer
from sapwood.text.tokenizer import Tokenizer, check_length

logger = logging.getLogger(__name__)

INHERITED = (
    *("temperature", "top_p", "top_k", "min_p", "max_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "repeat_last_n", "stop"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n"),
    *("dry_sequence_breakers", "top_n_sigma", "typical_p", "xtc_probability", "xtc_threshold"),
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


def _ms_since(thread_time: float) -> int:
    return round(1000 * (time.thread_time() - thread_time))


class InputProcessor:
    """Tokenises prompts and checks every field against the model, so that bad input ends here."""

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
        compiler: ConstraintCompiler[CompiledConstraint] | None = None,
        passages: PassageProcessor | None = None,
    ) -> None:
        """With no `compiler`, grammars are compiled in this process."""
        self.adapters, self.vision = adapters, vision
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.defaults = dict(defaults)
        self._end_ids, self._passages = end_ids, passages
        self._compiler = compiler or GrammarCompiler(tokenizer, vocab_size, end_ids)
        self._seeds = random.Random(seed)

    def add(
        self,
        group: RequestGroup,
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
        retention: Sequence[RetentionHint] = (),
    ) -> list[RequestSpec]:
        """Adds a request for each choice, and returns those. `param` is the prompt's field.

        A chat brings its own `constraint`, which covers the one in `params`.
        """
        if not isinstance(priority, int):
            raise RequestError("priority must be an integer", "priority")
        if not isinstance(cache_salt, str | None):
            raise RequestError("cache_salt must be a string", "cache_salt")
        sampling, own_constraint = self._sampling(group, params, is_chat=constraint is not None)
        params, constraint = sampling.params, constraint or own_constraint or Constraint()
        group.count("choices", params.n, param)
        if images and adapter and adapter.is_text_only:
            problem = "changes the vision tower, which is not supported: send it only text"
            raise RequestError(f"the adapter {adapter.name!r} {problem}", "model")
        given = prompt
        prompt, pictures = self.expand(prompt, images) if images else (prompt, [])
        checked, max_length = (
            self._prompt(prompt, params, add_special_tokens, param),
            self.max_model_len,
        )
        if isinstance(given, RenderedPrompt) and given.passage_bounds and self._passages:
            checked, most = self._passages.divide(given, checked, params, has_images=bool(images))
            max_length = min(max_length, most)
        num_tokens = len(checked.token_ids)
        group.count("prompt tokens", num_tokens, param)
        group.count("prompt tokens, counted for each choice", num_tokens * params.n, param)
        if self.vision and pictures:
            if checked.num_truncated:
                raise RequestError("a prompt with images cannot be cut", "truncate_prompt_tokens")
            for picture in pictures:  # All are counted before any is encoded.
                if (key := (cache_salt, picture.digest())) not in group.images:
                    group.count("bytes of image embeddings", self.vision.num_bytes(picture), param)
                    group.images.add(key)
            checked = self.vision.fill(checked, pictures, cache_salt)
        room = max_length - num_tokens
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        matcher = self._matcher(group, constraint, sampling)
        patterns, allowance = group.allowances()
        message_ends = find_message_ends(checked.token_ids, self.tokenizer.control_ids)
        for choice in range(params.n):
            text = TextStream(
                self.tokenizer,
                params,
                patterns,
                marker_ids=constraint.marker_ids if constraint != Constraint() else None,
            )
            spec = RequestSpec(
                RequestId(group.id, len(group.specs)),
                checked,
                sampling,
                max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
                noise_seed=noise_seed(seed, choice),
                scores_prompt=params.prompt_logprobs is not None and choice == 0,
                priority=priority,
                cache_salt=cache_salt,
                adapter=adapter,
                message_ends=message_ends,
                retention=tuple(retention),
            )
            group.specs.append(spec)
            group.matchers.append(matcher and matcher.for_choice(allowance))
            group.texts.append(text)
        return group.specs[-params.n :]

    def expand(
        self, prompt: str | Sequence[int], images: Sequence[object]
    ) -> tuple[str, list[Any]]:
        """Returns the text with each image's placeholder tokens written out, and the images."""
        if self.vision is None:
            raise RequestError(TEXT_ONLY, "messages")
        if not isinstance(prompt, str):
            raise RequestError("a prompt with images must be text, not token ids", "prompt")
        return self.vision.expand(prompt, images)

    def encode(self, text: str, images: Sequence[object], *, add_special_tokens: bool) -> list[int]:
        """Tokenises text as a chat's prompt would be, however long. No image is decoded."""
        text = self.expand(text, images)[0] if images else text
        check_length(text, self.max_model_len, "messages")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, param="messages")

    def _sampling(
        self, group: RequestGroup, given: SamplingParams, *, is_chat: bool
    ) -> tuple[Sampling, Constraint | None]:
        """Checks `given` against the model, once for all of a group's prompts that have it."""
        if id(given) not in group.samplings:
            params = replace(given)  # Checks it again, and keeps it from later changes.
            if (keep := params.truncate_prompt_tokens or 0) > self.max_model_len:
                raise self._too_long(f"truncate_prompt_tokens is {keep}", "truncate_prompt_tokens")
            num_chars = sum(map(len, params.bad_words or ()))
            group.count("characters of bad_words", num_chars, "bad_words")
            began = time.thread_time()
            sampling = Sampling(params, self.tokenizer, self.vocab_size, self._end_ids)
            if group.samplings and params.dry_multiplier:
                what = "milliseconds of finding sequence breakers, past the first"
                group.count(what, _ms_since(began), "dry_sequence_breakers")
            began = time.thread_time()
            constraint = None if is_chat else _plain_constraint(params)
            if group.samplings and (wanted := params.structured_outputs):
                what = "milliseconds of reading schemas, past the first"
                group.count(what, _ms_since(began), wanted.param)
            group.samplings[id(given)] = given, sampling, constraint  # `given` keeps its id.
        return group.samplings[id(given)][1:]

    def _matcher(
        self, group: RequestGroup, constraint: Constraint, sampling: Sampling
    ) -> CompiledConstraint | None:
        jumps = not sampling.rules_out_tokens
        if (key := (constraint, jumps)) not in group.compiled:
            param = constraint.grammar.pieces[0][0] if constraint.grammar else "prompt"
            try:
                matcher, compile_s = self._compiler.compile(constraint, jumps=jumps)
            except DeadEndError as error:  # From the grammar's first step.
                raise RequestError(f"{param} cannot be enforced: {error}", param) from None
            if group.compiled:  # Time stands for memory too, since each grammar has its own lexer.
                what = "milliseconds of compiling, past the first grammar"
                group.count(what, round(1000 * compile_s), param)
            group.compiled[key] = matcher
        return group.compiled[key]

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
            error = self._too_long(
                f"the prompt has {len(kept)} tokens, and a reply needs room", param
            )
            raise PromptTooLongError(str(error), param, len(kept), limit)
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
