"""Writes updates as llama-server's /completion and /infill do."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sapwood.core.batch import SampledToken
from sapwood.core.outputs import Update
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.server.errors import llama_server_error_body
from sapwood.server.fields.bodies import Json
from sapwood.server.llama_server.bodies import NativeBody
from sapwood.server.llama_server.samplers import generation_settings
from sapwood.server.replies.base import DataReply
from sapwood.server.replies.logprobs import chat_logprobs
from sapwood.server.replies.size_limits import check_prompt_output
from sapwood.server.replies.timings import Timings
from sapwood.text.tokenizer import Tokenizer

NO_SLOT = -1  # In a request, this asks for any slot.


@dataclass
class _Choice:
    """What the reply remembers of one choice between its updates."""

    request: RequestSpec
    prompt: str
    timings: Timings
    num_sent: int = 0
    has_new_line: bool = False
    line_start: str = ""  # A newline and the indentation after it, if the text ends with those.


class NativeReply(DataReply):
    """A list of results if there are several choices, and otherwise the one."""

    last_frame = b""

    def __init__(
        self, body: NativeBody, model: str, tokenizer: Tokenizer, requests: Sequence[RequestSpec]
    ) -> None:
        self._body, self._model, self._tokenizer = body, model, tokenizer
        self._params = params = requests[0].sampling.params
        prompts = [tokenizer.decode(x.prompt.token_ids) for x in requests[:: params.n]]
        # Each result repeats its prompt and its settings.
        lists = [*(params.stop or ()), *params.dry_sequence_breakers]
        num_chars = sum(map(len, prompts)) * params.n + sum(map(len, lists)) * len(requests)
        check_prompt_output((), "prompt", repeats_prompt=False, echo_chars=num_chars)
        self._choices = [
            _Choice(x, prompts[i // params.n], Timings(len(x.prompt.token_ids)))
            for i, x in enumerate(requests)
        ]
        self.is_large = bool(params.logprobs)

    def observe(self, update: Update) -> None:
        """Also ends a choice at a line that is indented too little, or that comes too late."""
        choice, allowed_ms = self._choices[update.index], self._body.t_max_predict_ms or 0
        choice.timings.observe(update)
        if self._body.n_indent:
            _stop_at_dedent(choice, update, self._body.n_indent)
        if "\n" in update.text:
            choice.has_new_line = True
            if 0 < allowed_ms < 1000 * choice.timings.output_s:
                update.text = update.text[: update.text.index("\n") + 1]  # It may hold many tokens.
                update.finish_reason, update.stop_reason = "length", None

    def whole(self, outputs: Sequence[Update]) -> Any:
        results = [partial(self._result, output, is_whole=True) for output in outputs]
        return results if len(results) > 1 else results[0]

    def chunks(self, update: Update) -> Iterator[Json]:
        choice = self._choices[update.index]
        choice.num_sent += len(update.token_ids)
        if update.token_ids or update.text:
            chunk = self._common(update, choice.num_sent) | self._probabilities(update)
            chunk |= {"content": update.text, "tokens": update.token_ids, "stop": False}
            if self._body.timings_per_token:
                chunk["timings"] = choice.timings.report()
            yield chunk
        if update.finish_reason:
            yield self._result(update, is_whole=False)

    def failure(self, status: int, message: str) -> Json:
        return llama_server_error_body(status, message)

    def _common(self, update: Update, num_predicted: int) -> Json:
        return {
            "index": update.index,
            "id_slot": NO_SLOT,
            "tokens_predicted": num_predicted,
            "tokens_evaluated": self._choices[update.index].timings.num_prompt,
        }

    def _result(self, last: Update, *, is_whole: bool) -> Json:
        """A stream's last chunk repeats none of its output."""
        choice, body = self._choices[last.index], self._body
        timings, word = choice.timings, last.stop_reason if type(last.stop_reason) is str else ""
        is_cut = last.finish_reason == "length"
        is_at_limit = is_cut and timings.num_output == choice.request.max_tokens
        own = {"stream": not is_whole, "timings_per_token": bool(body.timings_per_token)}
        result = self._common(last, timings.num_output) | {
            "content": last.text if is_whole else "",
            "tokens": last.token_ids if is_whole and body.return_tokens else [],
            "stop": True,
            "model": self._model,
            "generation_settings": generation_settings(self._params) | own,
            "prompt": choice.prompt,
            "has_new_line": choice.has_new_line,
            "truncated": is_at_limit and choice.request.max_tokens != self._params.max_tokens,
            "stop_type": "limit" if is_cut else "word" if word else "eos",
            "stopping_word": word,
            "tokens_cached": timings.num_prompt + max(0, timings.num_output - 1),
            "timings": timings.report(),
            **(self._probabilities(last) if is_whole else {}),
        }
        return _selected(result, body.response_fields) if body.response_fields else result

    def _probabilities(self, update: Update) -> Json:
        rows = [partial(self._row, row) for row in update.logprobs]
        return {"completion_probabilities": rows} if rows else {}

    def _row(self, row: SampledToken) -> Json:
        """A chat's entry for a token, with ids."""
        entry = chat_logprobs(self._tokenizer, [row])[0]()
        for each, (token_id, _) in zip(entry["top_logprobs"], row.top, strict=True):
            each["id"] = token_id
        return {"id": row.token_id, **entry}


def _stop_at_dedent(choice: _Choice, update: Update, least: int) -> None:
    """Cuts the text after the indentation of the first new line that has less than `least`."""
    text = choice.line_start + update.text
    for line in re.finditer(r"\n[ \t]*", text):
        if line.end() == len(text):
            choice.line_start = line[0]
            return
        if len(line[0]) <= least:
            update.text = text[len(choice.line_start) : line.end()]
            update.finish_reason, update.stop_reason = "length", None
            return
    choice.line_start = ""


def _selected(result: Json, paths: Sequence[str]) -> Json:
    """The fields at these paths, such as `timings/prompt_n`, each under its whole path."""
    found = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            found[path] = value
    return found
