"""Every failure leaves as JSON in OpenAI's shape."""

import json
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from sapwood.core.errors import EngineError, RequestError
from sapwood.server.service import UnknownModelError


def encode(payload: Any) -> bytes:
    """ASCII, so that any string survives: clients can send halves of surrogate pairs."""
    return json.dumps(payload, separators=(",", ":")).encode()


def json_response(payload: Any, status: int = 200) -> Response:
    return Response(encode(payload), status, media_type="application/json")


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def error_response(status: int, message: str, param: str | None = None) -> Response:
    return json_response(error_body(status, message, param), status)


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        status = 404 if isinstance(error, UnknownModelError) else 400
        return error_response(status, str(error), error.param)

    @app.exception_handler(EngineError)
    async def stopped(_: Request, error: EngineError) -> Response:
        return error_response(503, str(error))

    @app.exception_handler(HTTPException)
    async def other(_: Request, error: HTTPException) -> Response:
        response = error_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            return error_response(400, f"the body is not valid JSON: {first['ctx']['error']}")
        if len(first["loc"]) < 2:
            return error_response(400, "the body must be a JSON object, sent as application/json")
        field = str(first["loc"][1])
        return error_response(400, f"{field}: {first['msg']}", field)
