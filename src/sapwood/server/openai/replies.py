"""What chat and text completions share."""

import time
import uuid
from collections.abc import Iterator, Sequence
from functools import partial

from sapwood.core.batch import SampledToken
from sapwood.core.outputs import Update
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.server.fields.bodies import Json
from sapwood.server.openai.bodies import ChoicesBody, StreamOptions
from sapwood.server.replies.base import DataReply
from sapwood.server.replies.timings import Timings
from sapwood.text.tokenizer import Tokenizer


class OpenAiReply(DataReply):
    """Counts usage, and wraps choices, for chat and text completions alike."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: ChoicesBody, model: str, tokenizer: Tokenizer, requests: Sequence[RequestSpec]
    ) -> None:
        """`requests` has each prompt's choices in turn."""
        self.body, self.tokenizer = body, tokenizer
        self.params = requests[0].sampling.params
        self.prompts = [request.prompt for request in requests[:: self.params.n]]
        has_logprobs = (self.params.logprobs, self.params.prompt_logprobs) != (None, None)
        self.is_large = bool(has_logprobs or body.echo or body.return_token_ids)
        options = body.stream_options or StreamOptions()
        # These are copied because each chunk reads them, and a pydantic model's fields are slow.
        self._shows_usage = options.include_usage
        self._repeats_usage = options.continuous_usage_stats
        self._shows_token_ids, self._repeats_timings = body.return_token_ids, body.timings_per_token
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
            "object": self.chunk_object,
        }
        self._begun: set[int] = set()
        self._num_output = 0
        self._num_cached = 0
        self._timings = Timings(sum(len(x.token_ids) for x in self.prompts), self.params.n)
        self._num_unfinished = len(requests)

    def observe(self, update: Update) -> None:
        self._timings.observe(update)

    def last_chunks(self) -> Iterator[Json]:
        if self._shows_usage:
            yield self.wrap_whole([]) | {"object": self.chunk_object}

    def count_usage(self, update: Update) -> bool:
        """Adds an update to the usage. True if it is its choice's first."""
        self._num_output += len(update.token_ids)
        if update.index in self._begun:
            return False
        self._begun.add(update.index)
        if update.index % self.params.n == 0:
            self._num_cached += update.num_cached_tokens
        return True

    def usage(self) -> Json:
        num_prompt = self._timings.num_prompt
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
            "timings": self._timings.report(),
        }

    def wrap_chunk(self, choice: Json) -> Json:
        chunk: Json = self._head.copy()
        chunk["choices"] = [choice]
        if self._shows_usage:
            chunk["usage"] = self.usage() if self._repeats_usage else None
        self._num_unfinished -= choice["finish_reason"] is not None
        if self._repeats_timings or not (self._num_unfinished or self._shows_usage):
            chunk["timings"] = self._timings.report()  # llama-server's, on a stream's last chunk.
        return chunk

    def choice(self, update: Update, key: str, content: object, logprobs: object = None) -> Json:
        """One entry of `choices`. `key` names its content: message, delta or text."""
        choice = {
            "index": update.index,
            key: content,
            "logprobs": logprobs,
            "finish_reason": update.finish_reason,
            "stop_reason": update.stop_reason,
            "matched_stop": update.stop_reason,
        }
        if self._shows_token_ids:
            choice["token_ids"] = partial(list, update.token_ids)
        return choice

    def needs_chunk(self, update: Update) -> bool:
        """Whether an update deserves a chunk even if it has no text."""
        return bool(update.finish_reason or update.logprobs or self._shows_token_ids)

    def prompt_fields(self, prompt_index: int, scores: list[SampledToken] | None) -> Json:
        """vLLM's additions that describe a prompt."""
        extra: Json = {}
        if self.body.return_token_ids:
            extra["prompt_token_ids"] = partial(list, self.prompts[prompt_index].token_ids)
        if self.body.prompt_logprobs is not None and scores is not None:
            extra["prompt_logprobs"] = [None, *(partial(self._table, row) for row in scores)]
        return extra

    def _table(self, row: SampledToken) -> dict[int, Json]:
        return {key: vars(entry) for key, entry in self.tokenizer.logprob_table(row).items()}
