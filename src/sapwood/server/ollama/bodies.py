"""Translates Ollama's requests."""

from collections.abc import Mapping
from itertools import count, islice
from typing import Any, Literal

from pydantic import BaseModel, Field

from sapwood.chat.conversation import MAX_MESSAGES, Message
from sapwood.core.constraints import StructuredOutputsParams
from sapwood.core.errors import RequestError
from sapwood.core.sampling_params import MAX_LOGPROBS, SamplingParams
from sapwood.server.fields.bodies import Body, BodyConversation, Items, Json, read_body
from sapwood.server.fields.chat_messages import ChatPromptBody, ends_in_reply
from sapwood.server.fields.llama_cpp_fields import (
    NEVER_CUT,
    SET_AT_START,
    LlamaCppFields,
    note_unused,
)

DEFAULTS = {"top_p": 0.9}
UNUSED = dict.fromkeys(("truncate", "shift"), NEVER_CUT)
UNUSED_OPTIONS = {
    "num_ctx": "a request has the model's whole context, which --max-model-len sets",
    "num_keep": NEVER_CUT,
    **dict.fromkeys(("mirostat", "tfs_z", "penalize_newline"), "Ollama has dropped it too"),
    **dict.fromkeys(("num_batch", "num_gpu", "main_gpu", "num_thread", "numa"), SET_AT_START),
    **dict.fromkeys(("use_mmap", "use_mlock", "low_vram", "draft_num_predict"), SET_AT_START),
}
MAX_REORDERED_CALLS = 128  # How far a result looks for a call of its name.
BARE_TEMPLATE = "{{.Prompt}}"  # The one Go template that is taken.


class OllamaBody(Body):
    """The fields that every one of Ollama's requests has."""

    options: Json | None = None
    keep_alive: str | float | None = None


class OllamaGenerationBody(OllamaBody, ChatPromptBody):
    """The fields that /api/chat and /api/generate share."""

    stream: bool | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    def read_options(self) -> LlamaCppFields:
        self.refuse_fields(["documents"])
        note_unused(self.model_extra, UNUSED)
        note_unused(self.options, UNUSED_OPTIONS)
        return read_body(LlamaCppFields, {**(self.options or {}), "model": self.model})

    def params(
        self, options: LlamaCppFields, defaults: Mapping[str, Any], **own: Any
    ) -> SamplingParams:
        wanted = None
        if isinstance(self.format, dict):
            wanted = StructuredOutputsParams(json=self.format, param="format")
        elif self.format:
            wanted = StructuredOutputsParams(json_object=True, param="format")
        depth = self.top_logprobs or 0 if self.logprobs else None
        return options.llama_cpp_params({**DEFAULTS, **defaults}, wanted, logprobs=depth, **own)

    def _conversation(self, messages: list[Message]) -> BodyConversation:
        return self.conversation(
            messages,
            effort={"max": "high"}.get(self.think, self.think) if type(self.think) is str else None,
            thinks=None if self.think is None else bool(self.think),
            continues=ends_in_reply(messages),
        )


class OllamaCall(BaseModel):
    id: str | None = None
    function: Json


class OllamaMessage(BaseModel):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: Items[str] | None = None
    tool_calls: Items[OllamaCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaChatBody(OllamaGenerationBody):
    messages: Items[OllamaMessage] | None = Field(None, max_length=MAX_MESSAGES)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def chat(self) -> BodyConversation:
        """Ollama's calls and results need no ids, but templates do: they are paired in order."""
        messages, numbers, unanswered = [], count(), dict[str, Any]()
        for given in self.messages or ():
            message = _message(given.role.lower(), given.content or "", given.images)
            message["reasoning"] = given.thinking
            if given.tool_calls:
                calls = [_call(x, x.id or f"call{next(numbers):05}") for x in given.tool_calls]
                message["tool_calls"] = calls
                unanswered = {call["id"]: call["function"]["name"] for call in calls}
            elif message["role"] == "tool":
                first = islice(unanswered.items(), MAX_REORDERED_CALLS)
                fitting = (k for k, name in first if given.tool_name in (None, name))
                call_id = given.tool_call_id
                if call_id not in unanswered:  # A client may drop the ids of calls alone.
                    call_id = next(fitting, call_id)
                name = unanswered.pop(call_id or "", given.tool_name)
                message |= {"tool_call_id": call_id, "name": name}
            messages.append(message)
        return self._conversation(messages)


class OllamaGenerateBody(OllamaGenerationBody):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: Items[int] | None = None
    raw: bool | None = None
    images: Items[str] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def is_chat(self) -> bool:
        return not (self.raw or self.suffix or self.template)

    def check(self) -> None:
        if self.template and self.template.replace(" ", "") != BARE_TEMPLATE:
            problem = "write the prompt out, and send it with raw"
            raise RequestError(f"template is not supported: {problem}", "template")
        if self.raw and (self.system or self.context or self.suffix):
            raise RequestError("raw mode does not support system, context or suffix", "raw")
        if self.images and (self.context or self.suffix):
            raise RequestError("images cannot go with context or suffix: use /api/chat", "images")
        if not self.is_chat:
            note_unused({"system": self.system or None}, {"system": "no chat template is applied"})

    def chat(self) -> BodyConversation:
        system = [_message("system", self.system, None)] if self.system else []
        return self._conversation([*system, _message("user", self.prompt or "", self.images)])


class OllamaEmbedBody(OllamaBody):
    input: str | Items[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = Field(None, ge=0)


class OllamaEmbeddingsBody(OllamaBody):
    prompt: str | None = None


def image_urls(images: list[str] | None) -> list[str]:
    """Ollama's images are always bytes, and never an address to fetch."""
    return [x if x.startswith("data:") else f"data:;base64,{x}" for x in images or ()]


def _message(role: str, text: str, images: list[str] | None) -> Message:
    parts = [{"type": "image", "url": url} for url in image_urls(images)]
    return {"role": role, "content": [*parts, text] if parts else text}


def _call(given: OllamaCall, call_id: str) -> Json:
    function = {key: given.function.get(key) for key in ("name", "arguments")}
    return {"id": call_id, "function": function}
