"""Writes a reply as Anthropic's message, whole or as events."""

import uuid
from collections.abc import Iterator

from sapwood.chat.parts import Part
from sapwood.chat.processor import PreparedChat
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.server.errors import anthropic_error_body
from sapwood.server.fields.bodies import Json
from sapwood.server.replies.base import PartsReply, read_arguments
from sapwood.text.tokenizer import Tokenizer

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
# Clients drop thinking that has no signature. This thinking is plain, with nothing to sign.
SIGNATURE = "unsigned"


class MessageReply(PartsReply):
    """Writes each part of a reply as a content block."""

    def __init__(
        self, turn: PreparedChat, request: RequestSpec, tokenizer: Tokenizer, model: str
    ) -> None:
        super().__init__(turn, request, tokenizer)
        self._head: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "model": model}
        if turn.document_order:
            self._head["document_order"] = turn.document_order

    def snapshot(self) -> Json:
        content = [_block(part, part.text) for part in self.parser.parts]
        return self._head | {
            "role": "assistant",
            "content": content,
            **self._ending(),
            "usage": self._usage(),
        }

    def begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.snapshot()}

    def open_part(self, index: int, part: Part) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": index, "content_block": _block(part, "")}

    def extend_part(self, index: int, part: Part, text: str) -> Iterator[Json]:
        kind, key = DELTAS[part.kind]
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, key: text}}

    def close_part(self, index: int, part: Part) -> Iterator[Json]:
        if part.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, status: int, message: str) -> Json:
        return anthropic_error_body(status, message)

    def _ending(self) -> Json:
        if self.parser.finish_reason == "stop" and isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        return {
            "stop_reason": STOP_REASONS.get(self.parser.finish_reason or ""),
            "stop_sequence": None,
        }

    def _usage(self) -> Json:
        return {
            "input_tokens": self.num_prompt - self.num_cached,
            "cache_read_input_tokens": self.num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.num_output,
            "output_tokens_details": {"thinking_tokens": self.thinking.num_tokens},
        }


def _block(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and SIGNATURE}
    if part.kind == "text":
        return {"type": "text", "text": text}
    arguments = read_arguments(text) if text and part.is_whole else {}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": arguments}
