"""/v1/messages."""

from fastapi import FastAPI, Response

from sapwood.server.anthropic.bodies import CountBody, MessagesBody
from sapwood.server.anthropic.reply import MessageReply
from sapwood.server.errors import json_response
from sapwood.server.generation import Generation
from sapwood.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    intake = service.engine.intake

    @app.post("/v1/messages")
    def create_message(body: MessagesBody) -> Response:
        model, params = service.model_name(body.model), body.params(intake.defaults)
        turn, requests = service.begin_turn(body, body.conversation(), params)
        reply = MessageReply(turn, requests[0], intake.tokenizer, model)
        return Generation(service, requests, reply, stream=bool(body.stream))

    @app.post("/v1/messages/count_tokens")
    def count_tokens(body: CountBody) -> Response:
        service.model_name(body.model)
        prompt = service.chat.prompt(body.conversation())
        ids = intake.tokenizer.encode(prompt, add_special_tokens=False, param="messages")
        return json_response({"input_tokens": len(ids)})
