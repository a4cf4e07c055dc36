"""Compiles grammars for one vocabulary, in the caller's time."""

import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING, Generic, TypeVar

from sapwood.core.constraints import Constraint, Grammar
from sapwood.core.errors import DeadEndError, RequestError
from sapwood.text.grammar_matcher import GrammarMatcher
from sapwood.text.grammar_vocabulary import GrammarVocabulary
from sapwood.text.thinking import ThinkingCounter
from sapwood.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_COMPILE_S = 5
MAX_ITEMS_IN_ROW = 10_000  # Each key that an object can have next takes about three.
# llguidance recurses once for each link in a chain of rules or $refs, and a thread's usual stack
# ends the process at a few thousand. Only the part that is used takes memory.
STACK_BYTES = 512 << 20
_stack_size_lock = threading.Lock()

T = TypeVar("T")
M = TypeVar("M", covariant=True)


class ConstraintCompiler(ABC, Generic[M]):
    """Decides whether a constraint needs a matcher, and relaxes a grammar that is refused."""

    def compile(self, constraint: Constraint, *, jumps: bool) -> tuple[M | None, float]:
        """Returns the matcher, if any is needed, and the processor time that it took to make.

        A matcher that `jumps` returns the tokens that its grammar forces, so none is sampled.
        """
        if constraint.thinking is not None and constraint.thinking.budget is None:
            constraint = replace(constraint, thinking=None)  # The grammar, if any, covers the rest.
        if (grammar := constraint.grammar) is None and constraint.thinking is None:
            return None, 0.0
        try:
            return self._matcher(constraint, jumps)
        except (RequestError, DeadEndError):
            if grammar is None or grammar.relaxed is None:
                raise
            return self._matcher(replace(constraint, grammar=grammar.relaxed()), jumps)

    @abstractmethod
    def _matcher(self, constraint: Constraint, jumps: bool) -> tuple[M, float]: ...


class GrammarCompiler(ConstraintCompiler[GrammarMatcher]):
    """Compiles each constraint anew: a kept lexer would grow, and keep one client's error."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: frozenset[int]) -> None:
        self._tokenizer, self._end_ids = tokenizer, end_ids
        # A model has two at most: one for its chats' markers, and one for raw prompts.
        self._vocabulary = functools.cache(
            functools.partial(GrammarVocabulary, tokenizer, vocab_size, end_ids)
        )
        self._overdue: set[Grammar] = set()  # Refused for their time, and still compiling.

    def _matcher(self, constraint: Constraint, jumps: bool) -> tuple[GrammarMatcher, float]:
        grammar, vocabulary = constraint.grammar, self._vocabulary(constraint.marker_ids)
        compiled, compile_s = self._compile(grammar, vocabulary) if grammar else (None, 0.0)
        matcher = GrammarMatcher(
            compiled,
            grammar.checks if grammar else (),
            ThinkingCounter(constraint.thinking, self._tokenizer),
            vocabulary.encode,
            vocabulary.branch(constraint.call_marker) if constraint.call_marker else None,
            jumps=jumps,
        )
        return matcher, compile_s + matcher.last_mask_s

    def _compile(
        self, grammar: Grammar, vocabulary: GrammarVocabulary
    ) -> "tuple[LLMatcher, float]":
        param = grammar.pieces[0][0]
        if not self._end_ids:
            raise RequestError(f"{param} needs a tokenizer and an end token", param)
        if grammar not in self._overdue:  # So that a retry does not start another thread.
            opened = vocabulary.open()
            future = _on_large_stack(lambda: (_compile(grammar, opened), time.thread_time()))
            try:
                return future.result(MAX_COMPILE_S)
            except TimeoutError:
                self._overdue.add(grammar)
                future.add_done_callback(lambda _: self._overdue.discard(grammar))
        raise RequestError(f"{param} takes over {MAX_COMPILE_S} s to compile", param)


def _compile(grammar: Grammar, vocabulary: "LLTokenizer") -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    def attempt(*pieces: tuple[str, str]) -> LLMatcher:
        source = f'{{"grammars": [{", ".join(piece for _, piece in pieces)}]}}'
        limits = LLParserLimits(max_items_in_row=MAX_ITEMS_IN_ROW, verbose_errors=False)
        return LLMatcher(vocabulary, source, log_level=0, limits=limits)

    matcher = attempt(*grammar.pieces)
    # The first mask shows a grammar that allows nothing, and finds any forced text without the GIL.
    matcher.compute_bitmask()
    if not matcher.is_error():
        return matcher
    faults = ((param, attempt((param, piece)).get_error()) for param, piece in grammar.pieces[1:])
    param, error = next((x for x in faults if x[1]), (grammar.pieces[0][0], matcher.get_error()))
    raise RequestError(f"{param} cannot be enforced: {_explain(error)}", param)


def _explain(error: str) -> str:
    lines = [line.strip() for line in error.splitlines()]
    if lines[0] == "NoExtensionBias":
        return "no text matches it"
    if "regex parse error" in error:
        reason = next((x for x in lines if x.startswith("error: ")), "").removeprefix("error: ")
        return f"the pattern {lines[1]!r:.100} is invalid: {reason:.200}"
    return lines[0].partition(" Enable '")[0][:300]


def _on_large_stack(work: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # A panic in Rust is not an Exception.
            future.set_exception(error)

    with _stack_size_lock:
        usual = threading.stack_size(STACK_BYTES)
        try:
            threading.Thread(target=run, name="sapwood-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future
