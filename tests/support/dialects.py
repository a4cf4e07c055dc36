"""One turn through each official client, streamed or not, told in the same terms."""

import json
from dataclasses import dataclass, field

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response


@dataclass
class Answer:
    reasoning: str = ""
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments)
    ending: str = "stop"  # stop, calls or length
    call_ids: list = field(default_factory=list, compare=False)
    num_tokens: int = field(default=0, compare=False)
    history: list = field(default_factory=list, compare=False)  # To send back.

    def add_call(self, call_id, name, arguments):
        self.call_ids.append(call_id)
        if self.ending != "length":
            self.calls.append((name, json.loads(arguments)))


def chat(server, messages, stream, *, functions=(), must_call=False, schema=None, **options):
    if functions:
        options["tools"] = [{"type": "function", "function": each} for each in functions]
        options.setdefault("tool_choice", "required" if must_call else "auto")
    if schema:
        options["response_format"] = {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": schema},
        }
    if budget := options.pop("budget", None):
        options["extra_body"] = {"thinking_token_budget": budget}
    create, options = (
        server.client.chat.completions.create,
        {"model": "m", "temperature": 0} | options,
    )
    if stream:
        state, usage = ChatCompletionStreamState(), {"include_usage": True}
        for chunk in create(messages=messages, stream=True, stream_options=usage, **options):
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
        reply = state.current_completion_snapshot
    else:
        reply = create(messages=messages, **options)
    [choice] = reply.choices
    message, extra = choice.message, choice.message.model_extra
    assert extra.get("reasoning") == extra.get("reasoning_content")
    ending = choice.finish_reason.removeprefix("tool_")
    answer = Answer(extra.get("reasoning", ""), message.content or "", [], ending)
    for call in message.tool_calls or ():
        answer.add_call(call.id, call.function.name, call.function.arguments)
    answer.num_tokens, answer.history = reply.usage.completion_tokens, [message.to_dict()]
    return answer


def responses(server, messages, stream, *, functions=(), must_call=False, schema=None, **options):
    if functions:
        options["tools"] = [{"type": "function", "strict": False, **each} for each in functions]
        options.setdefault("tool_choice", "required" if must_call else "auto")
    if schema:
        options["text"] = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
    if budget := options.pop("budget", None):
        options["extra_body"] = {"thinking_token_budget": budget}
    options |= {
        "model": "m",
        "temperature": 0,
        "max_output_tokens": options.pop("max_tokens", None),
    }
    if stream:
        with server.client.responses.stream(input=messages, **options) as events:
            events = list(events)
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert events[-1].type == f"response.{reply.status}"
        for item in reply.output:
            own = [x for x in events if x.type.endswith(".delta") and x.item_id == item.id]
            whole = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(event.delta for event in own) == whole
    else:
        reply = server.client.responses.create(input=messages, **options)
        Response.model_validate(reply.to_dict())
    answer = Answer(text=reply.output_text, num_tokens=reply.usage.output_tokens)
    answer.ending = "stop" if reply.status == "completed" else "length"
    for item in reply.output:
        answer.history.append(item.to_dict())
        if item.type == "reasoning":
            answer.reasoning = item.content[0].text
        elif item.type == "function_call":
            answer.add_call(item.call_id, item.name, item.arguments)
    answer.ending = "calls" if answer.calls else answer.ending
    return answer


def messages_api(
    server, messages, stream, *, functions=(), must_call=False, schema=None, **options
):
    if functions:
        options["tools"] = [
            {"name": x["name"], "description": x["description"], "input_schema": x["parameters"]}
            for x in functions
        ]
        options.setdefault("tool_choice", {"type": "any" if must_call else "auto"})
    if schema:
        options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if budget := options.pop("budget", None):
        options["thinking"] = {"type": "enabled", "budget_tokens": budget}
    options = {"model": "m", "max_tokens": 500, "extra_body": {"temperature": 0}} | options
    if stream:
        with server.anthropic.messages.stream(messages=messages, **options) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(messages=messages, **options)
    ending = {"end_turn": "stop", "tool_use": "calls", "max_tokens": "length"}[reply.stop_reason]
    answer = Answer(ending=ending, num_tokens=reply.usage.output_tokens)
    answer.history = [{"role": "assistant", "content": reply.content}]
    for block in reply.content:
        if block.type == "thinking":
            answer.reasoning = block.thinking
        elif block.type == "text":
            answer.text = block.text
        else:
            answer.add_call(block.id, block.name, json.dumps(block.input))
    return answer


DIALECTS = [chat, responses, messages_api]


def tool_result(dialect, call_id, text, is_error=False):
    if dialect is messages_api:
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return {"role": "user", "content": [block | {"is_error": is_error}]}
    text = f"Error: {text}" if is_error else text
    if dialect is responses:
        return {"type": "function_call_output", "call_id": call_id, "output": text}
    return {"role": "tool", "tool_call_id": call_id, "content": text}
