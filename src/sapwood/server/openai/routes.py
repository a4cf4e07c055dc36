"""The routes. Those that tokenise are plain functions, which FastAPI runs off the event loop."""

from fastapi import FastAPI, Response

from sapwood.core.errors import RequestError
from sapwood.engine.sampling import checked_ids
from sapwood.server.errors import json_response
from sapwood.server.generation import Generation
from sapwood.server.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from sapwood.server.openai.chat_reply import ChatReply
from sapwood.server.openai.completion_reply import CompletionReply
from sapwood.server.service import Service


def add_routes(app: FastAPI, service: Service) -> None:
    intake = service.engine.intake
    tokenizer = intake.tokenizer

    @app.post("/v1/chat/completions")
    def chat(body: ChatBody) -> Response:
        model, params = service.model_name(body.model), body.params(intake.defaults)
        conversation = body.conversation(body.messages)
        turn, requests = service.begin_turn(body, conversation, params)
        reply = ChatReply(body, model, tokenizer, requests, conversation, turn)
        return Generation(service, requests, reply, stream=bool(body.stream))

    @app.post("/v1/completions")
    def complete(body: CompletionBody) -> Response:
        model, params = service.model_name(body.model), body.params(intake.defaults)
        requests, echoes = [], []
        for prompt in body.prompts():
            requests += service.requests(body, prompt, params, "prompt")
            used = requests[-1].prompt
            if not body.echo:
                echoes.append("")
            elif isinstance(prompt, str) and not used.num_truncated:
                echoes.append(prompt)
            else:
                echoes.append(tokenizer.decode(used.token_ids))
        reply = CompletionReply(body, model, tokenizer, requests, echoes)
        return Generation(service, requests, reply, stream=bool(body.stream))

    @app.get("/v1/models")
    async def models() -> Response:
        card = {
            "object": "model",
            "created": service.created,
            "owned_by": "sapwood",
            "root": service.source,
            "parent": None,
            "max_model_len": intake.max_model_len,
        }
        return json_response({"object": "list", "data": [{"id": x, **card} for x in service.names]})

    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        service.model_name(body.model)
        if body.messages is not None and body.prompt is None:
            text, param = service.chat.prompt(body.conversation(body.messages)), "messages"
        elif body.prompt is not None and body.messages is None:
            text, param = body.prompt, "prompt"
        else:
            raise RequestError("send either prompt or messages", "prompt")
        add = param == "prompt" if body.add_special_tokens is None else body.add_special_tokens
        ids = tokenizer.encode(text, add_special_tokens=add, param=param)
        limit = intake.max_model_len
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": limit})

    @app.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Response:
        service.model_name(body.model)
        text = tokenizer.decode(checked_ids(body.tokens, intake.vocab_size, "tokens"))
        return json_response({"prompt": text, "text": text})  # vLLM's key, and SGLang's.
