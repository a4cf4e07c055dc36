"""Keeps the adapters that clients load and unload the same on every replica."""

import asyncio
import json
import logging
from collections.abc import Collection

from sapwood.cluster.calls import Fleet, HttpRequest, ResponseChunk, ask_each, ask_whole
from sapwood.cluster.routing_key import json_object

logger = logging.getLogger(__name__)

LOAD_ROUTES = ("/v1/load_lora_adapter", "/load_lora_adapter")
ROUTES = (*LOAD_ROUTES, "/v1/unload_lora_adapter", "/unload_lora_adapter")
TIMEOUT_S = 120


class AdapterSync:
    """Records each load and unload of an adapter, and repeats them for new replicas."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._changes: dict[str, HttpRequest] = {}  # The last load or unload of each adapter.
        # The adapters that each replica failed to load as it caught up.
        self.lacking: dict[str, set[str]] = {}
        # Held during a change, so that no replica joins partway through it.
        self.lock = asyncio.Lock()

    async def change(
        self, call: HttpRequest, replicas: Collection[str]
    ) -> dict[str, ResponseChunk]:
        """Sends a load or unload to all replicas. A load that some refuse is undone."""
        replies = await ask_each(self._fleet, replicas, call, TIMEOUT_S)
        if not (agreed := [x for x, reply in replies.items() if reply.status == 200]):
            return replies
        name = str(json_object(call.body).get("lora_name"))
        if call.scope["path"] not in LOAD_ROUTES:
            # A replica that refused to unload the adapter did not have it.
            replies = dict.fromkeys(replies, replies[agreed[0]])
        elif len(agreed) < len(replies):
            logger.error("only some replicas could load the adapter %r, so none keeps it", name)
            await ask_each(self._fleet, replies, call := _unloading(name, call), TIMEOUT_S)
        self._changes[name] = call
        for lacking in self.lacking.values():
            lacking.discard(name)
        return replies

    async def catch_up(self, replica: str) -> None:
        """Repeats the changes, for a replica that has had all, some or none of them."""
        lacking = self.lacking[replica] = set()
        for name, call in self._changes.items():
            await ask_whole(self._fleet, replica, _unloading(name, call), TIMEOUT_S)
            if call.scope["path"] in LOAD_ROUTES:
                reply = await ask_whole(self._fleet, replica, call, TIMEOUT_S)
                if reply.status != 200:
                    text = reply.body.decode(errors="replace")
                    logger.error("replica %s cannot load the adapter %r: %s", replica, name, text)
                    lacking.add(name)


def _unloading(name: str, like: HttpRequest) -> HttpRequest:
    """Makes a request that unloads an adapter, with the API key of `like`."""
    path, body = "/v1/unload_lora_adapter", json.dumps({"lora_name": name}).encode()
    headers = [x for x in like.scope["headers"] if x[0] != b"content-length"]
    return HttpRequest(
        {**like.scope, "path": path, "raw_path": path.encode(), "headers": headers}, body
    )
