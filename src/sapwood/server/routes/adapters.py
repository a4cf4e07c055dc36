"""Loading and unloading adapters at run time, by vLLM's routes and SGLang's."""

from collections.abc import Callable

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from sapwood.core.errors import ForbiddenError, RequestError
from sapwood.engine.adapters.registry import LoraRegistry
from sapwood.server.errors import json_response
from sapwood.server.service import Service


class UnloadBody(BaseModel):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool | None = None


def add_routes(app: FastAPI, service: Service) -> None:
    catalog = service.catalog

    def registry() -> LoraRegistry:
        if catalog.adapters is None or catalog.adapters.folder is None:
            raise ForbiddenError("adapters can be changed only if the server has --lora-dir")
        return catalog.adapters

    @app.post("/v1/load_lora_adapter")
    def load(body: LoadBody) -> Response:
        adapters, name = registry(), body.lora_name
        if catalog.is_model(name):
            raise RequestError(f"{name!r} is the name of a model", "lora_name")
        adapters.add_for_client(name, body.lora_path, replaces=bool(body.load_inplace))
        return _success(name, "added")

    @app.post("/v1/unload_lora_adapter")
    def unload(body: UnloadBody) -> Response:
        registry().remove(body.lora_name)
        return _success(body.lora_name, "removed")

    def as_sglang(change: Callable[[], object]) -> Response:
        adapters, problem = registry(), ""
        try:
            change()
        except RequestError as error:
            problem = str(error)
        loaded = {adapter.name: adapter.source for adapter in adapters.all()}
        reply = {"success": not problem, "error_message": problem, "loaded_adapters": loaded}
        return json_response(reply, 400 if problem else 200)

    @app.post("/load_lora_adapter")
    def sglang_load(body: LoadBody) -> Response:
        return as_sglang(lambda: load(body))

    @app.post("/unload_lora_adapter")
    def sglang_unload(body: UnloadBody) -> Response:
        return as_sglang(lambda: unload(body))


def _success(name: str, verb: str) -> Response:
    text = f"Success: LoRA adapter '{name}' {verb} successfully."
    return PlainTextResponse(text, headers={"X-Content-Type-Options": "nosniff"})
