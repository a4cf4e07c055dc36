"""Checks a request as a server would, reads it for the router, and relays its reply."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, aclosing
from typing import Any

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sapwood.cluster import balancer
from sapwood.cluster.balancer import Route
from sapwood.cluster.broadcasts import Broadcasts
from sapwood.cluster.calls import HttpRequest, ReplicaLostError, Replicas
from sapwood.cluster.peers import CallPeers, Peers
from sapwood.cluster.routing_key import read_routing_key
from sapwood.core.errors import BusyError, LoadError
from sapwood.core.server_options import ServerOptions
from sapwood.server.errors import last_event, unavailable
from sapwood.server.middleware.auth import tenant
from sapwood.server.middleware.capture import capturing
from sapwood.server.middleware.chain import with_checks
from sapwood.server.middleware.queue_limit import QueueLimit
from sapwood.server.replies.disconnects import until_disconnect

logger = logging.getLogger(__name__)

LARGE_BODY_BYTES = 1 << 16  # Parsing a larger body on the event loop would hold up streams.
MAX_DEATHS = 3  # Of replicas under one request, which may itself be what kills them.
POLL_S, STARTING_S, STRAGGLERS_S = 0.05, 1, 60
STARTING = "the server is starting; try again soon"


class Ingress:
    """An ASGI application in front of the replicas, which takes its settings from them."""

    def __init__(
        self,
        replicas: Replicas,
        call_peers: CallPeers,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> None:
        self._replicas, self._balancer, self._is_stopping = replicas, replicas.balancer, is_stopping
        self.peers = Peers(self._balancer, call_peers)
        self._broadcasts = Broadcasts(replicas, self.peers)
        self._server: dict[str, Any] = {}
        self._capture, self._routes = ExitStack(), set[Route]()
        self.is_ready = asyncio.Event()
        self._running = asyncio.create_task(self._run())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.is_ready.is_set():
            try:
                await asyncio.wait_for(self.is_ready.wait(), STARTING_S)
            except TimeoutError:
                return await unavailable(scope, BusyError(STARTING))(scope, receive, send)
        if self._server != (server := self._balancer.settings["server"]):
            self._server, self._app = server, self._checked(ServerOptions(**server))
        return await self._app(scope, receive, send)

    def abort(self) -> None:
        """Fails every open request, whether it runs or waits for a replica."""
        self._is_stopping = lambda: True
        for route in self._routes:
            route.expire_in(0)

    def close(self) -> None:
        self._running.cancel()
        self._capture.close()

    def _checked(self, server: ServerOptions) -> ASGIApp:
        """Adds a server's checks, so that what they refuse never sways routing or scaling."""
        self._capture.close()
        try:
            capture = self._capture.enter_context(capturing(server.capture))
        except LoadError as error:
            logger.error("%s", error)
            capture = None
        no_limit = QueueLimit(sys.maxsize, int)  # Serve bounds what waits for a replica.
        return with_checks(self._handle, server, no_limit, capture)

    async def _run(self) -> None:
        """In a new application, the ingress is ready once all the first replicas are."""
        while not self._balancer.ready():
            await asyncio.sleep(POLL_S)
        deadline_s = time.monotonic() + (0 if await self.peers.join() else STRAGGLERS_S)
        fewest = self._balancer.settings["min_replicas"]
        while len(self._balancer.ready()) < fewest and time.monotonic() < deadline_s:
            await asyncio.sleep(POLL_S)
        self.is_ready.set()
        await self.peers.run()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = HttpRequest.of(scope, await Request(scope, receive).body())
        if broadcast := self._broadcasts.routes.get((scope["method"], scope["path"])):
            return await (await broadcast(call))(scope, receive, send)
        given = scope["path"], call.body, tenant.get(), self._balancer.settings["model_names"]
        is_large = len(call.body) > LARGE_BODY_BYTES
        key = await asyncio.to_thread(read_routing_key, *given) if is_large else None
        route = Route(key or read_routing_key(*given), scope["path"] == "/cache/explain")
        last: Message = {}

        async def noting(message: Message) -> None:
            last.update(message)
            await send(message)

        async def leaving() -> Message:
            message = await receive()
            if last.get("more_body") is False:  # A background response runs on, and is still load.
                await asyncio.Future()
            return message

        try:
            return await until_disconnect(leaving, self._forward(call, route, noting))
        except BusyError as error:
            if not last:
                await unavailable(scope, error)(scope, receive, send)
            elif last["more_body"]:
                await send({"type": "http.response.body", "body": last_event(scope, str(error))})
            return None

    async def _forward(self, call: HttpRequest, route: Route, send: Send) -> None:
        """Serve retries until a replica takes a request. This goes on until its reply begins."""
        num_deaths, has_begun, is_whole = 0, False, False
        while not is_whole:
            self._routes.add(route)
            try:
                async with (
                    asyncio.timeout(balancer.MAX_WAIT_S) as route.deadline,
                    aclosing(self._replicas.answer(call, route)) as chunks,
                ):
                    async for chunk in chunks:
                        if chunk.status == 503 and self._has_room_elsewhere(route):
                            self._balancer.counts["retried", "full"] += 1
                            break
                        if chunk.status:
                            head = {"status": chunk.status, "headers": chunk.headers}
                            await send({"type": "http.response.start", **head})
                        has_begun, is_whole = True, chunk.is_last
                        rest = {"body": chunk.body, "more_body": not is_whole}
                        await send({"type": "http.response.body", **rest})
                    else:
                        if not is_whole:
                            raise ReplicaLostError("its engine has stopped")
            except (ReplicaLostError, TimeoutError):
                if self._is_stopping():  # No replica will come to take a retry.
                    raise BusyError("the request failed: the server is stopping") from None
                if not route.replica:
                    raise BusyError("the request failed: no replica is ready") from None
                self._balancer.suspend(route.replica)
                if has_begun or (num_deaths := num_deaths + 1) == MAX_DEATHS:
                    how = f"{num_deaths} replicas were lost on it"
                    how = "the replica was lost partway through" if has_begun else how
                    raise BusyError(f"the request failed: {how}") from None
                self._balancer.counts["retried", "lost"] += 1
            finally:
                self._routes.discard(route)
                self._balancer.release(route)

    def _has_room_elsewhere(self, route: Route) -> bool:
        route.full.add(str(route.replica))
        loads = self._balancer.candidates(route).values()
        return any(load < self._balancer.settings["max_load"] for load in loads)
