"""Prefix affinity as Serve's `RequestRouter`, and the handle that uses it."""

import asyncio
import logging
import os
from collections import defaultdict
from collections.abc import AsyncGenerator
from importlib import import_module
from typing import Any

from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from sapwood.cluster.balancer import Balancer, Route
from sapwood.cluster.calls import HttpRequest, ReplicaLostError, ResponseChunk
from sapwood.cluster.ingress import STARTING
from sapwood.core.errors import BusyError, first_line

logger = logging.getLogger(__name__)

MAX_GRPC_BYTES = 1 << 20  # Larger bodies go by Ray's object store, which has no limit of 4 MB.

# By deployment. Serve makes the router, so this is how it shares its state with the ingress.
_balancers = defaultdict[Any, Balancer](Balancer)


class _StartingError(BackPressureError):
    """Serve's proxy answers this with 503, its message and `Retry-After`."""

    message = STARTING


class PrefixRouter(RequestRouter):
    """Routes each call by the `Route` that is its last argument."""

    def initialize_state(self, **_: Any) -> None:
        self._by_name: dict[str, RunningReplica] = {}
        if self._handle_source == "PROXY":  # This router is the proxy's own, on another thread.
            self._balancer, attach = Balancer(), import_module("sapwood.cluster.proxy").attach
            proxy: Any = self._self_actor_handle
            proxy.__ray_call__.remote(attach, self._deployment_id)
        else:
            self._balancer = _balancers[self._deployment_id]

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        pending_request.routing_context.should_backoff = True
        if not isinstance(route := pending_request.args[-1], Route):
            return [candidate_replicas]
        if pending_request.future.done() or (name := self._balancer.choose(route)) is None:
            return []
        if name in self._balancer.ready():  # Or Serve would probe it, and allow it only 0.1 s.
            self.replica_queue_len_cache.update(self._by_name[name].replica_id, 0)
        return [[self._by_name[name]]]

    async def _choose_replica_for_request(
        self, pending_request: PendingRequest, *, is_retry: bool = False
    ) -> RunningReplica:
        """Skips Serve's queue for a call that need not wait."""
        if self._handle_source == "PROXY":  # The request came before its proxy had an ingress.
            raise _StartingError(0, 0, retry_after_s=1)
        route = pending_request.args[-1]
        if isinstance(route, Route) and not is_retry and (name := self._balancer.choose(route)):
            return self._by_name[name]
        return await super()._choose_replica_for_request(pending_request, is_retry=is_retry)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._by_name = {x.replica_id.unique_id: x for x in replicas}
        self._balancer.set_members({k: x.replica_metadata for k, x in self._by_name.items()})

    def on_replica_actor_died(self, replica_id: Any) -> None:
        super().on_replica_actor_died(replica_id)
        self.update_replicas(list(self.curr_replicas.values()))


class ServeReplicas:
    """The `Replicas` behind one of Serve's handles. Make it on the loop that will use it."""

    def __init__(self, handle: Any) -> None:
        os.environ.setdefault("grpc_proxy", "")  # Or gRPC would send calls to any `http_proxy`.
        handle._init(_run_router_in_separate_loop=False)  # The balancer has no locks.
        self.balancer = _balancers[handle.deployment_id]
        self._handle = handle.options(_by_reference=True)
        self._by_reference = self._handle.options(method_name="answer", stream=True)
        # gRPC is quicker than an actor's call, and it aborts the request if this process dies.
        self._by_grpc = self._by_reference.options(
            _by_reference=False, request_serialization="pickle", response_serialization="pickle"
        )

    async def answer(self, call: HttpRequest, route: Route) -> AsyncGenerator[ResponseChunk, None]:
        handle = self._by_grpc if len(call.body) < MAX_GRPC_BYTES else self._by_reference
        reply, is_open = handle.remote(call, route.key.adapter, route), True
        try:
            async for chunk in reply:
                yield chunk
            is_open = False
        except BackPressureError:
            raise BusyError("the queue is full, and no replica is ready; try again soon") from None
        except Exception as error:  # Ray, Serve and gRPC each have their own.
            logger.warning("lost replica %s: %s", route.replica, first_line(error))
            raise ReplicaLostError from None
        finally:
            if is_open:
                reply.cancel()

    async def broadcast(self, timeout_s: float, method: str, *arguments: Any) -> list[Any]:
        try:  # Serve's own `results_async` would lose every result if one replica were late.
            calls = await self._handle.broadcast(method, *arguments)._fetch_replica_results_async()
        except DeploymentUnavailableError:
            return []
        waits = (asyncio.wait_for(call.get_async(), timeout_s) for call in calls)
        results = await asyncio.gather(*waits, return_exceptions=True)
        return [x for x in results if x and not isinstance(x, BaseException)]
