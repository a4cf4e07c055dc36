import json

import pytest

from sapwood.bench.calls import COMPLETIONS, Call
from sapwood.bench.trace import read_trace
from sapwood.core.errors import LoadError

CALLS = [Call(COMPLETIONS, {"prompt": text}) for text in ("a\u2028b", "né")]
LINES = [
    json.dumps({"custom_id": "r", "url": x.route, "body": x.body}, ensure_ascii=False)
    for x in CALLS
]
TEXT = "\n".join(LINES) + "\n"


def read(tmp_path, data):
    (path := tmp_path / "t.jsonl").write_bytes(data)
    warnings = []
    return read_trace(str(path), warnings.append), warnings


@pytest.mark.parametrize(
    "data",
    [
        TEXT.strip().encode(),
        TEXT.replace("\n", "\r\n \r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == (CALLS, [])


@pytest.mark.parametrize("ending", [b"", b"\r\n"])
def test_a_last_line_may_be_cut_anywhere(tmp_path, ending):
    last = r'{"body": {"prompt": "n\u00e9 \"é\"", "echo": true, "n": [-1.5e+3, null]}}'.encode()
    for size in range(1, len(last)):
        if not (ending and last[size - 1] > 127):  # No editor ends a line inside a character.
            calls, [warning] = read(tmp_path, TEXT.encode() + last[:size] + ending)
            assert calls == CALLS
            assert "line 3 is cut off" in warning


@pytest.mark.parametrize("last", ["{'url': 1}", '{"url": oops, "body": {}}', LINES[0] + "x", "end"])
def test_a_bad_last_line_is_not_taken_for_a_cut_one(tmp_path, last):
    with pytest.raises(LoadError, match="line 3: not one JSON object"):
        read(tmp_path, (TEXT + last).encode())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[0][:30].encode(), "not one JSON object"),
        (b"[1]", "expected an object"),
        (b'{"prompt": "n\xe9"}', "not UTF-8"),
        (b'{"version": 2}', "capture version 2 is unknown"),
        (b'{"url": "/v1/embeddings", "body": {}}', "cannot replay '/v1/embeddings'"),
        (b'{"url": "/v1/completions", "body": {}, "time": NaN}', "time must be"),
        (b'{"url": "/v1/completions", "body": {}, "time": 1.7e12}', "time must be in seconds"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(LoadError, match=f"line 4: {cause}"):
        read(tmp_path, TEXT.encode() + b"\n" + line + b"\n" + TEXT.encode())
