"""What one connection may send, and how long it may take. The application only counts bytes."""

import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from sapwood.core.server_options import ServerOptions
from sapwood.server.transport import http_protocol, listening
from tests.support.http import call, wait_until

GET = b"GET / HTTP/1.1\r\nHost: x\r\n"
CHUNKED = b"POST /read HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
SHORT_S = 0.3
hung_up = []


async def app(scope, receive, send):
    """/read reads its body, /wait waits for its client to leave, and the rest answer at once."""
    message, size = {"more_body": scope["path"] == "/read"}, 0
    while message.get("more_body"):
        size += len((message := await receive()).get("body", b""))
    if scope["path"] == "/wait":
        while (await receive())["type"] != "http.disconnect":
            pass
        hung_up.append(scope["query_string"])
    body = f"{size} bytes, {len(scope['headers'])} headers".encode()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


@contextmanager
def serving(**options):
    server = listening.create_server(app, ServerOptions(**options))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        try:
            yield bound.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def port():
    with serving() as port:
        yield port


def connect(port, data=b""):
    client = socket.create_connection(("127.0.0.1", port), timeout=5)
    client.sendall(data)
    return client


def read_all(client):
    reply = b""
    with client, suppress(ConnectionResetError):
        while piece := client.recv(1 << 16):
            reply += piece
    return reply


def statuses(reply):
    return [int(x) for x in re.findall(rb"HTTP/1.1 (\d+)", reply)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(b"GET /" + b"a" * 9000, [414], id="url"),
        pytest.param(GET + b"A: " + b"a" * 2**20, [431], id="one header"),
        pytest.param(GET + b"A: " + b"a" * 33_000 + b"\r\n\r\n", [431], id="a whole head"),
        pytest.param(GET + b"A: b\r\n" * 101, [431], id="many headers"),
        pytest.param(b"\r\n" * 2**15, [431], id="blank lines"),
        pytest.param(CHUNKED + b"1;" + b"a" * 2**21, [413], id="extension"),
        pytest.param(CHUNKED + b"1\r\na\r\n" * 2**18, [413], id="tiny chunks"),
        pytest.param(CHUNKED + b"0\r\n" + b"A: b\r\n" * 101, [431], id="trailers"),
        pytest.param(CHUNKED + b"0\r\nA: " + b"a" * 2**21, [413], id="one trailer"),
        pytest.param(b"nonsense\r\n", [400], id="not HTTP"),
        pytest.param((GET + b"\r\n") * 500, [200] * 32, id="pipelined"),
        pytest.param(GET + b"\r\n" + GET + b"A: b\r\n" * 101, [200], id="behind a good one"),
    ],
)
def test_too_much_is_refused_and_the_connection_ends(port, data, expected):
    assert statuses(read_all(connect(port, data))) == expected


def test_requests_within_the_limits_share_a_connection(port):
    large = b"POST /read HTTP/1.1\r\nA: " + b"a" * 30_000 + b"\r\nContent-Length: 3000000\r\n\r\n"
    chunked = CHUNKED + b"1;x=y\r\na\r\n" * 1000 + b"0\r\nX-Api-Key: late\r\n\r\n"
    data = (large + bytes(3_000_000) + chunked) * 3 + GET + b"Connection: close\r\n\r\n"
    found = re.findall(rb"(\d+) bytes, (\d) headers", read_all(connect(port, data)))
    assert found == [(b"3000000", b"2"), (b"1000", b"1")] * 3 + [(b"0", b"2")]


@pytest.mark.parametrize(
    ("first", "drip", "expected"),
    [
        pytest.param(b"", b"", [], id="nothing"),
        pytest.param(GET + b"A: ", b"a", [408], id="head"),
        pytest.param(GET + b"\r\n" + GET + b"A: ", b"a", [200, 408], id="second head"),
        pytest.param(GET + b"\r\n", b"\r\n", [200], id="blank lines"),
        pytest.param(GET + b"Content-Length: 9999\r\n\r\n", b"a", [200], id="unread body"),
    ],
)
def test_dripping_does_not_put_off_a_deadline(port, monkeypatch, first, drip, expected):
    monkeypatch.setattr(http_protocol, "HEAD_S", SHORT_S)
    monkeypatch.setattr(http_protocol, "DISCARD_S", SHORT_S)
    reply, began = b"", time.monotonic()
    with connect(port, first) as client, suppress(ConnectionError):
        client.settimeout(0.05)
        while time.monotonic() < began + 5:
            try:
                if not (piece := client.recv(1 << 16)):
                    break
                reply += piece
            except TimeoutError:
                client.sendall(drip)
    assert SHORT_S * 0.9 < time.monotonic() - began < 4
    assert statuses(reply) == expected


def test_an_endless_body_that_nothing_reads_is_cut_off(port):
    head = GET + b"Content-Length: 99999999999\r\n\r\n"
    with connect(port, head) as client, pytest.raises(ConnectionError):
        for _ in range(200):
            client.sendall(bytes(1 << 20))


def test_a_slow_reply_has_no_deadline_and_learns_when_its_client_leaves(port, monkeypatch):
    monkeypatch.setattr(http_protocol, "HEAD_S", SHORT_S)
    with connect(port, b"GET /wait?slow HTTP/1.1\r\n\r\n" + GET + b"\r\n" + GET):
        time.sleep(2 * SHORT_S)
        assert b"slow" not in hung_up
    wait_until(lambda: b"slow" in hung_up)


def test_idle_connections_make_room_and_busy_ones_do_not(monkeypatch):
    monkeypatch.setattr(http_protocol, "MAX_CONNECTIONS", 4)
    with serving(max_num_queued_reqs=1) as port, ExitStack() as stack:
        idle = [stack.enter_context(connect(port)) for _ in range(4)]
        assert call(port, "/")[0] == 200
        assert read_all(idle[0]) == b""
        for _ in range(4):
            stack.enter_context(connect(port, b"GET /wait HTTP/1.1\r\n\r\n"))
            time.sleep(0.1)
        assert call(port, "/")[0] == 503


@pytest.mark.parametrize("num_other_files", [0, 40])
def test_running_out_of_file_descriptors_does_not_end_the_server(num_other_files):
    script = f"""
import os, resource, socket
from tests.server.test_connections import ServerOptions, app, listening
resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))
files = [os.dup(0) for _ in range({num_other_files})]
bound = socket.create_server(("127.0.0.1", 0), backlog=512)
print(bound.getsockname()[1], flush=True)
listening.create_server(app, ServerOptions()).run([bound])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            assert call(port, "/")[0] == 200
            with ExitStack() as stack:
                for _ in range(200):
                    stack.enter_context(connect(port))
                time.sleep(SHORT_S)
                if not num_other_files:
                    assert call(port, "/")[0] == 200
            time.sleep(SHORT_S)
            assert call(port, "/")[0] == 200
        finally:
            server.kill()


@pytest.mark.parametrize("cut", [0, 5])
def test_an_offer_of_http_2_is_ignored_and_its_body_is_read(port, cut):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    request = b"POST /read HTTP/1.1\r\n%bContent-Length: 5\r\n\r\nhello" % offer
    with connect(port) as client:
        for _ in range(2):
            client.sendall(request[: len(request) - cut])
            time.sleep(0.01)
            client.sendall(request[len(request) - cut :])
            reply = b""
            while not reply.endswith(b"headers"):
                reply += client.recv(1000) or pytest.fail("the connection was closed")
            assert reply.endswith(b"5 bytes, 3 headers")


def test_a_tunnel_is_refused(port):
    with connect(port, b"CONNECT x:1 HTTP/1.1\r\n\r\n") as client:
        assert client.recv(1000).startswith(b"HTTP/1.1 405")
