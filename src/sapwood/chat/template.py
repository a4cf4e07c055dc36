"""Renders a conversation with a model's Jinja template, as transformers does."""

import json
import os
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sapwood.chat.conversation import IMAGE, Conversation, Message
from sapwood.core.errors import LoadError, RequestError, first_line
from sapwood.text.tokenizer import Tokenizer

# Marks where a message that is to be continued ends, whatever the template puts after it.
CUT = "\ue000sapwood-continues-here\ue000"


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        """`override` is a template, or the path of one."""
        source = tokenizer.chat_template if override is None else _read_override(override)
        self._named_tokens = tokenizer.named_tokens
        self.source = source or ""
        self._knows_developer = "developer" in self.source
        self._template: jinja2.Template | None = None
        # A model whose own template is unusable can still complete text.
        self._problem = "this model has no chat template"
        try:
            self._template = _environment().from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            self._problem = f"the chat template is invalid at line {error.lineno}: {error.message}"
            if override is not None:
                raise LoadError(self._problem) from None
        # Some templates for images take only lists of parts, and silently drop a string.
        self._needs_parts = False
        with suppress(RequestError):
            self._needs_parts = CUT not in self.render(
                Conversation([{"role": "user", "content": CUT}])
            )

    def render(self, conversation: Conversation) -> str:
        """The result has its special tokens, so encode it without adding any."""
        if self._template is None:
            raise RequestError(f"{self._problem}; give one with --chat-template", "messages")
        messages = [self._adapt(message) for message in conversation.messages]
        if conversation.continue_final_message:
            messages[-1] = {**messages[-1], "content": messages[-1]["content"] + CUT}
        variables = {
            **self._named_tokens,
            "documents": None,
            **conversation.variables,
            "tools": conversation.tools,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        try:
            text = _run(self._template, variables | {"messages": self._in_parts(messages)})
        except RequestError:  # Many templates take one system message, and roles that alternate.
            text = _run(self._template, variables | {"messages": self._in_parts(_merged(messages))})
        if not conversation.continue_final_message:
            return text
        if CUT not in text:
            raise RequestError("the chat template drops the last message", "continue_final_message")
        return text[: text.rindex(CUT)]

    def _in_parts(self, messages: list[Message]) -> list[Message]:
        return [
            x | {"content": _parts(x["content"])}
            if self._needs_parts or IMAGE in x["content"]
            else x
            for x in messages
        ]

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            return {**message, "role": "system"}
        return message


def _run(template: jinja2.Template, variables: dict[str, Any]) -> str:
    try:
        return template.render(variables)
    except Exception as error:  # A template is a program, and can fail in any way.
        raise RequestError(f"the chat template refused: {first_line(error)}", "messages") from None


def _parts(content: str) -> list[Message]:
    parts: list[Message] = []
    for index, text in enumerate(content.split(IMAGE)):
        parts += [{"type": "image"}] * (index > 0) + [{"type": "text", "text": text}] * bool(text)
    return parts or [{"type": "text", "text": ""}]


def _merged(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        roles = runs and (runs[-1][0]["role"], message["role"])
        if roles in (("system", "system"), ("user", "user"), ("tool", "user")):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] | {"content": "\n\n".join(x["content"] for x in run)} for run in runs]


def _read_override(override: str) -> str:
    if not os.path.isfile(override):  # noqa: PTH113  # Path.is_file raises on a long template.
        if "{{" not in override and "{%" not in override:
            raise LoadError(f"--chat-template {override!r:.100} is neither a file nor a template")
        return override
    try:
        return Path(override).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot read {override}: {first_line(error)}") from None


class _GenerationTag(Extension):
    """Marks the assistant's text for training. Here it only has to parse."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
        # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment
