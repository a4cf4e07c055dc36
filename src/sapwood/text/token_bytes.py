"""The bytes that a vocabulary's token adds to a text, for each way of writing tokens down."""

import json
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers


def choose_spelling(backend: "tokenizers.Tokenizer") -> Callable[[str], bytes]:
    decoder = json.loads(backend.decoder.__getstate__()) if backend.decoder else {}
    is_byte_level = any(
        step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder])
    )
    return _spell_byte_level if is_byte_level else _spell_sentencepiece


# Byte-level BPE writes a printable byte as itself, and the rest, in order, from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(0x100 + i): bytes([byte]) for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def _spell_byte_level(token: str) -> bytes:
    return b"".join(_BYTE_OF.get(char) or char.encode() for char in token)


def _spell_sentencepiece(token: str) -> bytes:
    if match := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(match[1])
    return token.replace("▁", " ").encode()
