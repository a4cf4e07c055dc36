"""What a request passes through before any route, on one server or at a gateway."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from sapwood.core.server_options import ServerOptions
from sapwood.server.capture import Capture, CaptureFile
from sapwood.server.gate import Gate
from sapwood.server.guard import Guard
from sapwood.server.limits import Limits
from sapwood.server.request_ids import RequestIds


def with_checks(
    app: ASGIApp, options: ServerOptions, gate: Gate, capture: CaptureFile | None
) -> ASGIApp:
    """The last that is added is met first."""
    app = Limits(Capture(app, capture) if capture else app, gate)
    if options.api_key:
        app = Guard(app, options.api_key)
    if options.allowed_origins:
        exposed = ["Retry-After", "X-Request-Id"]
        app = CORSMiddleware(app, options.allowed_origins, ["*"], ["*"], expose_headers=exposed)
    return RequestIds(app, options.enable_log_requests)
