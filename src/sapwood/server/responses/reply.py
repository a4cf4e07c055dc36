"""Writes a reply as a response object, whole or as events."""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from sapwood.chat.parts import Part
from sapwood.chat.processor import PreparedChat
from sapwood.core.errors import RequestError
from sapwood.core.outputs import Update
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.server.fields.bodies import Json
from sapwood.server.replies.base import PartsReply, read_arguments
from sapwood.server.replies.logprobs import chat_logprobs
from sapwood.server.responses.bodies import ResponsesBody
from sapwood.server.tools.custom import InputReader
from sapwood.server.tools.toolset import Toolset
from sapwood.text.tokenizer import Tokenizer

# By the kind of a part, or for a call by the kind of its tool.
ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "function": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
EVENTS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
MAX_INLINE_ECHO_CHARS = 1 << 18
STATUSES = {None: "in_progress", "length": "incomplete", "abort": "cancelled"}


def _json_size(name: str, value: Any) -> int:
    """The length of a field that the reply repeats. NaN and Infinity are refused, as not JSON."""
    try:
        return len(json.dumps(value, allow_nan=False))
    except ValueError:
        raise RequestError(f"{name} holds a number that is not finite", name) from None


class ResponseReply(PartsReply):
    """Writes each part of a reply as an output item, and calls `on_end` once it is over."""

    keeps_output = True

    def __init__(
        self,
        turn: PreparedChat,
        request: RequestSpec,
        tokenizer: Tokenizer,
        model: str,
        body: ResponsesBody,
        tools: Toolset,
        key: str,
    ) -> None:
        super().__init__(turn, request, tokenizer)
        self.on_end: Callable[[], None] | None = None
        self._key, self.id = key, f"resp_{key}"
        self._tokenizer, self._numbers = tokenizer, itertools.count()
        self._tools, self._inputs = tools, defaultdict[Part, InputReader](InputReader)
        self._error: Json | None = None
        self._is_cancelled = False
        self._unsent_logprobs: list[Any] = []
        self._logprobs: list[Any] = []
        params = request.sampling.params
        echoed = ("instructions", "previous_response_id", "max_output_tokens", "top_logprobs")
        self._head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **{name: getattr(body, name) for name in echoed},
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            "store": body.store is not False,
            "background": bool(body.background),
            "metadata": body.metadata or {},
        }
        num_echoed = sum(_json_size(name, value) for name, value in self._head.items())
        self.is_large = params.logprobs is not None or num_echoed > MAX_INLINE_ECHO_CHARS

    @property
    def status(self) -> str:
        if self._error or self._is_cancelled:
            return "failed" if self._error else "cancelled"
        return STATUSES.get(self.parser.finish_reason, "completed")

    def cancel(self) -> None:
        self._is_cancelled = self._is_cancelled or self.status == "in_progress"

    def snapshot(self) -> Json:
        is_cut = self.status == "incomplete"
        return self._head | {
            "status": self.status,
            "error": self._error,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self.items(),
            "usage": None if self.status == "in_progress" else self._usage(),
        }

    def items(self, *, with_logprobs: bool = True) -> list[Json]:
        items = [self._item(*pair) for pair in enumerate(self.parser.parts)]
        for item in () if with_logprobs else items:
            for content in item.get("content", ()):
                content.pop("logprobs", None)
        return items

    def chunks(self, update: Update) -> Iterator[Json]:
        self._unsent_logprobs += chat_logprobs(self._tokenizer, update.logprobs)
        return super().chunks(update)

    def begin(self) -> Iterator[Json]:
        yield self._event("created", response=self.snapshot())
        yield self._event("in_progress", response=self.snapshot())

    def open_part(self, index: int, part: Part) -> Iterator[Json]:
        item = self._item(index, replace(part, text="", is_whole=False)) | {"status": "in_progress"}
        if part.kind != "call":
            item["content"] = []
        yield self._event("output_item.added", output_index=index, item=item)
        if part.kind != "call":
            empty = self._content(Part(part.kind))
            yield self._event("content_part.added", **self._place(index, part), part=empty)

    def extend_part(self, index: int, part: Part, text: str) -> Iterator[Json]:
        if (kind := self._kind(part)) == "custom":
            text = self._inputs[part].feed(text)
        if not text or kind not in EVENTS:
            return
        fields: Json = {"delta": text}
        if part.kind == "text":
            fields["logprobs"], self._unsent_logprobs = self._unsent_logprobs, []
            self._logprobs += fields["logprobs"]
        yield self._event(f"{EVENTS[kind]}.delta", **self._place(index, part), **fields)

    def close_part(self, index: int, part: Part) -> Iterator[Json]:
        place, kind = self._place(index, part), self._kind(part)
        name = f"{EVENTS.get(kind)}.done"
        if kind == "function":
            yield self._event(name, **place, name=self._tools[part.name].name, arguments=part.text)
        elif kind == "custom":
            yield self._event(name, **place, input=self._inputs[part].text)
        elif part.kind != "call":
            scores: Json = {"logprobs": self._logprobs} if part.kind == "text" else {}
            yield self._event(name, **place, text=part.text, **scores)
            yield self._event("content_part.done", **place, part=self._content(part))
        yield self._event("output_item.done", output_index=index, item=self._item(index, part))

    def end(self) -> Iterator[Json]:
        self.close()  # Stored before its client hears that it is done.
        kind = "completed" if self.status == "completed" else "incomplete"
        yield self._event(kind, response=self.snapshot())

    def failure(self, status: int, message: str) -> Json:
        self._error = {"code": "server_error", "message": message}
        return self._event("failed", response=self.snapshot())

    def close(self) -> None:
        self.cancel()
        if on_end := self.on_end:
            self.on_end = None
            on_end()

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _kind(self, part: Part) -> str:
        return self._tools[part.name].kind if part.kind == "call" else part.kind

    def _place(self, index: int, part: Part) -> Json:
        item_id = f"{ID_PREFIXES[self._kind(part)]}_{self._key}_{index}"
        place = {"item_id": item_id, "output_index": index}
        return place if part.kind == "call" else place | {"content_index": 0}

    def _item(self, index: int, part: Part) -> Json:
        unfinished = "incomplete" if self.status != "in_progress" else "in_progress"
        item = {
            "id": self._place(index, part)["item_id"],
            "status": "completed" if part.is_whole else unfinished,
        }
        if part.kind == "call":
            return item | self._call(part)
        item["content"] = [self._content(part)]
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def _call(self, part: Part) -> Json:
        tool = self._tools[part.name]
        call: Json = {"call_id": part.call_id}
        if tool.kind == "tool_search":
            arguments = read_arguments(part.text) if part.is_whole else {}
            return call | {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": arguments,
            }
        call |= {"name": tool.name, **({"namespace": tool.namespace} if tool.namespace else {})}
        if tool.kind == "custom":
            return call | {"type": "custom_tool_call", "input": InputReader().feed(part.text)}
        return call | {"type": "function_call", "arguments": part.text}

    def _content(self, part: Part) -> Json:
        content: Json = {"type": EVENTS[part.kind], "text": part.text}
        extra = {"annotations": [], "logprobs": list(self._logprobs)}
        return content | extra if part.kind == "text" else content

    def _usage(self) -> Json:
        return {
            "input_tokens": self.num_prompt,
            "input_tokens_details": {"cached_tokens": self.num_cached, "cache_write_tokens": 0},
            "output_tokens": self.num_output,
            "output_tokens_details": {"reasoning_tokens": self.thinking.num_tokens},
            "total_tokens": self.num_prompt + self.num_output,
        }
