"""/cache/warm, which computes prompts or passages ahead of the requests that will need them."""

import sys
from collections.abc import Sequence
from os.path import commonprefix

from fastapi import FastAPI, Request, Response

from sapwood.chat.conversation import Conversation
from sapwood.chat.document_order import MARK
from sapwood.chat.documents import Document
from sapwood.chat.history import INSTRUCTING
from sapwood.core.constraints import Constraint
from sapwood.core.errors import RequestError
from sapwood.core.outputs import Update
from sapwood.core.retention_hint import RetentionHint
from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.inputs.group import RequestGroup
from sapwood.server.anthropic.blocks import as_document
from sapwood.server.anthropic.bodies import MessagesBody
from sapwood.server.anthropic.cache_marks import cache_marks, mark_times
from sapwood.server.fields.bodies import GenerationBody, Json, check_choices
from sapwood.server.fields.retention import CacheMark
from sapwood.server.middleware.queue_limit import WARMING_PATH
from sapwood.server.model_server import ModelServer
from sapwood.server.openai.bodies import CompletionBody
from sapwood.server.replies.base import DataReply
from sapwood.server.replies.generation import GenerationResponse
from sapwood.server.routes.cache import conversation_of, read_any_body
from sapwood.server.service import Service

QUESTION = {"role": "user", "content": f"{MARK}?"}  # Templates need one. It is never computed.
OTHER_PROMPTS = ("prompt", "documents", "input", "instructions", "previous_response_id")


class WarmReply(DataReply):
    """Says how much was computed, once all of it has been."""

    def __init__(self, group: RequestGroup, document_order: Sequence[int] | None) -> None:
        self._sizes = [len(spec.prompt.token_ids) for spec in group.specs]
        self._order = {"document_order": document_order} if document_order else {}

    def whole(self, outputs: Sequence[Update]) -> Json:
        return {
            "prompts": len(self._sizes),
            "prompt_tokens": sum(self._sizes),
            "cached_tokens": sum(output.num_cached_tokens for output in outputs),
            **self._order,
        }

    def chunks(self, update: Update) -> Sequence[Json]:
        return ()  # It is never streamed.


def add_routes(app: FastAPI, server: ModelServer) -> None:
    @app.post(WARMING_PATH)
    @server.with_model
    def warm(service: Service, body: Json, http: Request) -> Response:
        if (passages := body.get("passages")) is not None:
            body = body | {"messages": [*_opening(body), QUESTION]}
        asked = read_any_body(body, is_anthropic="anthropic-version" in http.headers)
        service.catalog.generator_name(asked.model)
        if not service.models.options.enable_prefix_caching:
            raise RequestError("there is no cache to warm: prefix caching is off")
        asked.priority = -sys.maxsize if service.options.enable_priority_scheduling else sys.maxsize
        keep = asked.params(service.input_processor.defaults).truncate_prompt_tokens
        params = SamplingParams(max_tokens=0, seed=0, truncate_prompt_tokens=keep)
        group, order = RequestGroup(is_limited=True), None
        if isinstance(asked, CompletionBody):
            for prompt in asked.prompts():
                service.add(group, asked, prompt, params, "prompt")
        else:
            chat = service.arrange(asked, conversation_of(asked, service), group)
            marks = cache_marks(asked, chat) if isinstance(asked, MessagesBody) else ()
            hints, order = service.retention(marks, chat), chat.document_order
            if passages is None:
                text, images = service.chat.prompt(chat), chat.images
                service.add(group, asked, text, params, "messages", Constraint(), images, hints)
            else:
                _add_passages(service, group, asked, params, chat, passages, hints)
        return GenerationResponse(service, group, WarmReply(group, order), stream=False)


def _opening(body: Json) -> list[Json]:
    for name in OTHER_PROMPTS:
        if body.get(name):
            raise RequestError(f"passages cannot be warmed together with {name}", name)
    messages = body.get("messages") or []
    if isinstance(messages, list) and all(
        isinstance(x, dict) and x.get("role") in INSTRUCTING for x in messages
    ):
        return messages
    raise RequestError("passages take no messages but system messages", "passages")


def _add_passages(
    service: Service,
    group: RequestGroup,
    body: GenerationBody,
    params: SamplingParams,
    conversation: Conversation,
    given: object,
    hints: Sequence[RetentionHint],
) -> None:
    """For each passage, adds the tokens that all the chats which put it first begin with.

    Ending there, and not after a question, leaves a hybrid's checkpoint where they can use it.
    """
    passages = conversation.given_documents(given, None, "passages").documents
    check_choices(len(passages), "passages")
    if not passages or conversation.images:
        raise RequestError("passages must not be empty, or follow an image", "passages")
    sample = service.chat.prompt(conversation.with_documents([{"text": f"{MARK}!"}]))
    if QUESTION["content"] in sample.partition(f"{MARK}!")[0]:
        problem = "this chat template puts documents after the question, so none can be warmed"
        raise RequestError(problem, "passages")
    for index, passage in enumerate(passages):
        document, times = _read_passage(passage, where := f"passages[{index}]")
        alone = service.arrange(body, conversation.with_documents([document]), group)
        # A passage that is computed apart includes the whitespace before the next.
        first = alone.with_documents([document] * (1 + service.chat.computes_apart(alone)))
        both = [
            service.tokenize(x, add_special_tokens=bool(body.add_special_tokens))
            for x in (first, conversation.with_documents([document, {"text": MARK}]))
        ]
        shared: list[int] = list(commonprefix(both))  # noqa: RUF071  # Not paths.
        group.count("prompt tokens", len(both[0]) - len(shared), where)  # Those left out.
        own = service.retention([CacheMark(len(alone.messages), x) for x in times], alone)
        service.add(group, body, shared, params, where, retention=[*hints, *own])


def _read_passage(passage: Document, where: str) -> tuple[Document, list[int]]:
    """Reads a block as Messages would, with the times of its `cache_control` marks."""
    match passage:
        case {"type": "document", "source": dict()} | {"type": "search_result", "content": list()}:
            if document := as_document(passage):
                return document, list(mark_times(passage))
            raise RequestError(f"{where} must hold nothing but text", where)
    return passage, []
