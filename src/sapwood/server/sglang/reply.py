"""Writes updates as SGLang does. Each chunk of a stream holds all of its choice so far."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from sapwood.core.batch import SampledToken
from sapwood.core.outputs import Update
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.server.fields.bodies import Json
from sapwood.server.replies.base import DataReply
from sapwood.server.replies.logprobs import LOGPROB_FLOOR
from sapwood.server.replies.size_limits import check_prompt_output
from sapwood.server.sglang.bodies import GenerateBody
from sapwood.text.tokenizer import Tokenizer


class GenerateReply(DataReply):
    """A list of results for a batch or for several choices, and otherwise the one result."""

    keeps_output = True

    def __init__(
        self,
        body: GenerateBody,
        tokenizer: Tokenizer,
        requests: Sequence[RequestSpec],
        rids: Sequence[str | None],
    ) -> None:
        self._body, self._tokenizer, self._requests = body, tokenizer, requests
        self._ids = [rid or uuid.uuid4().hex for rid in rids]
        self._is_list = body.is_batch or len(requests) > 1
        self._so_far = [Update(index) for index in range(len(requests))]
        self._unsent: dict[int, None] = {}
        self._first_choices = {id(x.prompt): i for i, x in reversed(list(enumerate(requests)))}
        self.is_large = bool(body.return_logprob)
        self.num_prompt_logprobs = check_prompt_output(requests, body.param, repeats_prompt=False)
        self._began = time.monotonic()

    def whole(self, outputs: Sequence[Update]) -> Any:
        self._so_far = list(outputs)
        choices = [partial(self._choice, output) for output in outputs]
        return choices if self._is_list else choices[0]

    def chunks(self, update: Update) -> Iterator[Json]:
        return self._chunks_of([update])

    def frames(self, updates: Sequence[Update]) -> bytes:
        return b"".join(map(self.frame, self._chunks_of(updates)))

    def _chunks_of(self, updates: Sequence[Update]) -> Iterator[Json]:
        """One chunk for each choice, since a later one would repeat all of an earlier one."""
        for update in updates:
            self._so_far[update.index].extend(update)
            self._unsent[update.index] = None
        # A choice that hit the cache may have overtaken the one that scores its prompt.
        for index in [x for x in self._unsent if self._scores(x) is not None]:
            del self._unsent[index]
            yield self._choice(self._so_far[index]) | ({"index": index} if self._is_list else {})

    def _choice(self, output: Update) -> Json:
        request = self._requests[output.index]
        meta: Json = {
            "id": self._ids[output.index],
            "finish_reason": self._finish_reason(output),
            "prompt_tokens": len(request.prompt.token_ids),
            "completion_tokens": len(output.token_ids),
            "cached_tokens": output.num_cached_tokens,
        }
        if output.finish_reason:
            meta["e2e_latency"] = time.monotonic() - self._began
        if self._body.return_logprob:
            ids, start = request.prompt.token_ids, self._body.scores_from
            start = len(ids) - 1 if start is None else min(start, len(ids) - 1)
            # As in SGLang, the first token listed has no score.
            scores = (self._scores(output.index) or [])[start:]
            meta["input_token_logprobs"] = [
                self._entry(ids[start], None),
                *_later(self._own, scores),
            ]
            meta["output_token_logprobs"] = _later(self._own, output.logprobs)
            if self._body.top_logprobs_num:
                meta["input_top_logprobs"] = [None, *_later(self._top, scores)]
                meta["output_top_logprobs"] = _later(self._top, output.logprobs)
        return {"text": output.text, "output_ids": output.token_ids, "meta_info": meta}

    def _scores(self, index: int) -> list[SampledToken] | None:
        """The logprobs of a choice's prompt. None if they are wanted and have not come yet."""
        first = self._first_choices[id(self._requests[index].prompt)]
        return self._so_far[first].prompt_logprobs if self._requests[first].scores_prompt else []

    def _finish_reason(self, output: Update) -> Json | None:
        if output.finish_reason == "stop":
            matched = output.token_ids[-1] if output.stop_reason is None else output.stop_reason
            return {"type": "stop", "matched": matched}
        if output.finish_reason == "length":
            return {"type": "length", "length": len(output.token_ids)}
        return {"type": output.finish_reason} if output.finish_reason else None

    def _entry(self, token_id: int, logprob: float | None) -> list[Any]:
        text = self._tokenizer.token_text(token_id) if self._body.return_text_in_logprobs else None
        return [logprob and max(logprob, LOGPROB_FLOOR), token_id, text]

    def _own(self, sampled: SampledToken) -> list[Any]:
        return self._entry(sampled.token_id, sampled.logprob)

    def _top(self, sampled: SampledToken) -> list[list[Any]]:
        return [self._entry(*pair) for pair in sampled.top]


def _later(write: Callable[[SampledToken], Any], rows: Sequence[SampledToken]) -> list[Any]:
    return [partial(write, row) for row in rows]
