"""Takes requests to the engine's process, sending each part that they share only once.

A prompt with its images, a `Sampling` and an adapter each go under a key, as does a compiled
grammar. The engine's process keeps a part for as long as the front's own object lives.
"""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar, get_type_hints

from msgspec import Raw

from sapwood.core.channel import decode, encode
from sapwood.core.constraints import Constraint, Grammar
from sapwood.core.sampling_params import SamplingParams
from sapwood.core.weight import Floats
from sapwood.engine.adapters.registry import Adapter
from sapwood.engine.inputs.prompt import ImageSpan, Prompt
from sapwood.engine.inputs.sampling import Sampling
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.process.wire import Forget, Keep, SentConstraint, SentSpec
from sapwood.text.grammar_matcher import GrammarMatcher, follow_allowance
from sapwood.text.json_schema.checks import dump_checks, load_checks
from sapwood.text.time_allowance import TimeAllowance

DIGEST_BYTES = 17
SAMPLING_TYPES = get_type_hints(Sampling)

T = TypeVar("T")


class MatcherHandle:
    """Stands in the front for a matcher that the engine's process has compiled."""

    def for_choice(self, shared: TimeAllowance) -> "ChoiceHandle":
        return ChoiceHandle(self, shared)


class ChoiceHandle(NamedTuple):
    """Stands for one request's copy of a matcher, which is made when the request is added."""

    matcher: MatcherHandle
    allowance: TimeAllowance


class PartSender:
    """Knows which parts the engine's process has. For one thread."""

    def __init__(
        self, send: Callable[[Keep | Forget], None], on_death: Callable[[int], None]
    ) -> None:
        """`on_death` gets the key of a part that has been freed, in whichever thread freed it.

        A key is its part's `id`. So `forget` must be called before any later part is looked at.
        """
        self._send, self._on_death = send, on_death
        self._keys: set[int] = set()

    def spec(self, spec: RequestSpec) -> SentSpec:
        salt = spec.cache_salt
        return SentSpec(
            spec.request_id,
            self._sent(spec.prompt, _pack_prompt),
            self._sent(spec.sampling, _pack_sampling),
            int(spec.max_tokens),
            spec.noise_seed,
            spec.scores_prompt,
            _in_64_bits(spec.priority),
            None if salt is None else salt.encode(errors="surrogatepass"),
            self._sent(spec.adapter, _pack_adapter) if spec.adapter else None,
            spec.message_ends,
            spec.retention,
        )

    def key(self, part: object) -> int:
        if (key := id(part)) not in self._keys:
            self._keys.add(key)
            weakref.finalize(part, self._on_death, key).atexit = False
        return key

    def forget(self, key: int) -> None:
        self._keys.remove(key)
        self._send(Forget(key))

    def _sent(self, part: T, pack: Callable[[T], object]) -> int:
        if id(part) not in self._keys:
            self._send(Keep(id(part), encode(pack(part))))
        return self.key(part)


class PartReceiver:
    """Holds the parts in the engine's process. For one thread."""

    def __init__(self) -> None:
        self._parts: dict[int, Any] = {}

    def keep(self, key: int, part: Raw | Future[GrammarMatcher]) -> None:
        """A part is decoded when it is first used, so that a fault in it fails its requests."""
        self._parts[key] = part

    def forget(self, key: int) -> None:
        self._parts.pop(key, None)

    def spec(self, sent: SentSpec) -> RequestSpec:
        salt = sent.cache_salt
        return RequestSpec(
            sent.request_id,
            self._decoded(sent.prompt, _unpack_prompt),
            self._decoded(sent.sampling, _unpack_sampling),
            sent.max_tokens,
            sent.noise_seed,
            sent.scores_prompt,
            sent.priority,
            None if salt is None else salt.decode(errors="surrogatepass"),
            None if sent.adapter is None else self._decoded(sent.adapter, _unpack_adapter),
            sent.message_ends,
            sent.retention,
        )

    def matcher(self, key: int, allowance_key: int) -> GrammarMatcher:
        compiled: GrammarMatcher = self._parts[key].result()
        return compiled.for_choice(self._parts.setdefault(allowance_key, follow_allowance()))

    def _decoded(self, key: int, unpack: Callable[[Raw], T]) -> T:
        if isinstance(self._parts[key], Raw):
            self._parts[key] = unpack(self._parts[key])
        part: T = self._parts[key]
        return part


def pack_constraint(constraint: Constraint) -> Raw:
    grammar, thinking = constraint.grammar or Grammar(()), constraint.thinking
    if thinking and thinking.budget is not None:
        thinking = replace(thinking, budget=_in_64_bits(thinking.budget))
    markers = constraint.call_marker, constraint.marker_ids
    return encode(SentConstraint(grammar.pieces, dump_checks(grammar.checks), thinking, *markers))


def unpack_constraint(data: Raw) -> Constraint:
    sent = decode(data, SentConstraint)
    grammar = Grammar(sent.pieces, load_checks(sent.checks)) if sent.pieces else None
    return Constraint(grammar, sent.thinking, sent.call_marker, sent.marker_ids)


def _pack_prompt(prompt: Prompt) -> object:
    spans = [(x.start, x.rows, x.digest.to_bytes(DIGEST_BYTES), x[3:]) for x in prompt.image_spans]
    return prompt.token_ids, prompt.num_truncated, spans, prompt.passage_bounds


def _unpack_prompt(data: Raw) -> Prompt:
    kind = tuple[list[int], int, list[tuple[int, Floats, bytes, list[Any]]], tuple[int, ...]]
    token_ids, num_truncated, sent, passage_bounds = decode(data, kind)
    spans = [ImageSpan(at, rows, int.from_bytes(digest), *rest) for at, rows, digest, rest in sent]
    return Prompt(token_ids, num_truncated, spans or (), passage_bounds)


def _pack_sampling(sampling: Sampling) -> object:
    """Of `params`, only the numbers go. The rest is for the front, or `Sampling` has digested it.

    Making a `Sampling` again could take seconds, for a long list of tokens or of bad words.
    """
    numbers = {
        name: _in_64_bits(x) if isinstance(x, Integral) and not isinstance(x, bool) else x
        for name, x in vars(sampling.params).items()
        if isinstance(x, Real | None)
    }
    return numbers, {name: encode(x) for name, x in vars(sampling).items() if name != "params"}


def _unpack_sampling(data: Raw) -> Sampling:
    numbers, attributes = decode(data, tuple[dict[str, Any], dict[str, Raw]])
    sampling = Sampling.__new__(Sampling)
    sampling.params = SamplingParams(**numbers)
    vars(sampling).update({name: decode(x, SAMPLING_TYPES[name]) for name, x in attributes.items()})
    return sampling


def _pack_adapter(adapter: Adapter) -> object:
    """Only the registry reads an adapter's source and version, which may be any text and value."""
    return replace(adapter, source="", version=0)


def _unpack_adapter(data: Raw) -> Adapter:
    adapter: Adapter = decode(data, Adapter)
    return adapter


def _in_64_bits(number: Integral | int) -> int:
    """The nearest integer that MessagePack holds. No count or limit can tell the difference."""
    return max(-(2**63), min(int(number), 2**64 - 1))
