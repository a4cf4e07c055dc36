"""How a dialect writes the engine's updates."""

import json
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from sapwood.chat.parser import ReplyParser
from sapwood.chat.parts import Part
from sapwood.chat.processor import PreparedChat
from sapwood.core.outputs import Update
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.server.errors import encode, error_body
from sapwood.server.fields.bodies import Json
from sapwood.text.thinking import ThinkingCounter
from sapwood.text.tokenizer import Tokenizer

_NOT_ASCII = re.compile(r"[^\0-\x7f]+")


class Reply(ABC):
    """Writes one body's updates in a dialect, whole or as the chunks of a stream."""

    content_type = b"text/event-stream; charset=utf-8"  # Of a stream.
    last_frame = b""  # What follows a stream's last chunk.
    is_large = False  # Whether a chunk can take too long to write on the event loop.
    keeps_output = False  # Whether it gathers all of the output even as it streams.
    num_prompt_logprobs = 0

    def observe(self, update: Update) -> None:  # noqa: B027
        """Sees each update as it arrives. It may cut its text, and end its choice with a reason."""

    @abstractmethod
    def whole(self, outputs: Sequence[Update]) -> Json:
        """The reply that is not streamed. `outputs` has each choice's updates, joined."""

    @abstractmethod
    def chunks(self, update: Update) -> Iterable[Json]:
        """The chunks of a stream that one update makes."""

    def frames(self, updates: Sequence[Update]) -> bytes:
        """What to send for all the updates that have come since the last chunk was sent."""
        return b"".join([self.frame(chunk) for x in updates for chunk in self.chunks(x)])

    def last_chunks(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def failure(self, status: int, message: str) -> Json:
        """The chunk that ends a stream whose request has failed."""

    def frame(self, chunk: Json) -> bytes:
        """One chunk as a server-sent event."""
        return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), encode_chunk(chunk))

    def close(self) -> None:  # noqa: B027
        """Called last, however the reply ended."""


class DataReply(Reply):
    """A reply in a dialect whose server-sent events have no names."""

    last_frame = b"data: [DONE]\n\n"

    def frame(self, chunk: Json) -> bytes:
        return b"data: %b\n\n" % encode_chunk(chunk)

    def failure(self, status: int, message: str) -> Json:
        return error_body(status, message)


class PartsReply(Reply):
    """A reply of one choice, whose parts are each opened, extended and closed in turn."""

    def __init__(self, turn: PreparedChat, request: RequestSpec, tokenizer: Tokenizer) -> None:
        self.parser = ReplyParser(turn.reply_format)
        self.thinking = ThinkingCounter(turn.reply_format.thinking, tokenizer)
        self.num_prompt = len(request.prompt.token_ids)
        self.num_cached = self.num_output = 0
        self.stop_reason: str | int | None = None
        self.has_begun = False
        self._num_opened = 0

    @abstractmethod
    def snapshot(self) -> Json:
        """The whole reply as it stands so far."""

    @abstractmethod
    def begin(self) -> Iterable[Json]: ...
    @abstractmethod
    def open_part(self, index: int, part: Part) -> Iterable[Json]: ...
    @abstractmethod
    def extend_part(self, index: int, part: Part, text: str) -> Iterable[Json]: ...
    @abstractmethod
    def close_part(self, index: int, part: Part) -> Iterable[Json]: ...
    @abstractmethod
    def end(self) -> Iterable[Json]: ...

    def whole(self, outputs: Sequence[Update]) -> Json:
        for _ in self.chunks(outputs[0]):
            pass
        return self.snapshot()

    def chunks(self, update: Update) -> Iterator[Json]:
        if not self.has_begun:
            self.has_begun, self.num_cached = True, update.num_cached_tokens
            yield from self.begin()
        self.num_output += len(update.token_ids)
        self.stop_reason = update.stop_reason
        self.thinking.push(update.token_ids)
        for part, text, is_first in self.parser.feed(update.text, update.finish_reason):
            if is_first:
                yield from self._close_last()
                self._num_opened += 1
                yield from self.open_part(self._num_opened - 1, part)
            if text:
                yield from self.extend_part(self._num_opened - 1, part, text)
        if update.finish_reason:
            yield from self._close_last()
            yield from self.end()

    def _close_last(self) -> Iterable[Json]:
        index = self._num_opened - 1
        return self.close_part(index, self.parser.parts[index]) if index >= 0 else ()


def encode_chunk(chunk: Json) -> bytes:
    """Does what `encode` does, in a fraction of the time for a small chunk.

    It writes ASCII too, since some clients would end a line at U+0085 or U+2028.
    """
    try:
        data = msgspec.json.encode(chunk)
    except (TypeError, UnicodeError):  # It holds a function, or half of a surrogate pair.
        return encode(chunk)
    if data.isascii():
        return data
    return _NOT_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], data.decode()).encode()


def read_arguments(text: str) -> Json:
    """Parses a whole call's arguments. A number that no double holds would come out as Infinity."""
    return dict(json.loads(text, parse_float=_number, parse_int=_integer))


def _number(text: str) -> float:
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _integer(text: str) -> float:
    return int(text) if len(text) < 300 else _number(text)
