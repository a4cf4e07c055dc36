"""Serves the application on a socket, until a signal comes or the engine dies."""

import ipaddress
import logging
import math
import socket
import sys
import threading
import time

import uvicorn
from starlette.types import ASGIApp

from sapwood.core.errors import EngineError, LoadError
from sapwood.core.server_options import ServerOptions
from sapwood.server.app import create_app
from sapwood.server.middleware.limits import PATIENCE_S
from sapwood.server.model_server import ModelServer
from sapwood.server.service import Service
from sapwood.server.tracing import tracer_provider
from sapwood.server.transport.http_protocol import BoundedHttpProtocol
from sapwood.server.transport.tls import tls_settings

logger = logging.getLogger(__name__)

SIGNAL_POLL_S = 0.2
KEEP_ALIVE_S = 75  # Longer than clients keep an idle connection, so that they close it first.
LAST_WORDS_S = 2  # For replies, and /health, to say that the engine has stopped.


def bind(options: ServerOptions) -> socket.socket:
    """Claims the port before the model loads. Connections are refused until it can answer."""
    tls_settings(options)  # What is wrong with these is said before the model loads, too.
    if options.otlp_traces_endpoint:
        tracer_provider(options.otlp_traces_endpoint)
    host, port = options.host, options.port
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if sys.platform == "linux":  # Or closing would wait for ever on a client that does not read.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * PATIENCE_S)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise LoadError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    if not options.api_key and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
        logger.warning("anyone who can reach %s can use this server: set --api-key", host)
    return bound


def listen(bound: socket.socket, name: str, *, is_secure: bool = False) -> None:
    host, port = bound.getsockname()[:2]
    try:
        bound.listen()
    except OSError as error:  # Another server took the port while this one loaded.
        raise LoadError(f"cannot listen on {_address(host, port)}: {error.strerror}") from None
    announce(name, host, port, is_secure=is_secure)


def announce(name: str, host: str, port: int, *, is_secure: bool) -> None:
    scheme = "https" if is_secure else "http"
    logger.info("serving %s at %s://%s", name, scheme, _address(host, port))


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def create_server(
    app: ASGIApp, options: ServerOptions, protocol: type[BoundedHttpProtocol] = BoundedHttpProtocol
) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=protocol.factory(options.max_num_queued_reqs),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=math.ceil(options.shutdown_timeout) + LAST_WORDS_S,
        **tls_settings(options),
    )
    return uvicorn.Server(config)


def serve(served: ModelServer | Service, bound: socket.socket) -> None:
    models = served.server if isinstance(served, Service) else served
    server = create_server(create_app(models), models.options)
    listen(bound, models.title, is_secure=server.config.is_ssl)

    def stop_together() -> None:
        while not models.stopped.wait(SIGNAL_POLL_S):
            if server.should_exit and not models.stopped.wait(models.options.shutdown_timeout):
                models.stop()  # What still runs gets a 503.
        time.sleep(LAST_WORDS_S)
        server.should_exit = True

    threading.Thread(target=stop_together, daemon=True).start()
    server.run([bound])
    if models.failure:
        raise EngineError(models.failure)
