"""Reads captures and OpenAI batch files: one request to a line."""

import codecs
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sapwood.bench.calls import ROUTES, Call
from sapwood.core.errors import LoadError

VERSION = 1  # The newest format of capture that can be read.
MAX_TIME_S = 1e11  # A date past this was written in milliseconds.


def read_trace(path: str, warn: Callable[[str], None]) -> list[Call]:
    """The requests, in order of arrival if all of them say when that was."""
    lines = _lines(path)
    last = max((number for number, line in enumerate(lines, 1) if line), default=0)
    calls = []
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            calls.append(_call(json.loads(line)))
        except json.JSONDecodeError as error:
            if number != last or not _is_cut(line, error):
                cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                raise LoadError(
                    f"{path}, line {number}: not one JSON object, as each line must be: {cause}"
                ) from None
            warn(f"{path}, line {number} is cut off, and was left out.")
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{path}, line {number}: {error}") from None
    if not calls:
        raise LoadError(f"{path} holds no requests")
    if all(call.time_s is not None for call in calls):
        calls.sort(key=lambda call: call.time_s or 0)
    return calls


def _is_cut(line: str, error: json.JSONDecodeError) -> bool:
    """Whether a line is a JSON object that stops early, even inside a string or a number."""
    if not line.startswith("{") or error.msg.startswith("Extra"):
        return False
    return error.msg.startswith("Unterm") or bool(re.fullmatch(r"[\w.+\\-]*", line[error.pos :]))


def _lines(path: str) -> list[str]:
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    try:  # Incrementally, since a cut may fall inside a character.
        text = codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise LoadError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
    # Not splitlines: JSON strings may hold U+2028. Joined files have a BOM in the middle.
    return [line.strip("\ufeff \t\r") for line in re.split(r"\r*\n|\r", text)]


def _call(record: Any) -> Call:
    if not isinstance(record, dict):
        raise ValueError("expected an object with url and body")
    if (version := record.get("version", VERSION)) != VERSION:
        raise ValueError(
            f"capture version {version!r:.40} is unknown; this reads version {VERSION}"
        )
    route, body, time_s = record.get("url"), record.get("body"), record.get("time")
    if not isinstance(body, dict) or not isinstance(route, str):
        raise ValueError("expected an object with url and body")
    if (known := "/v1/" + route.strip("/").removeprefix("v1/")) not in ROUTES:
        raise ValueError(f"cannot replay {route!r:.80}; url must be one of {', '.join(ROUTES)}")
    if time_s is not None and not (type(time_s) in (int, float) and 0 <= time_s < MAX_TIME_S):
        raise ValueError(f"time must be in seconds, not {time_s!r:.40}")
    return Call(known, body, time_s)
