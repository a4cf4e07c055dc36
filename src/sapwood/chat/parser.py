"""Reads one reply's text as thinking, then text, then calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sapwood.chat.calls.format import GAP, CallFormat
from sapwood.chat.history import IdStyle, new_call_id
from sapwood.chat.parts import Delta, Kind, Part
from sapwood.chat.probing.layout import ReplyLayout
from sapwood.chat.scanner import ReplyScanner
from sapwood.chat.tools import Tool
from sapwood.core.constraints import Thinking
from sapwood.text.scanner import NEVER, Reading, at_end

MAX_NEWLINES = 4  # Up to this many newlines after thinking are dropped.


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold."""

    thinking: Thinking | None
    layout: ReplyLayout
    formats: Sequence[CallFormat]  # The model may write its calls in any of these.
    tools: Sequence[Tool]  # Those that may be called.
    has_free_text: bool  # If not, only the start of the answer can open a call.
    follows_thinking: bool = False  # The prompt ends with the marker that closes thinking.
    ids: IdStyle = "any"


class ReplyParser:
    """Splits one choice's streamed text into thinking, text and tool calls."""

    def __init__(self, reply_format: ReplyFormat, *, separates_thinking: bool = True) -> None:
        self._reply_format = reply_format
        self._thinking_kind: Kind = "reasoning" if separates_thinking else "text"
        self._scanner = ReplyScanner()
        self._reading = self._read()
        self._is_in_call = False
        self.parts = self._scanner.parts
        # Set when the reply ends: the engine's reason, tool_calls, or length for half a call.
        self.finish_reason: str | None = None

    def feed(self, text: str, finish_reason: str | None = None) -> list[Delta]:
        """Takes the next piece of text, and returns what it adds to the reply's parts."""
        scanner = self._scanner
        scanner.text += text
        scanner.has_ended = finish_reason is not None
        next(self._reading, None)
        if finish_reason == "stop" and self._is_in_call:
            finish_reason = "length"
        elif finish_reason == "stop" and self.parts:
            self.parts[-1].is_whole = True
            finish_reason = "tool_calls" if self.parts[-1].kind == "call" else "stop"
        self.finish_reason = finish_reason
        deltas, scanner.deltas = scanner.deltas, []
        return deltas

    def _read(self) -> Reading[None]:
        """Reads the whole reply. It yields whenever it needs more text, and `feed` resumes it."""
        scanner, reply_format = self._scanner, self._reply_format
        layout, thinking = reply_format.layout, reply_format.thinking
        names = [x.name for x in reply_format.tools]
        triggers = {GAP + x.trigger(names): x.is_anywhere for x in reply_format.formats if names}
        in_text = _any_of(
            [x for x, anywhere in triggers.items() if anywhere and reply_format.has_free_text]
        )
        text_opening = _any_of([re.escape(x) for x in layout.text_openings])
        next_message = NEVER  # Some models write each part of a reply as a message of its own.
        if thinking and layout.text_openings and reply_format.has_free_text:
            opening = _any_of(
                [text_opening, *[re.escape(thinking.opening)] * bool(thinking.opening)]
            )
            next_message = f"{re.escape(thinking.closing)}(?={opening})"
        ending = at_end(re.escape(layout.text_closing) + GAP) if layout.text_closing else NEVER

        for _ in range(MAX_NEWLINES * reply_format.follows_thinking):
            yield from scanner.take(r"\n")
        is_open = bool(thinking and thinking.is_open)
        while True:
            if thinking:
                yield from self._read_thinking(thinking, is_open)
            if (yield from scanner.peek(_any_of(list(triggers)))):
                return (yield from self._read_calls())
            yield from scanner.take(text_opening)
            write = partial(scanner.write, "text")
            yield from scanner.until(_any_of([in_text, next_message, ending]), write)
            if (yield from scanner.peek(in_text)):
                return (yield from self._read_calls())
            if not (yield from scanner.take(next_message)):
                return None
            is_open = False

    def _read_thinking(self, thinking: Thinking, is_open: bool) -> Reading[None]:
        scanner, write = self._scanner, partial(self._scanner.write, self._thinking_kind)

        def pass_over(pattern: str) -> Reading[bool]:
            if (match := (yield from scanner.take(pattern))) and self._thinking_kind == "text":
                write(match[0])
            return match is not None

        opening = rf"\n?{re.escape(thinking.opening)}" if thinking.opening else NEVER
        if not (yield from pass_over(opening)) and not is_open:
            return
        yield from pass_over(r"\n")
        closing = rf"\n?{re.escape(thinking.closing)}"
        call = f"|{GAP}{re.escape(thinking.call_marker)}" if thinking.call_marker else ""
        yield from scanner.until(closing + call, write)
        if (yield from pass_over(closing)):
            for _ in range(MAX_NEWLINES):
                yield from pass_over(r"\n")

    def _read_calls(self) -> Reading[None]:
        scanner, reply_format = self._scanner, self._reply_format
        tools = {tool.name: tool for tool in reply_format.tools}
        self._is_in_call = True
        for call_format in reply_format.formats:
            openings = tuple((call_format.marker + x).lstrip() for x in call_format.opening)
            if head := (yield from scanner.take(GAP + call_format.head_regex(openings))):
                break
        while head and (tool := tools.get(head["name"])):
            call = Part("call", name=tool.name, call_id=new_call_id(reply_format.ids))
            scanner.begin(call)
            self._is_in_call = True
            yield from call_format.read_call(scanner, call, tool)
            self._is_in_call = not call.is_whole
            if not (call.is_whole and call_format.separator):
                break
            head = yield from scanner.take(call_format.head_regex(call_format.separator))


def _any_of(patterns: list[str]) -> str:
    possible = [x for x in patterns if x != NEVER]
    return f"(?:{'|'.join(possible)})" if possible else NEVER
