"""Builds the application, and serves it."""

import logging
import socket
import threading

import uvicorn
from fastapi import FastAPI, Response

from sapwood.core.errors import EngineError, LoadError
from sapwood.server import cache_routes, errors
from sapwood.server.anthropic import routes as anthropic
from sapwood.server.capture import Capture
from sapwood.server.limits import BodyLimit
from sapwood.server.openai import routes as openai
from sapwood.server.responses import routes as responses
from sapwood.server.service import Service

logger = logging.getLogger(__name__)

SHUTDOWN_GRACE_S = 5
KEEP_ALIVE_S = 75  # Longer than clients keep an idle connection, so that they close it first.


def create_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(title="Sapwood", docs_url=None, redoc_url=None)
    if service.capture:
        app.add_middleware(Capture, service.capture)
    app.add_middleware(BodyLimit)
    errors.install_handlers(app)
    for dialect in (openai, responses, anthropic):
        dialect.add_routes(app, service)
    cache_routes.add_routes(app, service)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if service.engine.is_alive else 503)

    return app


def create_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(service),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )
    return uvicorn.Server(config)


def serve(service: Service, bound: socket.socket) -> None:
    server = create_server(service)
    host, port = bound.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        bound.listen()
    except OSError as error:  # Another server took the port while this one loaded.
        raise LoadError(f"cannot listen on {address}: {error.strerror}") from None
    logger.info("serving %s at http://%s", service.names[0], address)

    def exit_with_engine() -> None:
        service.engine.stopped.wait()
        server.should_exit = True

    threading.Thread(target=exit_with_engine, daemon=True).start()
    server.run([bound])
    if service.engine.failure:
        raise EngineError(service.engine.failure)
