"""Writes the engine's updates as OpenAI's objects, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from sapwood.core.batch import Drawn
from sapwood.core.outputs import Update
from sapwood.engine.request import Request
from sapwood.server.openai.bodies import GenerationBody, StreamOptions
from sapwood.text.tokenizer import Tokenizer

Json = dict[str, Any]
LOGPROB_FLOOR = -9999.0


class OpenAiReply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        body: GenerationBody,
        model: str,
        tokenizer: Tokenizer,
        requests: Sequence[Request],
        echoes: Sequence[str],
    ) -> None:
        """`requests` has each prompt's choices in turn, and `echoes` a text for each prompt."""
        self.body, self.tokenizer, self.echoes = body, tokenizer, echoes
        self.params = requests[0].sampling.params
        self.prompts = [request.prompt for request in requests[:: self.params.n]]
        self._options = body.stream_options or StreamOptions()
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._num_output = 0
        self._num_cached = 0

    @abstractmethod
    def whole(self, outputs: Sequence[Update]) -> Json: ...

    @abstractmethod
    def chunks(self, update: Update) -> Iterator[Json]: ...

    def last_chunks(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield {**self._head, "object": self.chunk_object, "choices": [], "usage": self.usage()}

    def count(self, update: Update) -> bool:
        """Adds an update to the usage. True if it is its choice's first."""
        is_first = update.index not in self._begun
        self._begun.add(update.index)
        self._num_output += len(update.token_ids)
        if is_first and update.index % self.params.n == 0:
            self._num_cached += update.num_cached_tokens
        return is_first

    def usage(self) -> Json:
        num_prompt = sum(len(prompt.token_ids) for prompt in self.prompts)
        details = {"cached_tokens": self._num_cached}
        if num_truncated := sum(prompt.num_truncated for prompt in self.prompts):
            details["truncated_tokens"] = num_truncated
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": self._num_output,
            "total_tokens": num_prompt + self._num_output,
            "prompt_tokens_details": details,
        }

    def wrap_whole(self, choices: list[Json]) -> Json:
        return {
            **self._head,
            "object": self.whole_object,
            "choices": choices,
            "usage": self.usage(),
        }

    def wrap_chunk(self, choice: Json) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": [choice]}
        if self._options.include_usage:
            chunk["usage"] = self.usage() if self._options.continuous_usage_stats else None
        return chunk

    def choice(self, update: Update, **content: Any) -> Json:
        choice = {
            "index": update.index,
            **content,
            "finish_reason": update.finish_reason,
            "stop_reason": update.stop_reason,
            "matched_stop": update.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = update.token_ids
        return choice

    def has_news(self, update: Update) -> bool:
        return bool(
            update.text or update.finish_reason or update.logprobs or self.body.return_token_ids
        )

    def prompt_fields(self, which: int, scores: list[Drawn] | None) -> Json:
        """vLLM's additions that describe a prompt."""
        extra: Json = {}
        if self.body.return_token_ids:
            extra["prompt_token_ids"] = self.prompts[which].token_ids
        if self.body.prompt_logprobs is not None and scores is not None:
            tables = map(self.tokenizer.logprob_table, scores)
            extra["prompt_logprobs"] = [
                None,
                *({key: asdict(entry) for key, entry in table.items()} for table in tables),
            ]
        return extra


class ChatReply(OpenAiReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, outputs: Sequence[Update]) -> Json:
        choices = []
        for output in outputs:
            self.count(output)
            message = {"role": "assistant", "content": self.echoes[0] + output.text}
            choices.append(self.choice(output, message=message, logprobs=self._logprobs(output)))
        return self.wrap_whole(choices) | self.prompt_fields(0, outputs[0].prompt_logprobs)

    def chunks(self, update: Update) -> Iterator[Json]:
        text = update.text
        if self.count(update):
            delta = {"role": "assistant", "content": ""}
            opening = self.wrap_chunk(self.choice(Update(update.index), delta=delta, logprobs=None))
            yield opening | self.prompt_fields(0, update.prompt_logprobs)
            text = self.echoes[0] + text
        if text or self.has_news(update):
            logprobs = self._logprobs(update)
            yield self.wrap_chunk(self.choice(update, delta={"content": text}, logprobs=logprobs))

    def _logprobs(self, update: Update) -> Json | None:
        if self.params.logprobs is None:
            return None
        return {
            "content": [
                self._entry(drawn.token_id, drawn.logprob)
                | {"top_logprobs": [self._entry(*pair) for pair in drawn.top]}
                for drawn in update.logprobs
            ]
        }

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self.tokenizer.token_text(token_id),
            "logprob": max(logprob, LOGPROB_FLOOR),
            "bytes": list(self.tokenizer.token_bytes(token_id)),
        }


class CompletionReply(OpenAiReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._offsets: dict[int, int] = {}
        self._scores: dict[int, list[Drawn]] = {}  # By prompt, from its first choice.

    def whole(self, outputs: Sequence[Update]) -> Json:
        return self.wrap_whole([self._choice(output) for output in outputs])

    def chunks(self, update: Update) -> Iterator[Json]:
        if update.index not in self._begun or self.has_news(update):
            yield self.wrap_chunk(self._choice(update))
        else:
            self.count(update)

    def _choice(self, update: Update) -> Json:
        which = update.index // self.params.n
        if update.prompt_logprobs is not None:
            self._scores[which] = update.prompt_logprobs
        is_first = self.count(update)
        rows: list[Drawn | int] = list(update.logprobs)
        if is_first and self.body.echo:  # Nothing precedes the first token, so it has no score.
            rows = [self.prompts[which].token_ids[0], *self._scores.get(which, ()), *rows]
        return self.choice(
            update,
            text=self.echoes[which] + update.text if is_first else update.text,
            logprobs=None if self.params.logprobs is None else self._logprobs(update.index, rows),
            **(self.prompt_fields(which, self._scores.get(which)) if is_first else {}),
        )

    def _logprobs(self, index: int, rows: list[Drawn | int]) -> Json:
        tokens = [self.tokenizer.token_text(x if isinstance(x, int) else x.token_id) for x in rows]
        *offsets, self._offsets[index] = accumulate(
            map(len, tokens), initial=self._offsets.get(index, 0)
        )
        return {
            "tokens": tokens,
            "token_logprobs": [
                None if isinstance(x, int) else max(x.logprob, LOGPROB_FLOOR) for x in rows
            ],
            "top_logprobs": [None if isinstance(x, int) else self._top(x) for x in rows],
            "text_offset": offsets,
        }

    def _top(self, drawn: Drawn) -> dict[str, float]:
        top: dict[str, float] = {}  # Where two tokens read the same, the likelier one stands.
        for token_id, logprob in (*drawn.top, (drawn.token_id, drawn.logprob)):
            top.setdefault(self.tokenizer.token_text(token_id), max(logprob, LOGPROB_FLOOR))
        return top
