"""Turns a reply's tokens into text, a piece at a time."""

import codecs

from sapwood.core.sampling_params import SamplingParams
from sapwood.text.stops import Stop, StopPattern, StopString
from sapwood.text.tokenizer import Tokenizer


class TextStream:
    """Holds back the bytes of an unfinished character, and text that could begin a stop."""

    def __init__(
        self, tokenizer: Tokenizer, params: SamplingParams, *, shows_markers: bool = False
    ) -> None:
        self.stopped_by: str | None = None
        self._tokenizer = tokenizer
        special_ids = tokenizer.control_ids if shows_markers else tokenizer.special_ids
        self._hidden = special_ids if params.skip_special_tokens else frozenset()
        self._keeps_stop = params.include_stop_str_in_output
        self._stops: list[Stop] = [StopString(stop) for stop in params.stop or ()]
        self._stops += [StopPattern(pattern) for pattern in params.stop_regex or ()]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        self._num_sent = 0

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """The text that is now safe to send."""
        if token_id in self._hidden:
            return ""
        piece = self._decoder.decode(self._tokenizer.token_bytes(token_id))
        if not self._stops:
            return piece
        self._text += piece
        text, start = self._text, self._num_sent
        while found := [match for stop in self._stops if (match := stop.find(text, start))]:
            match = min(found)
            if may_stop:
                self.stopped_by = match.stop
                self._text = text[: match.end if self._keeps_stop else match.start]
                return self.flush()
            if match.start == len(text):
                break
            start = match.start + 1  # Too early to count, so it must not be found again.
        return self._send(min(stop.first_possible(text, start) for stop in self._stops))

    def flush(self) -> str:
        """What was held back. A character that the reply's end cut short is left out."""
        return self._send(len(self._text))

    def _send(self, end: int) -> str:
        start, self._num_sent = self._num_sent, end
        return self._text[start:end]
