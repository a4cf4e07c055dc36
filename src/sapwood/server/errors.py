"""Every failure leaves as JSON, in the shape of its route's dialect. OpenAI's is the default."""

import json
import operator
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from sapwood.core.errors import (
    BusyError,
    EngineError,
    ForbiddenError,
    NotFoundError,
    PromptTooLongError,
    RequestError,
)

STATUSES = {NotFoundError: 404, ForbiddenError: 403}
ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
LLAMA_SERVER_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
LLAMA_SERVER_PATHS = (
    *("/completion", "/completions", "/infill", "/apply-template"),
    *("/embedding", "/embeddings", "/props", "/slots", "/models/load", "/models/unload"),
)
RETRY_AFTER_S = 1

_encoder = json.JSONEncoder(separators=(",", ":"), default=operator.call)


def encode(payload: Any) -> bytes:
    """Writes JSON in ASCII, so that even half of a surrogate pair from a client survives.

    A function in `payload` stands for its result. A long list of those is never held whole, and
    other threads can take the GIL between its items.
    """
    return _encoder.encode(payload).encode()


def json_response(payload: Any, status: int = 200) -> Response:
    return Response(encode(payload), status, media_type="application/json")


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def anthropic_error_body(status: int, message: str) -> dict[str, Any]:
    kind = ANTHROPIC_KINDS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def llama_server_error_body(status: int, message: str, **more: Any) -> dict[str, Any]:
    kind = LLAMA_SERVER_KINDS.get(status, "invalid_request_error")
    return {"error": {"code": status, "message": message, "type": kind, **more}}


def error_response(scope: Scope, status: int, message: str, param: str | None = None) -> Response:
    if _is_anthropic(scope):
        return json_response(anthropic_error_body(status, message), status)
    if is_ollama(scope):
        return json_response({"error": message}, status)
    if is_llama_server(scope):
        return json_response(llama_server_error_body(status, message), status)
    return json_response(error_body(status, message, param), status)


def _is_anthropic(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/v1/messages"))


def is_ollama(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/api/"))


def is_llama_server(scope: Scope) -> bool:
    return scope["path"] in LLAMA_SERVER_PATHS


def status_of(error: RequestError) -> int:
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 400)


def unavailable(scope: Scope, error: EngineError) -> Response:
    response = error_response(scope, 503, str(error))
    if isinstance(error, BusyError):
        response.headers["Retry-After"] = str(RETRY_AFTER_S)
    return response


def last_event(scope: Scope, message: str) -> bytes:
    """Ends a stream whose replica was lost, with an error that the route's clients raise."""
    if is_ollama(scope):
        return encode({"error": message}) + b"\n"
    if is_llama_server(scope):
        return b"data: %b\n\n" % encode(llama_server_error_body(503, message))
    if _is_anthropic(scope):
        event = anthropic_error_body(503, message)
    elif scope["path"] == "/v1/responses":
        # OpenAI's client raises an exception only for an event that has `error`.
        event = {"type": "error", "code": "server_error", "message": message, "param": None}
        event |= error_body(503, message)
    else:
        return b"data: %b\n\ndata: [DONE]\n\n" % encode(error_body(503, message))
    return b"event: error\ndata: %b\n\n" % encode(event)


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        message = str(error)
        if isinstance(error, PromptTooLongError) and _is_anthropic(request.scope):
            # Claude Code compacts its conversation when it reads these words.
            sizes = f"{error.num_tokens} tokens > {error.limit} maximum"
            message = f"prompt is too long: {sizes}. {message}"
        if isinstance(error, PromptTooLongError) and is_llama_server(request.scope):
            counts = {"n_prompt_tokens": error.num_tokens, "n_ctx": error.limit + 1}
            body = llama_server_error_body(400, message, type="exceed_context_size_error", **counts)
            return json_response(body, 400)
        return error_response(request.scope, status_of(error), message, error.param)

    @app.exception_handler(EngineError)
    async def stopped(request: Request, error: EngineError) -> Response:
        return unavailable(request.scope, error)

    @app.exception_handler(HTTPException)
    async def other(request: Request, error: HTTPException) -> Response:
        response = error_response(request.scope, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first, field = error.errors()[0], None
        if first["type"] == "json_invalid":
            message = f"the body is not valid JSON: {first['ctx']['error']}"
        elif len(first["loc"]) < 2:
            message = "the body must be a JSON object, sent as application/json"
        else:
            field = str(first["loc"][1])
            message = f"{field}: {first['msg']}"
        return error_response(request.scope, 400, message, field)
