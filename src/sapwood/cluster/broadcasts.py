"""The routes that concern every replica."""

import asyncio
import contextvars
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Mapping

from fastapi import Response
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from sapwood.cluster.calls import HttpRequest, Replicas, ResponseChunk
from sapwood.cluster.peers import Peers
from sapwood.cluster.routing_key import json_object
from sapwood.core.errors import BusyError
from sapwood.server.errors import json_response, unavailable
from sapwood.server.monitoring.metrics import MergedMetrics
from sapwood.server.routes.status import METRICS_TYPE

logger = logging.getLogger(__name__)

# What an ingress does, and replicas are told not to.
INGRESS_SETTINGS = ("capture", "allowed_origins", "enable_log_requests")
LOAD_ROUTES = ("/v1/load_lora_adapter", "/load_lora_adapter")
ADAPTER_ROUTES = (*LOAD_ROUTES, "/v1/unload_lora_adapter", "/unload_lora_adapter")
COUNTERS = {"routed": "Requests sent, by why they went there.", "retried": "Requests sent again."}
SCRAPE_TIMEOUT_S, CHANGE_TIMEOUT_S = 5, 120


class Broadcasts:
    """Asks all the replicas, and makes one reply of theirs."""

    def __init__(self, replicas: Replicas, peers: Peers) -> None:
        self._replicas, self._balancer, self._peers = replicas, replicas.balancer, peers
        self._changing = asyncio.Lock()
        self.routes: dict[tuple[str, str], Callable[[HttpRequest], Awaitable[Response]]] = {
            **{(x, path): self._health for x in ("GET", "HEAD") for path in ("/health", "/ping")},
            ("POST", "/ping"): self._health,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/server_info"): self._server_info,
            ("GET", "/get_server_info"): self._server_info,
            ("POST", "/reset_prefix_cache"): self._flush,
            ("GET", "/flush_cache"): self._flush,
            ("POST", "/flush_cache"): self._flush,
            **{("POST", path): self._change_adapter for path in ADAPTER_ROUTES},
        }

    async def _ask(self, call: HttpRequest, timeout_s: float) -> dict[int, ResponseChunk]:
        """The replies of those that answer, by rank."""
        return dict(await self._replicas.broadcast(timeout_s, "answer_whole", call))

    async def _health(self, call: HttpRequest) -> Response:
        return Response(status_code=200 if self._balancer.ready() else 503)

    async def _metrics(self, call: HttpRequest) -> Response:
        replies, _ = await asyncio.gather(self._ask(call, SCRAPE_TIMEOUT_S), self._peers.exchange())
        page = await asyncio.to_thread(_merge_metrics, replies, self._peers.counts())
        return Response(page, media_type=METRICS_TYPE)

    async def _server_info(self, call: HttpRequest) -> Response:
        replies = (await self._ask(call, SCRAPE_TIMEOUT_S)).values()
        if not (infos := [json_object(x.body) for x in replies if x.status == 200]):
            return _worst(call, replies)
        states = [state for info in infos for state in info["internal_states"]]
        own = {name: self._balancer.settings["server"][name] for name in INGRESS_SETTINGS}
        own |= self._balancer.settings["cluster"] | {"dp_size": len(infos)}
        return json_response(infos[0] | own | {"internal_states": states})

    async def _flush(self, call: HttpRequest) -> Response:
        replies = (await self._ask(call, CHANGE_TIMEOUT_S)).values()
        if len(replies) < len(self._balancer.ready()):
            return unavailable(call.scope, BusyError("a replica did not answer; try again soon"))
        if not any(map(_has_failed, replies)):
            self._balancer.note(None, [])
        return _worst(call, replies)

    async def _change_adapter(self, call: HttpRequest) -> Response:
        # If the client leaves, Serve cancels every call made in its context. This must finish.
        change = asyncio.create_task(self._change(call), context=contextvars.Context())
        return _worst(call, await asyncio.shield(change))

    async def _change(self, call: HttpRequest) -> Collection[ResponseChunk]:
        """Tries a load or unload everywhere, and records the outcome for every replica to adopt."""
        async with self._changing:
            replies = (await self._ask(call, CHANGE_TIMEOUT_S)).values()
            if not (agreed := [reply for reply in replies if reply.status == 200]):
                return replies
            body, is_load = json_object(call.body), call.scope["path"] in LOAD_ROUTES
            name, is_kept = body["lora_name"], is_load and len(agreed) == len(replies)
            if is_load and not is_kept:
                logger.error("only some replicas could load the adapter %r, so none keeps it", name)
            change = time.time_ns(), name, body["lora_path"] if is_kept else None
            await self._replicas.broadcast(CHANGE_TIMEOUT_S, "record_adapter", *change)
            return replies if is_load else agreed  # One that refused to unload did not have it.


def _has_failed(reply: ResponseChunk) -> bool:
    return reply.status != 200 or json_object(reply.body).get("success") is False


def _worst(call: HttpRequest, replies: Collection[ResponseChunk]) -> Response:
    if not replies:
        return unavailable(call.scope, BusyError("no replica is ready"))
    reply = max(replies, key=_has_failed)
    response = Response(reply.body, reply.status)
    response.raw_headers = reply.headers
    return response


def _merge_metrics(pages: Mapping[int, ResponseChunk], counts: Counter[tuple[str, str]]) -> bytes:
    """One page for all the replicas, told apart by the `engine` label as vLLM's are."""
    families: list[Metric] = []
    for rank, page in sorted(pages.items()):
        for family in text_string_to_metric_families(page.body.decode() * (page.status == 200)):
            label = {"engine": str(rank)}
            family.samples = [x._replace(labels=x.labels | label) for x in family.samples]
            families.append(family)
    families.append(GaugeMetricFamily("sapwood:replicas", "Replicas that answer.", len(pages)))
    own = {
        kind: CounterMetricFamily(f"sapwood:{kind}_requests", text, labels=["reason"])
        for kind, text in COUNTERS.items()
    }
    zeros = {("retried", "lost"): 0, ("retried", "full"): 0}
    for (kind, reason), count in (zeros | counts).items():
        own[kind].add_metric([reason], count)
    return generate_latest(MergedMetrics([*families, *own.values()]))
