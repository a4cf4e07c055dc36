"""Chat and text completions. Each route is a plain function, so it runs off the event loop."""

from fastapi import FastAPI, Response

from sapwood.engine.inputs.group import RequestGroup
from sapwood.server.model_server import ModelServer
from sapwood.server.openai.bodies import ChatBody, CompletionBody
from sapwood.server.openai.chat_reply import ChatReply
from sapwood.server.openai.completion_reply import CompletionReply
from sapwood.server.replies.generation import GenerationResponse
from sapwood.server.replies.size_limits import check_prompt_output
from sapwood.server.service import Service


def add_routes(app: FastAPI, server: ModelServer) -> None:
    @app.post("/v1/chat/completions")
    @server.with_model
    def chat(service: Service, body: ChatBody) -> Response:
        model = service.catalog.generator_name(body.model)
        params = body.params(service.input_processor.defaults)
        conversation = body.conversation(body.messages)
        turn, group = service.begin_turn(body, conversation, params)
        reply = ChatReply(body, model, service.models.tokenizer, group.specs, conversation, turn)
        return GenerationResponse(service, group, reply, stream=bool(body.stream))

    @app.post("/v1/completions")
    @server.with_model
    def complete(service: Service, body: CompletionBody) -> Response:
        model = service.catalog.generator_name(body.model)
        params = body.params(service.input_processor.defaults)
        group, echoes, tokenizer = RequestGroup(is_limited=True), [], service.models.tokenizer
        for prompt in body.prompts():
            used = service.add(group, body, prompt, params, "prompt")[0].prompt
            if not body.echo:
                echoes.append("")
            elif isinstance(prompt, str) and not used.num_truncated:
                echoes.append(prompt)
            else:
                echoes.append(tokenizer.decode(used.token_ids))
            check_prompt_output(
                (), "prompt", repeats_prompt=False, echo_chars=sum(map(len, echoes))
            )
        reply = CompletionReply(body, model, tokenizer, group.specs, echoes)
        return GenerationResponse(service, group, reply, stream=bool(body.stream))
