"""/v1/responses."""

import json

from fastapi import FastAPI, Response

from sapwood.core.errors import NotFoundError, RequestError
from sapwood.core.json_limits import check_json
from sapwood.engine.inputs.group import RequestGroup
from sapwood.server.bodies import Json
from sapwood.server.errors import encode, json_response
from sapwood.server.middleware.auth import tenant
from sapwood.server.middleware.limits import MAX_BODY_BYTES
from sapwood.server.replies.generation import GenerationResponse
from sapwood.server.responses.bodies import ResponsesBody
from sapwood.server.responses.reply import ResponseReply, response_id_of
from sapwood.server.responses.store import ResponseStore, StoredResponse
from sapwood.server.service import Service

MAX_REFERENCES = 1024


def add_routes(app: FastAPI, service: Service) -> None:
    store = ResponseStore()
    running: dict[tuple[str, str], tuple[ResponseReply, RequestGroup]] = {}  # By tenant and id.

    def resolve(items: list[Json]) -> list[Json]:
        references = [str(x.get("id")) for x in items if x.get("type") == "item_reference"]
        if len(references) > MAX_REFERENCES:
            raise RequestError(f"input refers to over {MAX_REFERENCES} items", "input")
        stored = [store.get(response_id_of(x), "input").outputs for x in references]
        known = {item["id"]: item for item in _read_items(stored, "input")}
        if missing := set(references) - known.keys():
            raise NotFoundError(f"input: there is no item {min(missing)!r:.80}", "input")
        return [known[x["id"]] if x.get("type") == "item_reference" else x for x in items]

    @app.post("/v1/responses")
    def create_response(body: ResponsesBody) -> Response:
        model = service.catalog.generator_name(body.model)
        params = body.params(service.input_processor.defaults)
        items = resolve(body.items())
        if body.previous_response_id:
            previous = store.get(body.previous_response_id, param := "previous_response_id")
            items = _read_items([previous.inputs, previous.outputs], param) + items
        turn, group = service.begin_turn(body, body.to_conversation(items), params, "input")
        reply = ResponseReply(turn, group.specs[0], service.input_processor.tokenizer, model, body)
        key, inputs = (tenant.get(), reply.id), None if body.store is False else encode(items)

        def keep() -> None:
            if inputs is not None:
                outputs = encode(reply.items(with_logprobs=False))
                store.put(reply.id, StoredResponse(encode(reply.snapshot()), inputs, outputs))
            del running[key]

        running[key], reply.on_end = (reply, group), keep
        receipt = json_response(reply.snapshot()) if body.background else None
        return GenerationResponse(service, group, reply, stream=bool(body.stream), receipt=receipt)

    @app.get("/v1/responses/{response_id}")
    def get_response(response_id: str) -> Response:
        if found := running.get((tenant.get(), response_id)):
            return json_response(found[0].snapshot())
        return Response(store.get(response_id, "id").response, media_type="application/json")

    @app.post("/v1/responses/{response_id}/cancel")
    def cancel_response(response_id: str) -> Response:
        if found := running.get((tenant.get(), response_id)):
            reply, group = found
            reply.cancel()
            service.engine.abort(group)
        return get_response(response_id)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        if (tenant.get(), response_id) in running:
            raise RequestError("the response is still running: cancel it first", "response_id")
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})


def _read_items(stored: list[bytes], param: str) -> list[Json]:
    """Stored lists of items, joined. What a request brings in this way has a body's limits."""
    if sum(map(len, stored)) > MAX_BODY_BYTES:
        raise RequestError(f"{param} brings over {MAX_BODY_BYTES:,} bytes of history", param)
    check_json(joined := b"[%b]" % b",".join(stored), f"the history that {param} brings", param)
    return [item for items in json.loads(joined) for item in items]
