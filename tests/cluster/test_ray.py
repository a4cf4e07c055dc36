"""The command, on Ray itself. Starting Ray is slow, so one server lives through all of it."""

import os
import select
import signal
from contextlib import closing
from importlib.util import find_spec

import pytest

from tests.cluster.remote import Remote, finish, total
from tests.cluster.test_gateway import COMPLETE, LONG, SHORT, document, num_cached, text_of
from tests.support.http import wait_until

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the cluster extra")


def test_from_start_to_sigterm(island, tiny):
    flags = "--device cpu --dp 2 --threads 1 --kv-cache-memory-bytes 50M --shutdown-timeout 600"
    server = Remote(island, tiny, *flags.split()).wait_for(2)

    hits = [num_cached(server.call(COMPLETE, document(x))) > 300 for x in (0, 1, 1, 0, 0, 1)]
    assert hits == [False] * 2 + [True] * 4
    expected = text_of(server.call(COMPLETE, SHORT))

    with closing(server.begin(COMPLETE, LONG | {"n": 128, "stream": True})) as abandoned:
        assert abandoned.getresponse().readline().startswith(b"data: {")
    wait_until(lambda: total(server.metrics(), "vllm:request_success_total", "abort") == 128)

    # A stopped replica takes its share of the requests, and begins none of them.
    os.kill(victim := server.replica_pids()[0], signal.SIGSTOP)
    connections = [server.begin(COMPLETE, SHORT | {"stream": x > 2}) for x in range(6)]
    select.select([x.sock for x in connections], [], [], 120)
    os.kill(victim, signal.SIGKILL)
    assert [text_of(finish(x)) for x in connections] == [expected] * 6
    assert total(server.metrics(), "sapwood:retried_requests_total", "lost") > 0
    server.wait_for(2)

    with closing(server.begin(COMPLETE, LONG | {"n": 2, "stream": True})) as draining:
        response = draining.getresponse()
        server.process.terminate()
        assert response.read().count(b'"finish_reason":"length"') == 2
    assert server.process.wait(120) == 0, server.log()
    wait_until(lambda: not island.processes())
