"""/v1/responses."""

from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Response

from sapwood.core.errors import RequestError
from sapwood.server.errors import encode, json_response
from sapwood.server.middleware.auth import tenant
from sapwood.server.model_server import ModelServer
from sapwood.server.replies.generation import GenerationResponse
from sapwood.server.response_store import StoredResponse
from sapwood.server.responses.bodies import ResponsesBody
from sapwood.server.responses.history import all_items
from sapwood.server.responses.reply import ResponseReply
from sapwood.server.service import Service


def add_routes(app: FastAPI, server: ModelServer) -> None:
    store = server.response_store
    # Each running reply and a way to abort it, by tenant and id.
    running: dict[tuple[str, str], tuple[ResponseReply, Callable[[], None]]] = {}

    @app.post("/v1/responses")
    @server.with_model
    def create_response(service: Service, body: ResponsesBody) -> Response:
        model = service.catalog.generator_name(body.model)
        params = body.params(service.input_processor.defaults)
        conversation = body.to_conversation(items := all_items(body, store))
        turn, group = service.begin_turn(body, conversation, params, "input")
        tokenizer, tools = service.input_processor.tokenizer, conversation.toolset
        reply = ResponseReply(turn, group.specs[0], tokenizer, model, body, tools, store.new_key())
        key, inputs = (tenant.get(), reply.id), None if body.store is False else encode(items)

        def keep() -> None:
            if inputs is not None:
                outputs = encode(reply.items(with_logprobs=False))
                store.put(reply.id, StoredResponse(encode(reply.snapshot()), inputs, outputs))
            del running[key]

        running[key], reply.on_end = (reply, partial(service.engine.abort, group)), keep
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
            reply, abort = found
            reply.cancel()
            abort()
        return get_response(response_id)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        if (tenant.get(), response_id) in running:
            raise RequestError("the response is still running: cancel it first", "response_id")
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
