"""A chat's retrieved passages, and their place in a prompt whose template has none for them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sapwood.core.errors import RequestError
from sapwood.core.options import DOCUMENT_REUSES

Document = dict[str, Any]  # Usually a title and a text. Some templates read other fields.
MAX_DOCUMENTS, MAX_FIELDS = 10_000, 100_000


def read_documents(given: object, param: str) -> list[Document]:
    """Each is an object, or a string that is its text."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise RequestError(f"{param} must be a list", param)
    if len(given) > MAX_DOCUMENTS:
        raise RequestError(
            f"there are {len(given):,} {param}; the limit is {MAX_DOCUMENTS:,}", param
        )
    if sum(len(x) for x in given if isinstance(x, Mapping)) > MAX_FIELDS:
        raise RequestError(f"the {param} have over {MAX_FIELDS:,} fields", param)
    return [_document(x, f"{param}[{index}]") for index, x in enumerate(given)]


def check_reuse(mode: object) -> None:
    if mode is not None and mode not in DOCUMENT_REUSES:
        problem = f"document_reuse {mode!r:.40} is not supported"
        raise RequestError(f"{problem}: use one of {', '.join(DOCUMENT_REUSES)}", "document_reuse")


def as_shown(document: Document) -> Document:
    """The fields that are not empty, with the text last: the same however a client spells it."""
    fields = [(key, x) for key, x in document.items() if x not in (None, "")]
    return dict(sorted(fields, key=lambda field: field[0] == "text"))


def as_text(documents: Sequence[Document]) -> str:
    """They have no numbers, so a passage's text is the same wherever it stands."""
    lines = []
    for document in documents:
        fields = {key: _plain(x) for key, x in as_shown(document).items()}
        text = [fields.pop("text")] if "text" in fields else []
        facts = (f"<{key}>{x}</{key}>" for key, x in fields.items())
        lines += ["<document>", *facts, *text, "</document>"]
    return "\n".join(lines)


def _document(given: object, where: str) -> Document:
    if isinstance(given, str):
        return {"text": given}
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise RequestError(f"{where} must be a string, or an object with a title and a text", where)
    try:
        json.dumps(document := dict(given))
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"{where} may hold only what JSON can", where) from None
    return document


def _plain(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
