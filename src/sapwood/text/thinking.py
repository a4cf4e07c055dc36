"""Counts the tokens that a reply spends thinking."""

import codecs
from collections.abc import Iterable

from sapwood.core.constraints import Thinking
from sapwood.text.tokenizer import Tokenizer

TAIL_BYTES = 256  # Longer than any marker.


class ThinkingCounter:
    """Follows a reply's tokens, to know whether it is thinking and for how long it has been."""

    def __init__(self, thinking: Thinking | None, tokenizer: Tokenizer) -> None:
        self.num_tokens = 0  # Those after the opening marker, through the closing one.
        self.is_open = bool(thinking and thinking.is_open)
        self.is_over = thinking is None
        self._thinking, self._tokenizer = thinking, tokenizer
        self._tail = b""

    def push(self, token_ids: Iterable[int]) -> None:
        for token_id in token_ids:
            if self.is_over or self._thinking is None:
                return
            self._tail = self._tail[-TAIL_BYTES:] + self._tokenizer.token_bytes(token_id)
            if self.is_open:
                self.num_tokens += 1
            else:
                opening, text = self._thinking.opening.encode(), self._tail.removeprefix(b"\n")
                self.is_open = text.startswith(opening)
                self.is_over = not self.is_open and not opening.startswith(text)
            markers = (self._thinking.closing, self._thinking.call_marker)
            if self.is_open and any(x and x.encode() in self._tail for x in markers):
                self.is_open, self.is_over = False, True

    def closing_due(self) -> str:
        """The text that ends the thinking, once its budget is spent and no character is cut."""
        if not self.is_open or self._thinking is None or self._thinking.budget is None:
            return ""
        is_whole = codecs.utf_8_decode(self._tail, "ignore", False)[1] == len(self._tail)
        is_due = is_whole and self.num_tokens >= self._thinking.budget
        return f"\n{self._thinking.closing}" if is_due else ""
