"""Puts an ingress in each of Serve's proxies, whose own path would route before it had the body.

A deployment in between would do, as in Ray Serve LLM, but its hop doubles the delay. This is the
one place that reaches into a proxy, and the reason why Ray's version is bounded.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from ray.serve._private.proxy import HTTPProxy
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from sapwood.cluster.connection import log_as
from sapwood.cluster.ingress import Ingress
from sapwood.cluster.router import ServeReplicas
from sapwood.core.errors import BusyError
from sapwood.server.errors import unavailable
from sapwood.server.middleware.request_ids import ID_IS_ECHOED
from sapwood.server.transport.http_protocol import RelayHttpProtocol

LISTING_S, TIMEOUT_S = 1, 2

_ingresses: dict[Any, Ingress] = {}  # By deployment.
_serves_own_call: Callable[..., Awaitable[None]] = HTTPProxy.__call__


def attach(actor: Any, deployment: Any) -> None:
    """Runs in a proxy, when Serve has made the deployment's router there."""

    def add_ingress() -> None:
        if deployment in _ingresses:
            return
        log_as("proxy")
        replicas = ServeReplicas(DeploymentHandle(deployment.name, deployment.app_name))
        others = _OtherProxies(actor._node_id, deployment)
        _ingresses[deployment] = Ingress(replicas, others.call, is_stopping)
        HTTPProxy.__call__ = _call  # type: ignore[method-assign]
        actor._start_http_server_task.add_done_callback(limit_connections)

    def is_stopping() -> bool:
        return deployment not in actor.proxy_router.endpoints  # Serve drops the route, then drains.

    def limit_connections(starting: asyncio.Task[Any]) -> None:
        if actor.proxy_router.endpoints.keys() <= _ingresses.keys():  # Others' are left alone.
            starting.result()[1].config.http_protocol_class = RelayHttpProtocol.factory()

    _on_loop(actor, add_ingress)


def _on_loop(actor: Any, work: Callable[[], Any]) -> Any:
    async def run() -> Any:
        return work()

    return asyncio.run_coroutine_threadsafe(
        run(), actor._start_http_server_task.get_loop()
    ).result()


async def _call(self: Any, scope: Scope, receive: Receive, send: Send) -> None:
    path = scope["path"].removeprefix(scope["root_path"])
    if scope["type"] == "http" and not path.startswith("/-/"):
        if not self.proxy_router.endpoints:  # Serve would say 404, which no client retries.
            return await unavailable(scope, BusyError("no model is served"))(scope, receive, send)
        match = self.proxy_router.match_route(path)
        if match and (ingress := _ingresses.get(match[1].deployment_id)):
            path = path.removeprefix(match[0].rstrip("/")) or "/"
            own = {"path": path, "root_path": "", ID_IS_ECHOED: True}
            self._ongoing_requests_start()  # A proxy that drains waits for these.
            try:
                return await ingress({**scope, **own}, receive, send)
            finally:
                self._ongoing_requests_end()
    return await _serves_own_call(self, scope, receive, send)


class _OtherProxies:
    """Calls a method of the `Peers` in each other proxy, and returns the results that come."""

    def __init__(self, node_id: str, deployment: Any) -> None:
        self._node_id, self._deployment = node_id, deployment
        self._proxies: dict[str, Any] = {}
        self._listed_s = 0.0

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        if time.monotonic() > self._listed_s + LISTING_S:
            client: Any = _get_global_client()
            self._listed_s, controller = time.monotonic(), client._controller
            with suppress(Exception):  # While Serve's controller restarts, the last list will do.
                self._proxies = await asyncio.wait_for(controller.get_proxies.remote(), TIMEOUT_S)
        others = (proxy for node_id, proxy in self._proxies.items() if node_id != self._node_id)
        calls = (x.__ray_call__.remote(_hear, self._deployment, method, *arguments) for x in others)
        waits = (asyncio.wait_for(call, TIMEOUT_S) for call in calls)
        results = await asyncio.gather(*waits, return_exceptions=True)
        return [x for x in results if not isinstance(x, BaseException)]


def _hear(actor: Any, deployment: Any, method: str, *arguments: Any) -> Any:
    return _on_loop(actor, lambda: getattr(_ingresses[deployment].peers, method)(*arguments))
