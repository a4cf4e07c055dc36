import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from sapwood.bench.calls import ROUTES, short_call
from sapwood.bench.trace import read_trace
from sapwood.core.errors import LoadError
from sapwood.server.middleware import capture
from tests.support.http import call, read_port, wait_until


def test_every_dialect_is_captured_and_replays(smollm, bench, tmp_path):
    path, bodies = tmp_path / "c.jsonl", [short_call(route).body for route in ROUTES]
    command = [sys.executable, "-m", "sapwood", "serve", smollm, "--port", "0", "--capture", path]
    command += ["--device", "cpu", "--threads", "1", "--kv-cache-memory-bytes", "50M"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port, _ = read_port(server)
            assert call(port, "/tokenize", {"prompt": "not generation"})[0] == 200
            assert call(port, ROUTES[0], b"not JSON")[0] == 400
            for route, body in zip(ROUTES, bodies, strict=True):
                assert call(port, route, body)[0] == 200
            wait_until(lambda: path.read_text().count("\n") == 4)
            calls = read_trace(str(path), pytest.fail)
            flags = "--speed 1000 --cache as-is,warm --api-key sk-secret --trace"
            runs = bench(f"127.0.0.1:{port}", flags, path)["runs"]
            server.terminate()
            server.wait(60)
        finally:
            server.kill()
    assert [(x.route, x.body) for x in calls] == list(zip(ROUTES, bodies, strict=True))
    assert path.stat().st_mode & 0o777 == 0o600
    assert "sk-secret" not in path.read_text()
    assert [(run["completed"], run["failed"]) for run in runs] == [(4, 0), (4, 0)]
    assert runs[0]["output_tokens"] >= 4
    assert runs[0]["cached_tokens"] >= runs[0]["prompt_tokens"] - 4 > 0


def test_keys_in_a_body_are_left_out_and_a_restart_appends(tmp_path):
    (path := tmp_path / "c.jsonl").touch(0o644)
    tools = [{"type": "mcp", "authorization": "secret"}]
    body = json.dumps({"api_key": "secret", "cache_salt": "secret", "tools": tools}).encode()
    for time_s in (2, 1):
        with capture.capturing(str(path)) as file:
            file.add(time_s, ROUTES[0], body)
    first, second = read_trace(str(path), pytest.fail)
    assert (first.time_s, second.time_s, first.body["tools"]) == (1, 2, [{"type": "mcp"}])
    assert first.body["cache_salt"] == second.body["cache_salt"]
    assert "secret" not in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("text", ["my notes", '{"version": 2, "time": 1}\n'])
def test_another_file_is_not_added_to(tmp_path, text):
    (path := tmp_path / "other").write_text(text)
    with pytest.raises(LoadError, match="not a capture of version 1"):
        capture.CaptureFile(str(path))
    assert path.read_text() == text


def test_a_full_disk_is_logged_once_and_leaves_whole_lines(tmp_path, monkeypatch, caplog):
    path, write = tmp_path / "c.jsonl", os.write

    def write_to_small_disk(fd, data):
        if not (room := 200 - os.fstat(fd).st_size):
            raise OSError(28, "No space left on device")
        return write(fd, data[:room])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_to_small_disk)
        with capture.capturing(str(path)) as file:
            for time_s in range(9):
                file.add(time_s, ROUTES[0], b"{}")
    assert caplog.messages == [f"stopped capturing to {path}: No space left on device"]
    assert len(read_trace(str(path), pytest.fail)) == 2


def test_a_stuck_disk_blocks_no_request(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(capture, "MAX_BACKLOG_BYTES", 1 << 20)
    monkeypatch.setattr(capture, "CLOSE_TIMEOUT_S", 0)
    os.mkfifo(path := tmp_path / "unread")
    with closing(capture.CaptureFile(str(path))) as file:
        for _ in range(40):
            file.add(0, ROUTES[0], json.dumps({"prompt": "x" * 100_000}).encode())
    assert caplog.messages == [f"stopped capturing to {path}: the disk cannot keep up"]
