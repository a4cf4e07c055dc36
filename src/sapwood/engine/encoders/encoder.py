"""An embedder or a reranker, as its callers see it."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import cast

import numpy as np

from sapwood.backends.choice import Backend
from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.errors import LoadError, RequestError
from sapwood.core.weight import Floats
from sapwood.engine.encoders.batcher import Batcher, Passage
from sapwood.engine.encoders.pooling import PoolingConfig
from sapwood.engine.inputs.sampling import checked_ids
from sapwood.models.base import Architecture
from sapwood.text.tokenizer import Tokenizer, check_text

CPU_STEP_TOKENS, GPU_STEP_TOKENS = 1024, 16384
MAX_CHARS_PER_TOKEN = 64  # Longer text is cut or refused before it is tokenised.
MAX_BODY_CHARS, MAX_BODY_TOKENS = 1 << 25, 1 << 22
BATCH_CHARS = 1 << 16

Input = str | tuple[str, str] | Sequence[int]


class Encoder:
    """An embedder or a reranker: it tokenises passages, and gives a vector or a score for each."""

    def __init__(
        self,
        model: Architecture,
        tokenizer: Tokenizer,
        pooling: PoolingConfig,
        backend: Backend,
        limit: int | None,
    ) -> None:
        self.tokenizer, self.width, self.vocab_size = tokenizer, model.width, model.vocab_size
        self.is_reranker = model.is_reranker
        self.max_tokens = limit or min(model.context_length, pooling.max_tokens or sys.maxsize)
        self._pooling = pooling
        self._token_types = model.token_types
        self._is_causal = model.is_causal
        usual = GPU_STEP_TOKENS if backend.options.device == "cuda" else CPU_STEP_TOKENS
        most = max(usual, self.max_tokens)
        self._executor = backend.open_beside(model, most, most)
        self._page_tokens = self._executor.page_tokens
        if self._executor.num_pages * self._page_tokens < most:
            raise LoadError(f"there is too little memory to encode {most} tokens at once")
        self._batcher = Batcher(self._run, usual // self._page_tokens, self._count_pages)

    def passages(
        self, inputs: Sequence[Input], truncate: int | None, param: str, *, is_limited: bool = False
    ) -> list[Passage]:
        """`truncate` keeps that many of each one's first tokens; -1 keeps as many as fit.

        A client's inputs are limited all together, besides each by the context.
        """
        most_chars = self.max_tokens * MAX_CHARS_PER_TOKEN
        texts = (x for given in inputs if _is_text(given) for x in _parts(given))
        if is_limited and sum(min(len(text), most_chars) for text in texts) > MAX_BODY_CHARS:
            problem = f"over {MAX_BODY_CHARS:,} characters, counting a query once for each document"
            raise RequestError(f"{param} has {problem}", param)
        if not inputs:
            raise RequestError(f"{param} must not be empty", param)
        if truncate is not None and not (truncate == -1 or 0 < truncate <= self.max_tokens):
            name = "truncate_prompt_tokens"
            raise RequestError(f"{name} must be -1, or from 1 to {self.max_tokens}", name)
        keep = self.max_tokens if truncate == -1 else truncate
        passages: list[Passage] = []
        num_tokens = 0
        for index, (unchecked, types) in enumerate(self._tokenize(inputs, keep, param)):
            if len(unchecked) > self.max_tokens:
                raise self._too_long(f"{param}[{index}] has {len(unchecked)} tokens", param)
            if not (ids := checked_ids(unchecked, self.vocab_size, param)):
                raise RequestError(f"{param}[{index}] is empty", param)
            if is_limited and (num_tokens := num_tokens + len(ids)) > MAX_BODY_TOKENS:
                raise RequestError(f"{param} has over {MAX_BODY_TOKENS:,} tokens in all", param)
            passages.append(Passage(ids, types or [0] * len(ids)))
        return passages

    def submit(self, passages: Sequence[Passage]) -> Future[list[Floats]]:
        """The future has each passage's pooled state, or its score."""
        return self._batcher.submit(passages)

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 0 < dimensions <= self.width:
            raise RequestError(f"dimensions must be from 1 to {self.width}", "dimensions")

    def embeddings(self, pooled: list[Floats], dimensions: int | None) -> Floats:
        rows = np.stack(pooled)[:, :dimensions]
        return unit_rows(rows) if self._pooling.normalizes else rows

    def close(self) -> None:
        self._batcher.close()
        self._executor.close()

    def _tokenize(
        self, inputs: Sequence[Input], keep: int | None, param: str
    ) -> Iterator[tuple[Sequence[int], list[int]]]:
        """The ids and types of each, a few texts at a time: tokenising takes much memory."""
        texts: list[str | tuple[str, str]] = []
        num_chars = 0
        for given in inputs:
            if is_text := _is_text(given):
                texts.append(self._text(given, keep, param))
                num_chars += sum(map(len, _parts(texts[-1])))
            if texts and (num_chars > BATCH_CHARS or not is_text):
                yield from self.tokenizer.encode_passages(texts, keep)
                texts, num_chars = [], 0
            if not is_text:
                yield cast(Sequence[int], given)[:keep], []
        yield from self.tokenizer.encode_passages(texts, keep) if texts else ()

    def _text(self, given: Input, keep: int | None, param: str) -> str | tuple[str, str]:
        parts, most_chars = [], self.max_tokens * MAX_CHARS_PER_TOKEN
        for text in _parts(given):
            if len(text) > most_chars and keep is None:
                raise self._too_long(f"{param} has a text of {len(text)} characters", param)
            check_text(text := text[:most_chars], param)
            parts.append(text.lower() if self._pooling.lowers_case else text)
        return self._pooling.prefix + parts[0] if isinstance(given, str) else (parts[0], parts[1])

    def _too_long(self, problem: str, param: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self.max_tokens} tokens, but {problem}. "
            "truncate_prompt_tokens: -1 keeps what fits.",
            param,
        )

    def _count_pages(self, passage: Passage) -> int:
        return -(-len(passage.token_ids) // self._page_tokens)

    def _run(self, passages: list[Passage]) -> list[Floats]:
        batch, num_pages, sample_spec = [], 0, SampleSpec()
        for passage in passages:
            count = len(passage.token_ids)
            pages = range(num_pages, num_pages := num_pages + self._count_pages(passage))
            is_last = self._pooling.pooling == "lasttoken"
            chunk = Chunk(
                passage.token_ids, 0, list(pages), [sample_spec] * (1 if is_last else count)
            )
            if self._token_types is not None:
                chunk.input_embeddings = [
                    (0, self._token_types.take(passage.type_ids, 0, mode="clip"))
                ]
            if not self._is_causal:
                chunk.spans = [(0, count)]
            batch.append(chunk)
        ends = np.cumsum([len(chunk.samples) for chunk in batch])
        return [self._pooling.pool(x) for x in np.split(self._executor.logits(batch), ends[:-1])]


def unit_rows(rows: Floats) -> Floats:
    lengths: Floats = np.linalg.norm(rows, axis=1, keepdims=True)
    return (rows / np.maximum(lengths, 1e-12)).astype(np.float32, copy=False)


def _parts(text: Input) -> list[str]:
    return [text] if isinstance(text, str) else list(map(str, text))


def _is_text(given: Input) -> bool:
    is_pair = isinstance(given, tuple) and [type(x) for x in given] == [str, str]
    return is_pair or isinstance(given, str)
