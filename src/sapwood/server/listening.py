"""Serves the application on a socket, until a signal comes or the engine dies."""

import ipaddress
import logging
import math
import socket
import threading
import time

import uvicorn
from starlette.types import ASGIApp

from sapwood.core.errors import EngineError, LoadError
from sapwood.core.server_options import ServerOptions
from sapwood.server.app import create_app
from sapwood.server.service import Service

logger = logging.getLogger(__name__)

KEEP_ALIVE_S = 75  # Longer than clients keep an idle connection, so that they close it first.
LAST_WORDS_S = 2  # For which /health says that the engine has died.


def bind(options: ServerOptions) -> socket.socket:
    """Claims the port before the model loads. Connections are refused until it can answer."""
    host, port = options.host, options.port
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise LoadError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    if not options.api_key and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
        logger.warning("anyone who can reach %s can use this server: set --api-key", host)
    return bound


def listen(bound: socket.socket, name: str) -> None:
    host, port = bound.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        bound.listen()
    except OSError as error:  # Another server took the port while this one loaded.
        raise LoadError(f"cannot listen on {address}: {error.strerror}") from None
    logger.info("serving %s at http://%s", name, address)


def create_server(app: ASGIApp, options: ServerOptions) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=math.ceil(options.shutdown_timeout),
    )
    return uvicorn.Server(config)


def serve(service: Service, bound: socket.socket) -> None:
    server, engine = create_server(create_app(service), service.options), service.suite.generator
    listen(bound, service.catalog.names[0])

    def exit_with(stopped: threading.Event) -> None:
        stopped.wait()
        time.sleep(LAST_WORDS_S)
        server.should_exit = True

    if engine:
        threading.Thread(target=exit_with, args=[engine.stopped], daemon=True).start()
    server.run([bound])
    if engine and engine.failure:
        raise EngineError(engine.failure)
