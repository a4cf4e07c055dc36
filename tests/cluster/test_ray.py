"""The command, on Ray itself. Starting Ray is slow, so one server lives through all of it."""

import json
import os
import select
import signal
import sys
import time
from contextlib import ExitStack, closing, suppress
from importlib.util import find_spec

import pytest

from tests.cluster.remote import (
    PORT,
    RAY_ADDRESS,
    Remote,
    begin,
    finish,
    samples,
    start_nodes,
    total,
)
from tests.cluster.test_ingress import COMPLETE, LONG, SHORT, document, num_cached, text_of
from tests.support.http import wait_until

pytestmark = pytest.mark.skipif(not find_spec("ray"), reason="needs the cluster extra")
BUILDER = "sapwood.cli.ray_serve:build_app"
RESPOND = {"input": "hi", "max_output_tokens": 2}


def test_from_start_to_sigterm(island, tiny):
    flags = "--device cpu --dp 2 --threads 1 --kv-cache-memory-bytes 50M --shutdown-timeout 600"
    server = Remote(island, tiny, *flags.split(), env={"http_proxy": "http://127.0.0.1:9"})
    assert server.wait_for(2).call("/-/healthz") == (200, "success")  # Serve's proxy answers.
    assert {os.getpriority(os.PRIO_PROCESS, x) for x in server.pids("")} == {os.nice(0)}
    with closing(server.begin("/version", None, "GET", {"x-request-id": "mine"})) as connection:
        assert connection.getresponse().headers.get_all("x-request-id") == ["mine"]
    assert server.call("/" + "x" * 9000)[0] == 414
    assert server.call(COMPLETE, SHORT | {"padding": "x" * (5 << 20)})[0] == 200

    hits = [num_cached(server.call(COMPLETE, document(x))) > 300 for x in (0, 1, 1, 0, 0, 1)]
    assert hits == [False] * 2 + [True] * 4
    expected = text_of(server.call(COMPLETE, SHORT))

    with closing(server.begin(COMPLETE, LONG | {"n": 128, "stream": True})) as abandoned:
        assert abandoned.getresponse().readline().startswith(b"data: {")
    wait_until(lambda: total(server.metrics(), "vllm:request_success_total", "abort") == 128)

    # A stopped replica takes its share of the requests, and begins none of them.
    os.kill(victim := server.pids("ServeReplica")[0], signal.SIGSTOP)
    connections = [server.begin(COMPLETE, SHORT | {"stream": x > 2}) for x in range(6)]
    select.select([x.sock for x in connections], [], [], 120)
    os.kill(victim, signal.SIGKILL)
    assert [text_of(finish(x)) for x in connections] == [expected] * 6
    assert total(server.metrics(), "sapwood:retried_requests_total", "lost") > 0
    labels = samples(server.wait_for(2).metrics(), "vllm:num_requests_running")
    assert sorted(x.split(",")[0] for x in labels) == ['{engine="0"', '{engine="1"']

    with closing(server.begin(COMPLETE, LONG | {"n": 2, "stream": True})) as draining:
        response = draining.getresponse()
        server.process.terminate()
        assert response.read().count(b'"finish_reason":"length"') == 2
    assert server.process.wait(120) == 0, server.log()
    wait_until(lambda: not island.processes())


def eventually(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.25)


@pytest.mark.skipif(not os.environ.get("SAPWOOD_TEST_NODES"), reason="starts Ray's nodes again")
def test_serves_tools_on_two_nodes(island, tiny, adapters):
    start_nodes(island, 1)

    def tool(*words):
        return island.start(
            [sys.executable, "-c", "import ray.serve.scripts as s; s.cli()", *words]
        )

    def call(path, body=None, node=0, key="k"):
        return finish(begin(island.connect(PORT + node), path, body, None, {"x-api-key": key}))

    def has_replicas(count, prefix, node):
        with suppress(ConnectionError):
            return f"sapwood:replicas {count}.0" in call(f"{prefix}/metrics", node=node)[1]

    args = {"model": str(tiny), "threads": 1, "kv-cache-memory-bytes": "8M", "api-key": "k"}
    args |= {"dp": 2, "lora-dir": str(adapters / "full"), "capture": str(island.home / "capture")}
    application = {"import_path": BUILDER, "route_prefix": "/llm", "args": args}
    (config := island.home / "config.yaml").write_text(json.dumps({"applications": [application]}))
    assert tool("run", "--non-blocking", "--address", RAY_ADDRESS, config).wait() == 0
    eventually(lambda: has_replicas(2, "/llm", 0) and has_replicas(2, "/llm", 1))
    assert call("/llm/v1/models", node=1, key="wrong")[0] == 401
    path = f"/llm/v1/responses/{call('/llm/v1/responses', RESPOND)[1]['id']}"
    assert [call(path, node=1)[0] for _ in range(2)] == [200, 200]
    assert len((island.home / "capture").read_text().splitlines()) == 1
    assert call("/llm/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "x"}, 1)[0] == 200

    # The same application, with another key and all its replicas new.
    eager = {"target_ongoing_requests": 1, "upscale_delay_s": 0, "look_back_period_s": 1}
    eager |= {"metrics_interval_s": 0.5}
    args |= {"dp": 1, "api-key": "new", "max-replicas": 2, "autoscaling-config": json.dumps(eager)}
    words = [f"{name}={value}" for name, value in args.items()]
    running = tool("run", "--address", RAY_ADDRESS, BUILDER, *words)
    eventually(lambda: call(COMPLETE, SHORT | {"model": "x"}, key="new")[0] == 200)
    assert call(COMPLETE, SHORT)[0] == 401

    # The route is taken, so the command listens itself.
    flags = f"--ray-address {RAY_ADDRESS} --threads 1 --kv-cache-memory-bytes 8M"
    beside = Remote(island, tiny, *flags.split(), port=PORT + 100).wait_for(1)
    assert beside.call(COMPLETE, SHORT)[0] == 200 and "the only way in" in beside.log()
    beside.process.terminate()
    assert beside.process.wait(120) == 0, beside.log()
    assert call(COMPLETE, SHORT, key="new")[0] == 200 and running.poll() is None

    # Serve's autoscaler sees the requests that an ingress sends.
    busy = COMPLETE, LONG | {"n": 128, "stream": True}, None, {"x-api-key": "new"}
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(closing(begin(island.connect(PORT), *busy)))
        eventually(lambda: "sapwood:replicas 2.0" in call("/metrics", key="new")[1])


@pytest.mark.skipif(not os.environ.get("SAPWOOD_TEST_NODES"), reason="starts Ray's nodes again")
def test_a_replica_across_two_nodes_is_replaced_when_a_rank_dies(island, tiny):
    start_nodes(island, 1)
    flags = f"--ray-address {RAY_ADDRESS} --device cpu --backend torch --pp 2"
    server = Remote(island, tiny, *flags.split(), "--kv-cache-memory-bytes", "8M").wait_for(1)
    expected = text_of(server.call(COMPLETE, SHORT))
    [first], [host] = server.pids("ServeReplica"), server.pids("RankHost")
    os.kill(host, signal.SIGKILL)
    assert text_of(server.call(COMPLETE, SHORT)) == expected  # It waits for the new replica.
    assert first not in server.pids("ServeReplica")
