"""Gathers the parts of a reply as its text is read."""

from sapwood.chat.parts import Delta, Kind, Part
from sapwood.text.scanner import TextScanner


class ReplyScanner(TextScanner):
    """Holds a reply's unread text, and the parts and deltas read from it so far."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Part] = []
        self.deltas: list[Delta] = []

    def begin(self, part: Part) -> None:
        if self.parts:
            self.parts[-1].is_whole = True
        self.parts.append(part)
        self.deltas.append(Delta(part, "", is_first=True))

    def write(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if not self.parts or self.parts[-1].kind != kind:
            self.begin(Part(kind))
        part = self.parts[-1]
        part.text += text
        if self.deltas and (last := self.deltas[-1]).part is part:
            self.deltas[-1] = last._replace(text=last.text + text)
        else:
            self.deltas.append(Delta(part, text, is_first=False))

    def write_arguments(self, text: str) -> None:
        self.write("call", text)
