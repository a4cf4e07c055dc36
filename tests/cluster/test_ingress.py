"""What clients see of several replicas."""

import asyncio
import json
import random
import shutil
from contextlib import closing

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from sapwood.cluster import balancer
from sapwood.cluster.calls import ReplicaLostError, ResponseChunk
from sapwood.server.transport import http_protocol
from tests.cluster.local import Cluster
from tests.cluster.remote import finish, samples, total
from tests.support.http import wait_until

COMPLETE, HI = "/v1/completions", [{"role": "user", "content": "hi"}]
STEADY = {"seed": 1, "ignore_eos": True}
SHORT = {"prompt": "the fox", "max_tokens": 6, **STEADY}
LONG = SHORT | {"max_tokens": 1000}


def document(seed):
    return {"prompt": random.Random(seed).choices(range(100, 300), k=400), "max_tokens": 1}


def num_cached(reply):
    return reply[1]["usage"]["prompt_tokens_details"]["cached_tokens"]


def text_of(reply):
    status, body = reply
    assert status == 200, body
    if isinstance(body, dict):
        return body["choices"][0]["text"]
    *chunks, last = body.removeprefix("data: ").split("\n\ndata: ")
    assert last == "[DONE]\n\n"
    return "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)


def holding(cluster, after=0):
    for replica in cluster.replicas.values():
        replica.hold(after)


def busy_one(cluster):
    """Waits for a replica to be in the midst of a step. The others may then run freely."""
    replicas = cluster.replicas.values()
    wait_until(lambda: any(x.scheduler.running for x in replicas))
    busy = next(x for x in replicas if x.scheduler.running)
    for replica in replicas:
        if replica is not busy:
            replica.release()
    return busy


@pytest.fixture(scope="module")
def shared(tiny):
    with Cluster(tiny, api_key=["one", "two"], allowed_origins=["http://page"]) as cluster:
        cluster.add_proxy()
        yield cluster


@pytest.fixture
def cluster(tiny):
    with Cluster(tiny) as cluster:
        yield cluster


def test_every_route_is_reached_and_guarded(shared):
    paths = shared["a"]._app.openapi()["paths"]
    assert len(paths) > 20
    for path, methods in paths.items():
        for method in methods:
            request = path.replace("{", "").replace("}", ""), {}, method.upper()
            status, body = shared.call(*request)
            assert status < 500 and status not in (401, 405) and "'Not Found'" not in str(body)
            is_open = path in ("/", "/health")
            assert shared.call(*request, **{"x-api-key": ""})[0] == (200 if is_open else 401)


def test_headers_come_once(shared):
    for path, body in ((COMPLETE, SHORT), ("/flush_cache", None)):
        with closing(shared.begin(path, body, origin="http://page")) as connection:
            headers = connection.getresponse().headers
        assert headers.get_all("access-control-allow-origin") == ["http://page"]
        assert len(headers.get_all("x-request-id")) == 1


def test_documents_hit_for_their_own_key_until_a_flush(shared):
    def ask_all(key="one"):
        order = random.Random(key).sample(range(4), 4)
        replies = (shared.call(COMPLETE, document(x), **{"x-api-key": key}) for x in order)
        return {num_cached(reply) > 300 for reply in replies}

    assert [ask_all(), ask_all("two"), ask_all(), ask_all("two")] == [{False}] * 2 + [{True}] * 2
    for seed in (0, 0, 1, 2):
        assert shared.call("/cache/explain", document(seed))[1]["cached_tokens"]["device"] == 400
    assert shared.call("/reset_prefix_cache", {}) == (200, {"success": True})
    assert ask_all() == {False}


def test_proxies_agree_on_documents_and_counts_and_a_new_one_learns_them(cluster):
    other = cluster.add_proxy()
    for seed in range(4):
        cluster.call(COMPLETE, document(seed))
    wait_until(lambda: other.ingress.peers.counts()["routed", "new"] == 4)
    cluster.add_proxy()
    for proxy in (1, 2):  # With no memory, they would alternate, and half would miss.
        assert all(
            num_cached(cluster.call(COMPLETE, document(x), proxy=proxy)) > 300 for x in (0, 2, 1, 3)
        )
    for proxy in range(3):
        counts = samples(cluster.call("/metrics", proxy=proxy)[1], "sapwood:routed_requests_total")
        assert counts == {'{reason="new"}': 4, '{reason="prefix"}': 8}


def test_a_proxy_avoids_the_replica_that_another_has_made_busy(cluster):
    other = cluster.add_proxy()
    holding(cluster)
    connection = cluster.begin(COMPLETE, SHORT)
    busy = busy_one(cluster)
    wait_until(lambda: other.balancer.peer_loads)
    assert [cluster.call(COMPLETE, SHORT, proxy=1)[0] for _ in range(3)] == [200] * 3
    busy.release()
    assert finish(connection)[0] == 200
    wait_until(lambda: not other.balancer.peer_loads)


def test_a_leaving_replica_has_the_shutdown_timeout_and_then_its_requests_move(tiny):
    with Cluster(tiny, shutdown_timeout=0.05) as cluster:
        holding(cluster)
        connection = cluster.begin(COMPLETE, SHORT)
        busy = busy_one(cluster)
        cluster.keep({k: x for k, x in cluster.replicas.items() if x is not busy})
        status = finish(connection)[0]
        busy.release()
        assert status == 200


def test_a_flush_fails_if_any_replica_is_busy(cluster):
    connection = cluster.begin(COMPLETE, LONG | {"n": 128, "stream": True})
    with closing(connection):
        connection.getresponse()
        assert cluster.call("/reset_prefix_cache", {}) == (200, {"success": False})
        assert cluster.call("/flush_cache")[0] == 400


@pytest.mark.parametrize("stream", [False, True])
def test_stored_responses_are_found_and_stay_private(shared, stream):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{shared.port}/v1", api_key="one")
    asking = {"model": "m", "max_output_tokens": 4, "extra_body": STEADY}
    first = client.responses.create(input="hi", stream=stream, **asking)
    first = list(first)[-1].response if stream else first
    for _ in range(2):  # Or they would alternate, and one would miss.
        assert client.responses.retrieve(first.id).id == first.id
    for _ in range(2):
        later = client.responses.create(input="and?", previous_response_id=first.id, **asking)
        assert later.usage.input_tokens > first.usage.input_tokens
    for _ in range(2):
        reference = {"type": "item_reference", "id": first.output[0].id}
        client.responses.create(input=[*HI, reference, *HI], **asking)
    for _ in range(2):
        assert shared.call(f"/v1/responses/{first.id}", proxy=1)[0] == 200
    assert shared.call(f"/v1/responses/{first.id}", **{"x-api-key": "two"})[0] == 404
    client.responses.delete(first.id)
    assert shared.call(f"/v1/responses/{first.id}")[0] == 404


def test_a_background_response_outlives_its_call_and_counts_as_load(cluster):
    holding(cluster)
    body = {"input": "hi", "background": True, "max_output_tokens": 4, "ignore_eos": True}
    path = f"/v1/responses/{cluster.call('/v1/responses', body)[1]['id']}"
    busy = busy_one(cluster)
    assert [cluster.call(COMPLETE, SHORT)[0] for _ in range(2)] == [200, 200]
    busy.release()
    wait_until(lambda: cluster.call(path)[1]["status"] == "incomplete")


def test_metrics_and_server_info_cover_every_replica(cluster):
    for _ in range(4):
        cluster.call(COMPLETE, SHORT)
    page = cluster.call("/metrics")[1]
    labels = [f'{{engine="{index}",model_name="m"}}' for index in range(2)]
    assert samples(page, "vllm:generation_tokens_total") == dict.fromkeys(labels, 12)
    assert samples(page, "vllm:e2e_request_latency_seconds_count") == dict.fromkeys(labels, 2)
    assert total(page, "sapwood:routed_requests_total") == 4 and "sapwood:replicas 2.0" in page
    names = [family.name for family in text_string_to_metric_families(page)]
    assert len(names) == len(set(names))
    info = cluster.call("/server_info")[1]
    assert info["dp_size"] == len(info["internal_states"]) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_the_request(cluster, stream):
    holding(cluster, after=2)
    with closing(cluster.begin(COMPLETE, LONG | {"stream": stream})):
        busy = busy_one(cluster)
    wait_until(lambda: not busy.num_requests)
    busy.release()
    page = cluster.call("/metrics")[1]
    assert total(page, "vllm:request_success_total", "abort") == 1
    assert not cluster.proxies[0].balancer.loads


@pytest.mark.parametrize(("stream", "num_steps"), [(False, 0), (False, 3), (True, 0)])
def test_a_request_that_has_not_begun_survives_its_replica(cluster, stream, num_steps):
    expected = text_of(cluster.call(COMPLETE, SHORT))
    holding(cluster, num_steps)
    connection = cluster.begin(COMPLETE, SHORT | {"stream": stream})
    busy_one(cluster).kill()
    assert text_of(finish(connection)) == expected
    assert total(cluster.call("/metrics")[1], "sapwood:retried_requests_total", "lost") == 1
    assert cluster.call("/health")[0] == 200 and len(cluster.proxies[0].balancer.ready()) == 1


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_a_stream_that_is_cut_raises_in_its_own_client(cluster, dialect):
    ask, url = cluster.proxies[0].answer, f"http://127.0.0.1:{cluster.port}"

    async def cut(call, route):
        pieces = ask(call, route)
        yield await anext(pieces)
        await pieces.aclose()
        raise ReplicaLostError("its machine has gone")

    cluster.proxies[0].answer = cut
    holding(cluster, after=3)
    client, asking = (
        openai.OpenAI(base_url=f"{url}/v1", api_key="k"),
        {"model": "m", "stream": True, "extra_body": STEADY},
    )
    if dialect == "chat":
        stream = client.chat.completions.create(messages=HI, **asking)
    elif dialect == "responses":
        stream = client.responses.create(input=HI, **asking)
    else:
        client = anthropic.Anthropic(base_url=url, api_key="k")
        stream = client.messages.create(messages=HI, max_tokens=50, **asking)
    next(stream)
    with pytest.raises((openai.APIError, anthropic.APIError), match="lost partway"):
        list(stream)


def test_a_request_that_kills_replicas_is_given_up(tiny):
    with Cluster(tiny, size=4) as cluster:
        for replica in cluster.replicas.values():
            replica.kill()
        status, body = cluster.call(COMPLETE, SHORT)
        assert status == 503 and "3 replicas were lost" in body["error"]["message"]
        assert sum(x.service.is_alive for x in cluster.replicas.values()) == 1


@pytest.mark.parametrize("is_in_proxy", [True, False])
def test_a_request_that_outlasts_the_shutdown_timeout_is_not_retried(tiny, is_in_proxy):
    with Cluster(tiny, size=1, shutdown_timeout=0) as cluster:
        holding(cluster)
        connection = cluster.begin(COMPLETE, SHORT)
        busy = busy_one(cluster)
        if is_in_proxy:
            cluster.is_stopping = True
            cluster.keep({})
        else:
            cluster.on_loop(cluster.proxies[0].ingress.abort)
        status, body = finish(connection)
        busy.release()
    assert status == 503 and "the server is stopping" in body["error"]["message"]


def test_with_no_replica_requests_wait_for_one_but_not_for_ever(cluster, monkeypatch):
    cluster.keep({})
    assert [cluster.call(path)[0] for path in ("/health", "/flush_cache")] == [503, 503]
    assert cluster.call("/health", None, "HEAD")[0] == 503
    waiting = cluster.begin(COMPLETE, SHORT)
    assert "sapwood:replicas 0.0" in cluster.call("/metrics")[1]
    cluster.add("c")
    assert finish(waiting)[0] == 200
    assert 'engine="0"' in cluster.call("/metrics")[1]

    cluster.keep({})
    monkeypatch.setattr(balancer, "MAX_WAIT_S", 0)
    with closing(cluster.begin(COMPLETE, SHORT)) as connection:
        response = connection.getresponse()
        assert (response.status, response.getheader("retry-after")) == (503, "1")


def test_a_full_replica_passes_requests_on_until_all_are_full(tiny):
    with Cluster(tiny, engine={"max_num_seqs": 1}, max_num_queued_reqs=0) as cluster:
        holding(cluster)
        connections = []
        for replica in cluster.replicas.values():
            connections.append(cluster.begin(COMPLETE, document(0)))
            wait_until(lambda replica=replica: replica.num_requests)
        assert cluster.call(COMPLETE, document(0))[0] == 503
        for replica in cluster.replicas.values():
            replica.release()
        assert [finish(x)[0] for x in connections] == [200, 200]


def test_replicas_share_a_store(tiny, tmp_path):
    with Cluster(tiny, engine={"cache_storage": str(tmp_path)}) as cluster:
        cluster.call(COMPLETE, document(0))
        wait_until(lambda: len(list(tmp_path.glob("v1/*/*"))) >= 25)
        [cold] = [k for k, x in cluster.replicas.items() if not x.service.metrics.num_prompt]
        cluster.keep({cold: cluster.replicas[cold]})
        assert cluster.call("/cache/explain", document(0))[1]["cached_tokens"]["storage"] >= 384


def test_one_capture_holds_each_request_once(tiny, tmp_path):
    with Cluster(tiny, capture=str(path := tmp_path / "capture")) as cluster:
        cluster["a"].is_reachable = False
        for seed in range(3):
            assert cluster.call(COMPLETE, SHORT | {"seed": seed})[0] == 200
    assert [json.loads(x)["body"]["seed"] for x in path.read_text().splitlines()] == [0, 1, 2]


def test_a_client_that_does_not_read_is_dropped(cluster, monkeypatch):
    monkeypatch.setattr(http_protocol, "MAX_UNSENT_BYTES", 10_000)
    ends = []

    async def endless(call, route):
        try:
            yield ResponseChunk(b"first", status=200)
            while True:
                yield ResponseChunk(bytes(1 << 16))
                await asyncio.sleep(0)
        finally:
            ends.append(route)

    cluster.proxies[0].answer = endless
    with closing(cluster.begin(COMPLETE, SHORT)):
        wait_until(lambda: ends)


def adapters_of(cluster):
    return [
        {x.name: x.source for x in replica.service.catalog.adapters.all()}
        for replica in cluster.replicas.values()
    ]


def test_changes_of_adapters_reach_present_absent_and_later_replicas(tiny, adapters):
    engine = {"lora_dir": str(adapters / "full"), "lora_modules": [f"old={adapters}/full/x"]}
    with Cluster(tiny, engine=engine, api_key=["one"]) as cluster:
        loading = {"lora_name": "new", "lora_path": "x"}
        assert [cluster.call("/v1/load_lora_adapter", loading)[0] for _ in range(2)] == [200, 400]
        assert [set(x) for x in adapters_of(cluster)] == [{"old", "new"}] * 2

        cluster["b"].is_reachable = False
        assert cluster.call("/unload_lora_adapter", {"lora_name": "old"})[1]["success"]
        loading |= {"lora_path": "y", "load_inplace": True}
        assert cluster.call("/load_lora_adapter", loading)[1]["success"]
        cluster["b"].is_reachable = True
        cluster.on_loop(cluster["b"].check_health)
        cluster.add("c")
        wait_until(lambda: adapters_of(cluster) == [{"new": "y"}] * 3)
        base, adapted = (
            text_of(cluster.call(COMPLETE, SHORT | {"model": x})) for x in ("m", "new")
        )
        assert base != adapted


def test_an_adapter_that_some_machines_lack(tiny, adapters):
    with Cluster(tiny, engine={"lora_dir": str(adapters / "full")}) as cluster:
        cluster.call("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "x"})
        cluster.add("c", lora_dir=str(adapters / "empty"))
        for seed in range(4):
            assert cluster.call(COMPLETE, document(seed) | {"model": "x"})[0] == 200

        loading = {"lora_name": "y", "lora_path": "y"}
        assert cluster.call("/v1/load_lora_adapter", loading)[0] == 400
        assert adapters_of(cluster) == [{"x": "x"}, {"x": "x"}, {}]
        shutil.copytree(adapters / "full/y", adapters / "empty/y")
        assert cluster.call("/v1/load_lora_adapter", loading)[0] == 200
