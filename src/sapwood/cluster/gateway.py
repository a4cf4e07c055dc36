"""The one endpoint. Most requests go to one replica; those that concern them all go to each."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict
from typing import Any

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from sapwood.cluster import adapters, metrics
from sapwood.cluster.calls import Call, Fleet, Piece, ask_each
from sapwood.cluster.clues import json_object, read_clues
from sapwood.cluster.dispatch import Dispatcher
from sapwood.cluster.policy import Policy
from sapwood.cluster.relay import Relay
from sapwood.cluster.roster import Roster
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import BusyError
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.server.capture import CaptureFile
from sapwood.server.checks import with_checks
from sapwood.server.errors import json_response, unavailable
from sapwood.server.gate import Gate
from sapwood.server.guard import tenant
from sapwood.server.status_routes import METRICS_TYPE

# What the gateway does once for all, and replicas are told not to.
OWN_SETTINGS = ("capture", "allowed_origins", "enable_log_requests")
LARGE_BODY_BYTES = 1 << 16  # Reading one takes long enough that streams would notice.
SCRAPE_TIMEOUT_S, FLUSH_TIMEOUT_S = 5, 60


class Gateway:
    def __init__(
        self, fleet: Fleet, engine: EngineOptions, server: ServerOptions, cluster: ClusterOptions
    ) -> None:
        self._fleet, self._server, self._max_running = fleet, server, engine.max_num_seqs
        self.model_names = server.served_model_name or [engine.model]
        self._settings = asdict(cluster) | {name: getattr(server, name) for name in OWN_SETTINGS}
        self._policy = Policy(follows_prefixes=cluster.routing == "prefix")
        self._adapters = adapters.Adapters(fleet)
        self.roster = Roster(fleet, self._policy, self._adapters)
        self._dispatcher = Dispatcher(fleet, self.roster, self._policy)
        self._routes: dict[tuple[str, str], Callable[[Call], Awaitable[Response]]] = {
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
        """With one server's checks, so that what they refuse never sways routing or scaling."""
        gate = Gate(self._server.max_num_queued_reqs, self._count_places)
        return with_checks(self._handle, self._server, gate, capture)

    def _count_places(self) -> int:
        return len(self.roster.ready()) * (self._max_running + self._server.max_num_queued_reqs)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = Call.of(scope, await Request(scope, receive).body())
        if route := self._routes.get((scope["method"], scope["path"])):
            return await (await route(call))(scope, receive, send)
        given = scope["path"], call.body, tenant.get(), self.model_names
        is_large = len(call.body) > LARGE_BODY_BYTES
        clues = await asyncio.to_thread(read_clues, *given) if is_large else read_clues(*given)
        return await Relay(self._dispatcher.reply(call, clues), scope).run(receive, send)

    async def _health(self, call: Call) -> Response:
        return Response(status_code=200 if self.roster.ready() else 503)

    async def _metrics(self, call: Call) -> Response:
        members, dispatcher = self.roster.ready(), self._dispatcher
        replies = await ask_each(self._fleet, members, call, SCRAPE_TIMEOUT_S)
        pages = {members[k].index: x.body for k, x in replies.items() if x.status == 200}
        counts = len(members), dict(dispatcher.num_routed), dict(dispatcher.num_retried)
        page = await asyncio.to_thread(metrics.merge, pages, *counts)
        return Response(page, media_type=METRICS_TYPE)

    async def _server_info(self, call: Call) -> Response:
        replies = await ask_each(self._fleet, self.roster.ready(), call, SCRAPE_TIMEOUT_S)
        if not (infos := [json_object(x.body) for x in replies.values() if x.status == 200]):
            return _worst(call, replies)
        states: list[Any] = [state for info in infos for state in info["internal_states"]]
        own = {"dp_size": len(infos), "internal_states": states}
        return json_response(infos[0] | self._settings | own)

    async def _flush(self, call: Call) -> Response:
        members = self.roster.ready()
        replies = await ask_each(self._fleet, members, call, FLUSH_TIMEOUT_S)
        if len(replies) < len(members):
            return unavailable(call.scope, BusyError("a replica did not answer; try again soon"))
        if not any(map(_has_failed, replies.values())):
            self._policy.forget_prefixes()
        return _worst(call, replies)

    async def _change_adapter(self, call: Call) -> Response:
        async with self._adapters.lock:
            members = self.roster.ready()
            replies = await self._adapters.change(call, members)
            for replica in members.keys() - replies.keys():
                self.roster.suspend(replica, "it did not answer a change of adapters")
        return _worst(call, replies)


def _has_failed(reply: Piece) -> bool:
    return reply.status != 200 or json_object(reply.body).get("success") is False


def _worst(call: Call, replies: Mapping[str, Piece]) -> Response:
    if not replies:
        return unavailable(call.scope, BusyError("no replica is ready"))
    reply = max(replies.values(), key=_has_failed)
    response = Response(reply.body, reply.status)
    response.raw_headers = reply.headers
    return response
