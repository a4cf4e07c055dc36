"""What a request passes through before any route, on one server or at an ingress."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from sapwood.core.server_options import ServerOptions
from sapwood.server.middleware.auth import AuthMiddleware
from sapwood.server.middleware.capture import CaptureFile, CaptureMiddleware
from sapwood.server.middleware.json_bodies import JsonBodiesMiddleware
from sapwood.server.middleware.limits import BodyLimitsMiddleware
from sapwood.server.middleware.path_aliases import PathAliasesMiddleware
from sapwood.server.middleware.queue_limit import QueueLimit
from sapwood.server.middleware.request_ids import RequestIdMiddleware


def with_checks(
    app: ASGIApp, options: ServerOptions, queue_limit: QueueLimit, capture: CaptureFile | None
) -> ASGIApp:
    """Wraps `app` in the middleware. A request meets the last wrapper first."""
    app = BodyLimitsMiddleware(CaptureMiddleware(app, capture) if capture else app, queue_limit)
    app = JsonBodiesMiddleware(app)
    if options.api_key:
        app = AuthMiddleware(app, options.api_key)
    if options.allowed_origins:
        exposed = ["Retry-After", "X-Request-Id"]
        app = CORSMiddleware(app, options.allowed_origins, ["*"], ["*"], expose_headers=exposed)
    return RequestIdMiddleware(PathAliasesMiddleware(app), options.enable_log_requests)
