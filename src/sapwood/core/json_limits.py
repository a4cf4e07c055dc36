"""Bounds the work of parsing a client's JSON, which holds the GIL from start to end."""

import numpy as np

from sapwood.core.errors import RequestError

MAX_DEPTH, MAX_CONTAINERS = 256, 200_000
MAX_VALUES = 1_200_000  # The ids of a prompt of a million tokens fit.
MAX_KEYS = 300_000  # A bias for each token of any vocabulary fits.
# The bytes by which each kind of thing is counted, and its limit.
COUNTED = (
    (b",", MAX_VALUES, "values"),
    (b":", MAX_KEYS, "keys"),
    (b".eE", MAX_KEYS, "fractions, exponents and booleans"),
)
LONG_DIGITS, MAX_LONG_DIGIT_RUNS = 32, 10_000  # Parsing a number is quadratic in its length.
VALUE_BYTES = 64  # Of a small Python object, and its place in a list.

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\1\1\xff\xff")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"000000000")


def check_json(data: bytes | bytearray, name: str, param: str | None = None) -> int:
    """Reads only the punctuation outside strings. `name` is the data's name in errors.

    Returns about how many bytes the parsed value will take.
    """
    if len(data) <= MAX_KEYS and data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return len(data) + VALUE_BYTES * data.count(b",")
    cells = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = cells[~np.logical_xor.accumulate(cells == ord('"'))].tobytes()
    steps = np.frombuffer(outside.translate(_STEPS, _NOT_BRACKETS), np.int8)
    if len(steps) > 2 * MAX_CONTAINERS:
        raise RequestError(f"{name} has over {MAX_CONTAINERS:,} lists and objects", param)
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise RequestError(f"{name} nests deeper than the limit of {MAX_DEPTH}", param)
    for marks, limit, things in COUNTED:
        if sum(map(outside.count, marks)) > limit:
            raise RequestError(f"{name} has over {limit:,} {things}", param)
    if outside.translate(_DIGITS_AS_ZERO).count(b"0" * LONG_DIGITS) > MAX_LONG_DIGIT_RUNS:
        raise RequestError(f"{name} has too many numbers of over {LONG_DIGITS} digits", param)
    return len(data) + VALUE_BYTES * (outside.count(b",") + outside.count(b":") + len(steps))
