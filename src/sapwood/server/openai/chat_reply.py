"""Writes updates as a chat completion, whole or in chunks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from sapwood.chat.parser import ReplyParser
from sapwood.chat.parts import Delta, Part, as_message, call_object
from sapwood.chat.processor import PreparedChat
from sapwood.core.batch import SampledToken
from sapwood.core.outputs import Update
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.server.fields.bodies import BodyConversation, Json
from sapwood.server.openai.bodies import ChatBody
from sapwood.server.openai.replies import OpenAiReply
from sapwood.server.replies.logprobs import chat_logprobs
from sapwood.server.replies.size_limits import check_prompt_output
from sapwood.server.tools.custom import InputReader
from sapwood.text.thinking import ThinkingCounter
from sapwood.text.tokenizer import Tokenizer


class ChatReply(OpenAiReply):
    """Parses each choice's text into thinking, content and calls, and writes those."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        body: ChatBody,
        model: str,
        tokenizer: Tokenizer,
        requests: Sequence[RequestSpec],
        conversation: BodyConversation,
        turn: PreparedChat,
    ) -> None:
        super().__init__(body, model, tokenizer, requests)
        last, separates = conversation.messages[-1], body.separate_reasoning is not False
        self._echo = last["content"] if body.echo and last["role"] == "assistant" else ""
        # A stream repeats the prompt's fields for each choice, and a whole reply has them once.
        self.num_prompt_logprobs = check_prompt_output(
            requests if body.stream else requests[:1],
            "messages",
            repeats_prompt=bool(body.return_token_ids),
            echo_chars=len(self._echo) * len(requests),
        )
        self._parsers = [
            ReplyParser(turn.reply_format, separates_thinking=separates) for _ in requests
        ]
        self._thinking = [ThinkingCounter(turn.reply_format.thinking, tokenizer) for _ in requests]
        self._shows_reasoning = body.include_reasoning is not False
        self._document_order = (
            {"document_order": turn.document_order} if turn.document_order else {}
        )
        self._shows_logprobs = self.params.logprobs is not None
        self._is_tool_named = conversation.tool_choice.is_named
        self._tools = conversation.toolset
        self._inputs = defaultdict[Part, InputReader](InputReader)  # For calls of custom tools.

    def whole(self, outputs: Sequence[Update]) -> Json:
        choices = []
        for output, parser in zip(outputs, self._parsers, strict=True):
            self.count_usage(output)
            ended, _ = self._parse(output)
            parts = [Part("text", self._echo)] if self._echo else []
            message = as_message([*parts, *filter(self._is_shown, parser.parts)])
            if calls := [self._call(x, x.text) for x in parser.parts if x.kind == "call"]:
                message["tool_calls"] = calls
            choices.append(self.choice(ended, "message", message, self._logprobs(output)))
        return self.wrap_whole(choices) | self.prompt_fields(0, outputs[0].prompt_logprobs)

    def chunks(self, update: Update) -> Iterator[Json]:
        if self.count_usage(update):
            opening = self._partial_chunk(update, {"role": "assistant", "content": self._echo})
            yield opening | self.prompt_fields(0, update.prompt_logprobs)
        update, pieces = self._parse(update)
        deltas: list[Json] = []
        for piece in pieces:
            deltas += self._deltas(update.index, piece)
        if deltas or self.needs_chunk(update):
            last = deltas.pop() if deltas else {"content": ""}
            for delta in deltas:
                yield self._partial_chunk(update, delta)
            yield self.wrap_chunk(self.choice(update, "delta", last, self._logprobs(update)))

    def prompt_fields(self, prompt_index: int, scores: list[SampledToken] | None) -> Json:
        return super().prompt_fields(prompt_index, scores) | self._document_order

    def usage(self) -> Json:
        details = {"reasoning_tokens": sum(x.num_tokens for x in self._thinking)}
        return super().usage() | {"completion_tokens_details": details}

    def _partial_chunk(self, update: Update, delta: Json) -> Json:
        """A chunk with only a delta. An update's last chunk has its logprobs and finish reason."""
        return self.wrap_chunk(self.choice(Update(update.index), "delta", delta))

    def _parse(self, update: Update) -> tuple[Update, list[Delta]]:
        """Returns the update with the chat's finish reason, and what its text adds to each part."""
        parser = self._parsers[update.index]
        self._thinking[update.index].push(update.token_ids)
        pieces, reason = parser.feed(update.text, update.finish_reason), parser.finish_reason
        if reason == "tool_calls" and self._is_tool_named:
            reason = "stop"
        return replace(update, finish_reason=reason) if reason else update, pieces

    def _deltas(self, choice: int, piece: Delta) -> Iterator[Json]:
        part, text, is_first = piece
        if part.kind == "text":
            yield {"content": text}
        elif part.kind == "call":
            index = [x for x in self._parsers[choice].parts if x.kind == "call"].index(part)
            if is_first:
                yield {"tool_calls": [{"index": index, **self._call(part, "")}]}
            if self._tools[part.name].kind == "custom":
                if added := self._inputs[part].feed(text):
                    yield {"tool_calls": [{"index": index, "custom": {"input": added}}]}
            elif text:
                yield {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
        elif self._shows_reasoning:
            yield {"reasoning": text, "reasoning_content": text}

    def _call(self, part: Part, arguments: str) -> Json:
        if self._tools[part.name].kind != "custom":
            return call_object(part, arguments)
        custom = {"name": part.name, "input": InputReader().feed(arguments)}
        return {"id": part.call_id, "type": "custom", "custom": custom}

    def _is_shown(self, part: Part) -> bool:
        return self._shows_reasoning or part.kind != "reasoning"

    def _logprobs(self, update: Update) -> Json | None:
        if not self._shows_logprobs:
            return None
        return {"content": partial(chat_logprobs, self.tokenizer, update.logprobs)}
