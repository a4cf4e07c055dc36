"""/generate, and what SGLang's clients and routers ask of a server."""

from fastapi import FastAPI, Response

from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.request import Request
from sapwood.server.bodies import check_choices
from sapwood.server.errors import json_response
from sapwood.server.generation import Generation
from sapwood.server.service import Service
from sapwood.server.sglang.bodies import GenerateBody
from sapwood.server.sglang.reply import GenerateReply
from sapwood.server.status_routes import own_version


def add_routes(app: FastAPI, service: Service) -> None:
    suite = service.suite

    @app.put("/generate", include_in_schema=False)
    @app.post("/generate")
    def generate(body: GenerateBody) -> Response:
        check_choices(len(prompts := body.prompts()), body.param)
        items = [body.item(prompt, i, len(prompts)) for i, prompt in enumerate(prompts)]
        check_choices(sum(item.params.n for item in items), body.param)
        requests: list[Request] = []
        for x in items:
            requests += service.requests(x.settings, x.prompt, x.params, body.param, None, x.images)
        rids = [item.rid for item in items for _ in range(item.params.n)]
        reply = GenerateReply(body, suite.tokenizer, requests, rids)
        return Generation(service, requests, reply, stream=bool(body.stream))

    @app.get("/health_generate")
    def health_generate() -> Response:
        if suite.generator:
            params = SamplingParams(max_tokens=1, seed=0)
            list(service.engine.stream(service.intake.requests([0], params, priority=-(2**63))))
        return Response()

    @app.get("/get_model_info", include_in_schema=False)
    @app.get("/model_info")
    async def model_info() -> Response:
        return json_response(_model_info(service))

    @app.get("/get_server_info", include_in_schema=False)
    @app.get("/server_info")
    async def server_info() -> Response:
        settings = service.settings()
        capacity = settings["max_total_tokens"]
        own = {
            "version": own_version(),
            "context_length": suite.max_tokens,
            "max_total_num_tokens": capacity,
            "tp_size": suite.options.tensor_parallel_size,
            "dp_size": 1,
            "internal_states": [{"memory_usage": {"token_capacity": capacity}}],
        }
        return json_response(settings | _model_info(service) | own)


def _model_info(service: Service) -> dict[str, object]:
    options = service.suite.options
    return {
        "model_path": options.model,
        "tokenizer_path": options.tokenizer or options.model,
        "served_model_name": service.catalog.names[0],
        "is_generation": service.suite.generator is not None,
        "has_image_understanding": service.suite.sees,
    }
