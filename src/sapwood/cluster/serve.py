"""`sapwood serve` with replicas: runs the application until a signal comes."""

import asyncio
import logging
import re
import signal
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import uvloop
from ray import serve
from ray.serve.context import _get_global_client

from sapwood.cluster import app, connection
from sapwood.cluster.ingress import Ingress
from sapwood.cluster.placement import place
from sapwood.cluster.router import ServeReplicas
from sapwood.core.cluster_options import ClusterOptions
from sapwood.core.errors import LoadError, first_line
from sapwood.core.options import EngineOptions
from sapwood.core.server_options import ServerOptions
from sapwood.engine.startup.checkpoints import open_checkpoint
from sapwood.server.middleware.capture import capturing
from sapwood.server.transport import listening
from sapwood.server.transport.http_protocol import RelayHttpProtocol
from sapwood.server.transport.tls import tls_settings

logger = logging.getLogger(__name__)

HEAD_NODE = "node:__internal_head__"
HOSTS_OF_ANY_NODE = ("0.0.0.0", "::", "127.0.0.1", "::1", "localhost")


def run(engine: EngineOptions, server: ServerOptions, cluster: ClusterOptions) -> None:
    """Call `connection.prepare` before importing this module."""
    app.scaling(cluster), tls_settings(server)  # What is wrong with these is said at once.
    with capturing(server.capture), ExitStack() as stack:
        if cluster.ray_address is None:
            open_checkpoint(engine)  # One download for all, and a wrong name fails at once.
        on_sigterm = signal.getsignal(signal.SIGTERM)
        resources, environment = stack.enter_context(connection.connect(cluster.ray_address))
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would stop the replicas at once.
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        placement = place(engine, cluster, resources)

        client = _get_global_client(raise_if_no_controller_running=False)
        details = client.get_serve_details() if client else None
        obstacle = _obstacle_to_proxies(server, cluster, details)
        if obstacle or not details:
            bound = stack.enter_context(listening.bind(server))
            server = replace(server, port=bound.getsockname()[1])
        server = replace(server, capture=_absolute(server.capture))
        name, title = _app_name(server), (server.served_model_name or [engine.model])[0]
        logger.info("starting %d replicas as the Serve application %s", cluster.bounds[1], name)
        app.AdapterChanges(name, engine).clear()
        if obstacle:
            logger.warning("this process is the only way in, since %s", obstacle)
            serve.start(proxy_location="Disabled", logging_config=app.QUIET)
        elif not details:
            bound.close()
            serve.start(http_options=_http_options(server), logging_config=app.QUIET)
        stack.callback(_stop, name, is_own_serve=not details and cluster.ray_address is not None)
        application = app.build(engine, server, cluster, placement, environment)
        handle = _deploy(application, name, route_prefix=None if obstacle else "/")
        if obstacle:
            uvloop.run(_listen(handle, bound, title, server))
        else:
            listening.announce(title, server.host, server.port, is_secure=bool(server.ssl_certfile))
            threading.Event().wait()


def _app_name(server: ServerOptions) -> str:
    """With the same name at each start, the application replaces what a killed command left."""
    return f"sapwood-{socket.gethostname()}-{server.port}"


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).absolute())


def _http_options(server: ServerOptions) -> dict[str, Any]:
    chain, key = _absolute(server.ssl_certfile), _absolute(server.ssl_keyfile)
    address = {"host": server.host, "port": server.port}
    return address | {"ssl_keyfile": key or chain, "ssl_certfile": chain}


def _obstacle_to_proxies(
    server: ServerOptions, cluster: ClusterOptions, details: dict[str, Any] | None
) -> str | None:
    """Why Serve's proxies cannot listen as the flags ask. `details` is of a Serve that runs."""
    if tls_settings(server).get("ssl_cert_reqs"):
        return "Serve's proxies do not check clients' certificates"
    if cluster.ray_address and server.host not in HOSTS_OF_ANY_NODE:
        return f"other machines cannot listen on {server.host}"
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    heads = [x["NodeManagerAddress"] for x in nodes if HEAD_NODE in x["Resources"]]
    if ray.util.get_node_ip_address() not in heads:  # type: ignore[no-untyped-call]
        return "only the head's machine is sure to have a proxy"
    if details:
        wanted, others = _http_options(server), details["applications"]
        if not details["proxies"] or any(
            details["http_options"].get(x) != wanted[x] for x in wanted
        ):
            return "Serve is already running with other HTTP options"
        if any(x["route_prefix"] == "/" for k, x in others.items() if k != _app_name(server)):
            return "another Serve application has the route /"
    return None


async def _listen(handle: Any, bound: socket.socket, title: str, server: ServerOptions) -> None:
    async def call_no_peers(*_: Any) -> list[Any]:
        return []

    async def limit_draining() -> None:
        while not http.should_exit:
            await asyncio.sleep(listening.SIGNAL_POLL_S)
        await asyncio.sleep(server.shutdown_timeout)
        ingress.abort()

    with closing(Ingress(ServeReplicas(handle), call_no_peers)) as ingress:
        await ingress.is_ready.wait()
        http = listening.create_server(ingress, server, RelayHttpProtocol)
        listening.listen(bound, title, is_secure=http.config.is_ssl)
        draining = asyncio.create_task(limit_draining())
        await http.serve([bound])
        draining.cancel()


def _deploy(application: Any, name: str, route_prefix: str | None) -> Any:
    """Returns once all the first replicas have loaded, or raises one's own error."""
    try:
        return serve.run(application, name=name, route_prefix=route_prefix)
    except RuntimeError as error:
        status = serve.status().applications.get(name)
        text = "\n".join(x.message for x in status.deployments.values()) if status else ""
        errors = re.findall(r"^[\w.]+(?:Error|Exception): .+", text, re.MULTILINE)
        last = errors[-1] if errors else first_line(text.strip().rpartition("\n")[2] or error)
        kind, _, message = last.partition(": ")
        is_ours = kind.endswith(LoadError.__name__)
        raise LoadError(message if is_ours else f"a replica failed to start: {last}") from None


def _stop(name: str, *, is_own_serve: bool) -> None:
    """Serve drains the application. If nothing else uses its proxies, they free the port."""
    with suppress(TimeoutError):  # Serve waits only a minute.
        serve.delete(name)
    while name in (left := serve.status().applications):
        time.sleep(0.1)
    if is_own_serve and not left:
        serve.shutdown()  # type: ignore[no-untyped-call]
