"""Looking into the prefix cache, and emptying it."""

from dataclasses import replace

from fastapi import FastAPI, Response

from sapwood.chat.conversation import Conversation
from sapwood.chat.processor import ChatProcessor
from sapwood.core.constraints import Constraint
from sapwood.engine.inputs.group import RequestGroup
from sapwood.server.bodies import Json, read_body
from sapwood.server.errors import json_response
from sapwood.server.openai.bodies import ChatBody, CompletionBody
from sapwood.server.service import Service

SHOWN_CHARS = 60
MARK = "\ue000sapwood-edge\ue000"


def add_routes(app: FastAPI, service: Service) -> None:
    @app.post("/cache/explain")
    def explain(given: Json) -> Response:
        body = (
            read_body(ChatBody, given) if "messages" in given else read_body(CompletionBody, given)
        )
        service.catalog.generator_name(body.model)
        params, conversation = replace(body.params(service.input_processor.defaults), n=1), None
        group = RequestGroup(is_limited=True)
        if isinstance(body, ChatBody):
            conversation = body.conversation(body.messages)
            prompt: str | list[int] = service.chat.prompt(conversation)
            images = conversation.images
            [request] = service.add(group, body, prompt, params, "messages", Constraint(), images)
            prompt = request.prompt.token_ids if images else prompt
        else:
            [request] = service.add(group, body, prompt := body.only_prompt(), params, "prompt")
        ids = request.prompt.token_ids
        counts = service.engine.count_cached(request)
        held = {"host": 0, "storage": 0} | {tier: x.usable for tier, x in counts.items()}
        reply: Json = {"prompt_tokens": len(ids), "cached_tokens": held, "divergence": None}
        if (index := max(x.matched for x in counts.values())) < len(ids):
            tokenizer = service.input_processor.tokenizer
            if isinstance(prompt, str):
                num_after = len(ids) - index
                with service.taking_turns(prompt):
                    text, at = prompt, tokenizer.offset_from_end(prompt, num_after, ids[-1])
            else:
                text, at = tokenizer.decode(ids), len(tokenizer.decode(ids[:index]))
            reply["divergence"] = {
                "token_index": index,
                **(_place(service.chat, conversation, text, at) if conversation else {}),
                "text_before": text[max(0, at - SHOWN_CHARS) : at],
                "text_after": text[at : at + SHOWN_CHARS],
            }
        return json_response(reply)

    @app.post("/reset_prefix_cache")
    def reset() -> Response:
        return json_response({"success": service.engine.clear_cache()})

    @app.get("/flush_cache", include_in_schema=False)
    @app.post("/flush_cache")
    def flush() -> Response:
        if service.engine.clear_cache():
            return Response("Cache flushed.\n", media_type="text/plain")
        return Response(
            "Not flushed: requests are running or waiting.\n", 400, media_type="text/plain"
        )


def _place(chat: ChatProcessor, conversation: Conversation, prompt: str, at: int) -> Json:
    """The message that holds a prompt's character, or that comes next if the template wrote it.

    Each is found by marking its two ends, inside any whitespace that the template might trim.
    """
    messages, leads = [], []
    for message in conversation.messages:
        content = message["content"]
        leads.append(lead := len(content) - len(content.lstrip()))
        marked = content.replace(content.strip(), f"{MARK}{content.strip()}{MARK}", 1)
        messages.append(message | {"content": marked if lead < len(content) else content})
    pieces = chat.prompt(replace(conversation, messages=messages)).split(MARK)
    indices = [i for i, message in enumerate(messages) if MARK in message["content"]]
    if "".join(pieces) == prompt and len(pieces) == 2 * len(indices) + 1:
        end = 0
        for index, before, own in zip(indices, pieces[::2], pieces[1::2], strict=False):
            start, end = end + len(before), end + len(before) + len(own)
            if at <= end:
                offset = at - start + leads[index] if at >= start else None
                return {"message_index": index, "message_offset": offset}
    return {"message_index": None, "message_offset": None}
