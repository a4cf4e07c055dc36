"""Builds the application."""

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from sapwood.server import adapter_routes, cache_routes, encoder_routes, errors, status_routes
from sapwood.server.anthropic import routes as anthropic
from sapwood.server.capture import Capture
from sapwood.server.guard import Guard
from sapwood.server.limits import Limits
from sapwood.server.openai import routes as openai
from sapwood.server.playground import routes as playground
from sapwood.server.request_ids import RequestIds
from sapwood.server.responses import routes as responses
from sapwood.server.service import Service
from sapwood.server.sglang import routes as sglang

ROUTES = (
    *(openai, responses, anthropic, sglang),
    *(encoder_routes, adapter_routes, cache_routes, status_routes),
)


def create_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages load their scripts from a CDN.
    app, options = FastAPI(title="Sapwood", docs_url=None, redoc_url=None), service.options
    errors.install_handlers(app)
    for module in ROUTES:
        module.add_routes(app, service)
    playground.add_routes(app)

    # A request passes through these from last to first.
    if service.capture:
        app.add_middleware(Capture, service.capture)
    app.add_middleware(Limits, service.gate)
    if options.api_key:
        app.add_middleware(Guard, options.api_key)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    app.add_middleware(RequestIds, options.enable_log_requests)
    return app
