"""Reads what routing needs from a request. Bad input is ignored: a replica will refuse it."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from sapwood.cluster.prefixes import Block, blocks_of
from sapwood.server.fields.prompt_outline import outline
from sapwood.server.response_store import owner_of, response_id_of

PROMPT_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/generate", "/cache/explain", "/cache/warm", "/api/chat", "/api/generate"),
    *("/completion", "/completions", "/infill"),
)
RESPONSE_ROUTES = ("/v1/responses", "/cache/explain", "/cache/warm")


@dataclass(frozen=True)
class RoutingKey:
    """The parts of a request that decide which replica should get it."""

    blocks: list[Block] = field(default_factory=list)  # They begin alike where prompts do.
    adapter: str | None = None
    owner: str = ""  # The replica of a stored response that the request needs.


def read_routing_key(
    path: str, data: bytes, tenant: str, model_names: Collection[str]
) -> RoutingKey:
    if stored := re.match(r"/v1/responses/(resp_[^/]+)", path):
        return RoutingKey(owner=owner_of(stored[1]))
    if path not in PROMPT_ROUTES:
        return RoutingKey()
    body = json_object(data)
    partition, adapter = f"{tenant}\0{_string(body.get('cache_salt'))}", _adapter(body, model_names)
    owner = owner_of(_response_id(body)) if path in RESPONSE_ROUTES else ""
    return RoutingKey(list(blocks_of(outline(body), partition, adapter)), adapter, owner)


def json_object(data: bytes) -> dict[str, Any]:
    try:
        return body if isinstance(body := json.loads(data), dict) else {}
    except (ValueError, RecursionError):
        return {}


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _adapter(body: dict[str, Any], model_names: Collection[str]) -> str | None:
    """Finds the adapter, named as the model, as `MODEL:ADAPTER`, or in `lora_path`."""
    model = _string(body.get("model"))
    if model and model not in model_names:
        bases = (f"{name}:" for name in model_names)
        return model.removeprefix(next((x for x in bases if model.startswith(x)), ""))
    return _string(body.get("lora_path")) or None


def _response_id(body: dict[str, Any]) -> str:
    if previous := _string(body.get("previous_response_id")):
        return previous
    items = body.get("input")
    for item in items if isinstance(items, list) else ():
        if isinstance(item, dict) and item.get("type") == "item_reference":
            return response_id_of(_string(item.get("id")))
    return ""
