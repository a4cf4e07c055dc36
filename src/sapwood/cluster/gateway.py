"""The one endpoint. Most requests go to one replica; those that concern them all go to each."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from typing import Any

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sapwood.cluster import adapters, metrics
from sapwood.cluster.calls import Fleet, HttpRequest, ResponseChunk, ask_each
from sapwood.cluster.dispatch import Dispatcher
from sapwood.cluster.policy import RoutingPolicy
from sapwood.cluster.relay import Relay
from sapwood.cluster.replica_set import ReplicaSet
from sapwood.cluster.routing_key import json_object, read_routing_key
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import BusyError
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.server.errors import json_response, unavailable
from sapwood.server.middleware.auth import tenant
from sapwood.server.middleware.capture import CaptureFile
from sapwood.server.middleware.chain import with_checks
from sapwood.server.middleware.queue_limit import QueueLimit
from sapwood.server.routes.status import METRICS_TYPE

# What the gateway does once for all, and replicas are told not to.
OWN_SETTINGS = ("capture", "allowed_origins", "enable_log_requests")
LARGE_BODY_BYTES = 1 << 16  # Parsing a larger body on the event loop would hold up streams.
SCRAPE_TIMEOUT_S, FLUSH_TIMEOUT_S = 5, 60


class Gateway:
    """The HTTP application in front of the replicas."""

    def __init__(
        self, fleet: Fleet, engine: EngineOptions, server: ServerOptions, cluster: ClusterOptions
    ) -> None:
        self._fleet, self._server, self._max_running = fleet, server, engine.max_num_seqs
        self.model_names = server.served_model_name or [engine.model]
        self._settings = asdict(cluster) | {name: getattr(server, name) for name in OWN_SETTINGS}
        self._policy = RoutingPolicy(follows_prefixes=cluster.routing == "prefix")
        self._adapters = adapters.AdapterSync(fleet)
        self.replica_set = ReplicaSet(fleet, self._policy, self._adapters)
        self._dispatcher = Dispatcher(fleet, self.replica_set, self._policy)
        self._routes: dict[tuple[str, str], Callable[[HttpRequest], Awaitable[Response]]] = {
            ("GET", "/health"): self._health,
            ("GET", "/ping"): self._health,
            ("POST", "/ping"): self._health,
            ("GET", "/metrics"): self._metrics,
            ("GET", "/server_info"): self._server_info,
            ("GET", "/get_server_info"): self._server_info,
            ("POST", "/reset_prefix_cache"): self._flush,
            ("GET", "/flush_cache"): self._flush,
            ("POST", "/flush_cache"): self._flush,
            **{("POST", path): self._change_adapter for path in adapters.ROUTES},
        }

    def app(self, capture: CaptureFile | None) -> ASGIApp:
        """Adds a server's checks, so that what they refuse never sways routing or scaling."""
        queue_limit = QueueLimit(self._server.max_num_queued_reqs, self._count_places)
        return with_checks(self._handle, self._server, queue_limit, capture)

    def _count_places(self) -> int:
        return len(self.replica_set.ready()) * (
            self._max_running + self._server.max_num_queued_reqs
        )

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = HttpRequest.of(scope, await Request(scope, receive).body())
        if route := self._routes.get((scope["method"], scope["path"])):
            return await (await route(call))(scope, receive, send)
        given = scope["path"], call.body, tenant.get(), self.model_names
        is_large = len(call.body) > LARGE_BODY_BYTES
        routing_key = (
            await asyncio.to_thread(read_routing_key, *given)
            if is_large
            else read_routing_key(*given)
        )
        return await Relay(self._dispatcher.reply(call, routing_key), scope).run(receive, send)

    async def _health(self, call: HttpRequest) -> Response:
        return Response(status_code=200 if self.replica_set.ready() else 503)

    async def _metrics(self, call: HttpRequest) -> Response:
        members, dispatcher = self.replica_set.ready(), self._dispatcher
        replies = await ask_each(self._fleet, members, call, SCRAPE_TIMEOUT_S)
        pages = {members[k].index: x.body for k, x in replies.items() if x.status == 200}
        counts = len(members), dict(dispatcher.num_routed), dict(dispatcher.num_retried)
        page = await asyncio.to_thread(metrics.merge, pages, *counts)
        return Response(page, media_type=METRICS_TYPE)

    async def _server_info(self, call: HttpRequest) -> Response:
        replies = await ask_each(self._fleet, self.replica_set.ready(), call, SCRAPE_TIMEOUT_S)
        if not (infos := [json_object(x.body) for x in replies.values() if x.status == 200]):
            return _worst(call, replies)
        states: list[Any] = [state for info in infos for state in info["internal_states"]]
        own = {"dp_size": len(infos), "internal_states": states}
        return json_response(infos[0] | self._settings | own)

    async def _flush(self, call: HttpRequest) -> Response:
        members = self.replica_set.ready()
        replies = await ask_each(self._fleet, members, call, FLUSH_TIMEOUT_S)
        if len(replies) < len(members):
            return unavailable(call.scope, BusyError("a replica did not answer; try again soon"))
        if not any(map(_has_failed, replies.values())):
            self._policy.forget_prefixes()
        return _worst(call, replies)

    async def _change_adapter(self, call: HttpRequest) -> Response:
        async with self._adapters.lock:
            members = self.replica_set.ready()
            replies = await self._adapters.change(call, members)
            for replica in members.keys() - replies.keys():
                self.replica_set.suspend(replica, "it did not answer a change of adapters")
        return _worst(call, replies)


def _has_failed(reply: ResponseChunk) -> bool:
    return reply.status != 200 or json_object(reply.body).get("success") is False


def _worst(call: HttpRequest, replies: Mapping[str, ResponseChunk]) -> Response:
    if not replies:
        return unavailable(call.scope, BusyError("no replica is ready"))
    reply = max(replies.values(), key=_has_failed)
    response = Response(reply.body, reply.status)
    response.raw_headers = reply.headers
    return response
