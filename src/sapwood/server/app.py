"""Builds the application."""

from fastapi import FastAPI

from sapwood.server import adapter_routes, cache_routes, encoder_routes, errors, status_routes
from sapwood.server.anthropic import routes as anthropic
from sapwood.server.checks import with_checks
from sapwood.server.openai import routes as openai
from sapwood.server.playground import routes as playground
from sapwood.server.responses import routes as responses
from sapwood.server.service import Service
from sapwood.server.sglang import routes as sglang

ROUTES = (
    *(openai, responses, anthropic, sglang),
    *(encoder_routes, adapter_routes, cache_routes, status_routes),
)


def create_app(service: Service) -> FastAPI:
    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(title="Sapwood", docs_url=None, redoc_url=None)
    errors.install_handlers(app)
    for module in ROUTES:
        module.add_routes(app, service)
    playground.add_routes(app)
    app.add_middleware(with_checks, service.options, service.gate, service.capture)
    return app
