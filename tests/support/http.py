"""Plain HTTP, for what the official client will not send or does not show."""

import json
import re
import time
from contextlib import closing
from http.client import HTTPConnection


def begin(port, path, body=None, method=None, headers=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    method = method or ("GET" if body is None else "POST")
    connection.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
    return connection


def exchange(*arguments, **options):
    """The response, and its body: parsed if it is JSON."""
    with closing(begin(*arguments, **options)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    is_json = response.getheader("content-type") == "application/json"
    return response, json.loads(text) if is_json else text


def call(*arguments, **options):
    response, body = exchange(*arguments, **options)
    return response.status, body


def read_port(server):
    """Reads a server process's log until it is ready. Returns its port, and the log so far."""
    log = ""
    while not (ready := re.search(r"serving \S+ at http://127.0.0.1:(\d+)", log)):
        line = server.stderr.readline()
        assert line, log
        log += line
    return int(ready[1]), log


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
