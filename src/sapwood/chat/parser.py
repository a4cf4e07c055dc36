"""Reads one reply's text as thinking, then text, then calls."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sapwood.chat.calls.base import CallFormat
from sapwood.chat.parts import Delta, Kind, Part
from sapwood.chat.scanner import NEVER, Reading, Scanner
from sapwood.chat.tools import Tool
from sapwood.core.constraints import Thinking

GAP = r"\s{0,4}"  # Whitespace that may come before a call, and is dropped.
MAX_NEWLINES = 2  # Up to this many newlines after thinking are dropped.


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold."""

    thinking: Thinking | None
    format: CallFormat
    tools: Sequence[Tool]
    has_free_text: bool  # If not, only the start of the answer can open a call.


class ReplyParser:
    """Splits one choice's streamed text into thinking, text and tool calls."""

    def __init__(self, reply_format: ReplyFormat, *, separates_thinking: bool = True) -> None:
        self._reply_format = reply_format
        self._thinking_kind: Kind = "reasoning" if separates_thinking else "text"
        self._scanner = Scanner()
        self._reading = self._read()
        self._is_in_call = False
        self.parts = self._scanner.parts
        # Set when the reply ends: the engine's reason, tool_calls, or length for half a call.
        self.finish_reason: str | None = None

    def feed(self, text: str, finish_reason: str | None = None) -> list[Delta]:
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
        scanner, reply_format = self._scanner, self._reply_format
        write_text = partial(scanner.write, "text")
        if reply_format.thinking:
            yield from self._read_thinking(reply_format.thinking)
        if not reply_format.tools:
            has_calls = False
        elif reply_format.format.marker and reply_format.has_free_text:
            has_calls = yield from scanner.until(
                GAP + re.escape(reply_format.format.marker), write_text
            )
        else:
            beginning = f"{GAP}(?:{reply_format.format.beginning(reply_format.tools)})"
            has_calls = (yield from scanner.peek(beginning)) is not None
        if has_calls:
            yield from self._read_calls()
        else:
            yield from scanner.until(NEVER, write_text)

    def _read_thinking(self, thinking: Thinking) -> Reading[None]:
        scanner, write = self._scanner, partial(self._scanner.write, self._thinking_kind)

        def pass_over(pattern: str) -> Reading[bool]:
            if (match := (yield from scanner.take(pattern))) and self._thinking_kind == "text":
                write(match[0])
            return match is not None

        if (
            not (yield from pass_over(rf"\n?{re.escape(thinking.opening)}"))
            and not thinking.is_open
        ):
            return
        yield from pass_over(r"\n")
        closing = rf"\n?{re.escape(thinking.closing)}"
        call = f"|{GAP}{re.escape(thinking.call_marker)}" if thinking.call_marker else ""
        yield from scanner.until(closing + call, write)
        if (yield from pass_over(closing)):
            for _ in range(MAX_NEWLINES):
                yield from pass_over(r"\n")

    def _read_calls(self) -> Reading[None]:
        scanner, form = self._scanner, self._reply_format.format
        tools = {tool.name: tool for tool in self._reply_format.tools}
        self._is_in_call = True
        while head := (yield from scanner.skip_to(form.head)):
            scanner.begin(call := Part("call", name=head["name"], call_id=form.new_id()))
            call.is_whole = yield from form.read_arguments(scanner, tools[call.name])
            self._is_in_call = not call.is_whole
