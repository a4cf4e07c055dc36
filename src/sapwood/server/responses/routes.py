"""/v1/responses."""

from fastapi import FastAPI, Response

from sapwood.core.errors import NotFoundError, RequestError
from sapwood.engine.inputs.group import RequestGroup
from sapwood.server.bodies import Json
from sapwood.server.errors import json_response
from sapwood.server.middleware.auth import tenant
from sapwood.server.replies.generation import GenerationResponse
from sapwood.server.responses.bodies import ResponsesBody
from sapwood.server.responses.reply import ResponseReply, response_id_of
from sapwood.server.responses.store import ResponseStore
from sapwood.server.service import Service

MAX_REFERENCES = 1024


def add_routes(app: FastAPI, service: Service) -> None:
    store = ResponseStore()
    running: dict[tuple[str, str], tuple[ResponseReply, RequestGroup]] = {}  # By tenant and id.

    def resolve(items: list[Json]) -> list[Json]:
        references = [str(x.get("id")) for x in items if x.get("type") == "item_reference"]
        if len(references) > MAX_REFERENCES:
            raise RequestError(f"input refers to over {MAX_REFERENCES} items", "input")
        outputs = (store.get(x, "input")[0]["output"] for x in set(map(response_id_of, references)))
        known = {item["id"]: item for output in outputs for item in output}
        if missing := set(references) - known.keys():
            raise NotFoundError(f"input: there is no item {min(missing)!r:.80}", "input")
        return [known[x["id"]] if x.get("type") == "item_reference" else x for x in items]

    @app.post("/v1/responses")
    def create_response(body: ResponsesBody) -> Response:
        model = service.catalog.generator_name(body.model)
        params = body.params(service.input_processor.defaults)
        items = resolve(body.items())
        if body.previous_response_id:
            previous, inputs = store.get(body.previous_response_id, "previous_response_id")
            items = [*inputs, *previous["output"], *items]
        turn, group = service.begin_turn(body, body.to_conversation(items), params, "input")
        reply = ResponseReply(turn, group.specs[0], service.input_processor.tokenizer, model, body)

        key = tenant.get(), reply.id

        def keep() -> None:
            if body.store is not False:
                store.put(reply.snapshot(), items)
            del running[key]

        running[key], reply.on_end = (reply, group), keep
        receipt = reply.snapshot() if body.background else None
        return GenerationResponse(service, group, reply, stream=bool(body.stream), receipt=receipt)

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str) -> Response:
        if found := running.get((tenant.get(), response_id)):
            return json_response(found[0].snapshot())
        return json_response(store.get(response_id, "id")[0])

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel_response(response_id: str) -> Response:
        if found := running.get((tenant.get(), response_id)):
            reply, group = found
            reply.cancel()
            service.engine.abort(group)
        return await get_response(response_id)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
