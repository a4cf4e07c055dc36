"""Finds out what a URL serves, and fits requests to it."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sapwood.bench.calls import CHAT, COMPLETIONS, Call, Json, short_call
from sapwood.bench.client import Outcome, describe, send
from sapwood.bench.options import BenchOptions
from sapwood.bench.wire import Address, exchange
from sapwood.core.errors import LoadError

LIST_TIMEOUT_S = 15


@dataclass(frozen=True)
class Server:
    """A server under test, with the model that requests to it name."""

    address: Address
    model: str
    kept_names: frozenset[str]  # A request for any other model goes to `model`.
    extra_body: Json

    def fit(self, call: Call) -> Call:
        name = str(call.body.get("model"))
        body = {**call.body, "model": name if name in self.kept_names else self.model}
        body["stream"] = True
        if call.route in (CHAT, COMPLETIONS):
            body["stream_options"] = {"include_usage": True}
        removed = {name for name, value in self.extra_body.items() if value is None}
        body = {name: x for name, x in (body | self.extra_body).items() if name not in removed}
        return replace(call, body=body)


async def connect(
    address: Address,
    model: str | None,
    calls: Sequence[Call],
    options: BenchOptions,
    warn: Callable[[str], None],
) -> Server:
    """Sends one short request to each model and route, so that a mistake shows before any run."""
    cards = await _list_models(address)
    bases = [name for name, card in cards.items() if not card.get("parent")]
    if not (chosen := model or next(iter(bases or cards), None)):
        raise LoadError(f"{address.url}/v1/models lists no model: check the URL, or give --model")
    adapters = set(options.adapters or ())
    kept = adapters | (cards.keys() - bases if model else cards.keys())
    server = Server(address, chosen, frozenset(kept), options.extra_body or {})
    for route, name in dict.fromkeys(
        (x.route, str(server.fit(x).body.get("model"))) for x in calls
    ):
        call, outcome = short_call(route), Outcome(0, 0)
        call.body["model"] = name
        await send(address, server.fit(call), outcome, options.timeout)
        _check_key(address, outcome.status)
        if outcome.status in (404, 405):
            raise LoadError(f"{address.url}{route} does not serve {name!r}: {outcome.failure}")
    for name in sorted(adapters - cards.keys()):
        warn(f"{address.url} does not list the adapter {name!r}, and may be using its base model.")
    return server


async def _list_models(address: Address) -> dict[str, Json]:
    body = bytearray()
    try:
        async with asyncio.timeout(LIST_TIMEOUT_S):
            status = await exchange(address, "/v1/models", None, lambda _, data: body.extend(data))
    except OSError as error:
        raise LoadError(f"cannot reach {address.url}: {describe(error, LIST_TIMEOUT_S)}") from None
    _check_key(address, status)
    if status >= 500:
        raise LoadError(f"{address.url} is not ready: HTTP {status}")
    try:
        return {str(card["id"]): card for card in json.loads(body)["data"]}
    except (ValueError, LookupError, TypeError):
        return {}


def _check_key(address: Address, status: int) -> None:
    if status in (401, 403):
        cause = "refused the API key" if address.key else "needs an API key"
        raise LoadError(f"{address.url} {cause} (HTTP {status}): set --api-key or OPENAI_API_KEY")
