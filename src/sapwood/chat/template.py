"""Renders a conversation with a model's Jinja template, as transformers does."""

import re
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context

from sapwood.chat.conversation import IMAGE, Conversation, Message
from sapwood.chat.history import alternating
from sapwood.chat.token_marks import TokenMarks, strip_marks
from sapwood.core.errors import LoadError, RequestError, first_line
from sapwood.text.jinja import read_template, template_environment
from sapwood.text.tokenizer import Tokenizer

# Marks where a message that is to be continued ends, whatever the template puts after it.
CUT = f"\ue000continues-{secrets.token_hex(8)}\ue000"
# Some templates look through all of the messages for each one. Jinja is Python, and holds the GIL.
MAX_RENDER_S = 5
MAX_MARKERS = 40_000  # Of thinking, in all of a conversation's replies.
_DEADLINE = "sapwood deadline"  # A variable that no template can name.
THINKING_MARKERS = {
    "qwen3": ("<think>", "</think>"),
    "deepseek_r1": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
}


class ChatTemplate:
    """A model's Jinja chat template, compiled once."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        *,
        allow_control_tokens: bool = False,
    ) -> None:
        """`override` is a template, or the path of one. `defaults` are variables for it."""
        source = tokenizer.chat_template if override is None else read_template(override)
        self.source = source or ""
        self._knows_developer = "developer" in self.source
        self._template: jinja2.Template | None = None
        self._marks: TokenMarks | None = None
        # A model whose own template is unusable can still complete text.
        self._problem = "this model has no chat template"
        environment = template_environment()
        environment.filters["check_deadline"] = _check_deadline
        try:
            tree = environment.parse(self.source)
            if not allow_control_tokens:
                reply_tokens = _reply_tokens(self.source, tokenizer)
                self._marks = TokenMarks(tokenizer.control_tokens, tree, reply_tokens)
            for loop in list(tree.find_all(nodes.For)):
                check = nodes.Filter(nodes.Const(None), "check_deadline", [], [], None, None)
                loop.body.insert(0, nodes.ExprStmt(check, lineno=loop.lineno))
            self._template = environment.from_string(tree) if source else None
        except jinja2.TemplateSyntaxError as error:
            self._problem = f"the chat template is invalid at line {error.lineno}: {error.message}"
            if override is not None:
                raise LoadError(self._problem) from None
        self._variables = {
            name: self._marks.in_own_text(x) if self._marks and isinstance(x, str) else x
            for name, x in {**tokenizer.named_tokens, "documents": None, **(defaults or {})}.items()
        }
        self._needs_parts = False
        self._no_tools: list[Any] | None = None
        # Some templates loop over the tools without asking whether there are any.
        for no_tools in (None, list[Any]()):
            self._no_tools = no_tools
            with suppress(RequestError):
                prompt = self.render(Conversation([{"role": "user", "content": CUT}]))
                # Some templates for images take only lists of parts, and silently drop a string.
                self._needs_parts = CUT not in prompt
                break
        else:
            self._no_tools = None

    def render(self, conversation: Conversation) -> str:
        """Renders a prompt. It has its special tokens, so encode it without adding any."""
        messages = self.mark_replies(conversation.messages)
        return self.render_with(conversation, messages, conversation.tools)

    def mark_replies(self, messages: list[Message]) -> list[Message]:
        """Keeps the markers of thinking in past replies as control tokens."""
        replies = (x["content"] for x in messages if x["role"] == "assistant")
        if self._marks and sum(map(self._marks.count_in_reply, replies)) > MAX_MARKERS:
            problem = f"past replies hold over {MAX_MARKERS:,} markers of thinking"
            raise RequestError(problem, "messages")
        return [
            x | {"content": self._marks.in_reply(x["content"])}
            if self._marks and x["role"] == "assistant"
            else x
            for x in messages
        ]

    def render_with(
        self,
        conversation: Conversation,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        *,
        retries: bool = True,
    ) -> str:
        """Renders `conversation` with other tools and messages, which `mark_replies` has seen.

        If the template refuses them and this `retries`, it gets them again in alternating turns.
        """
        if self._template is None:
            raise RequestError(f"{self._problem}; give one with --chat-template", "messages")
        messages = [self._adapt(message) for message in messages]
        if conversation.continue_final_message:
            messages[-1] = {**messages[-1], "content": (messages[-1]["content"] or "") + CUT}
        variables = {
            **self._variables,
            **conversation.variables,
            **({"documents": conversation.documents} if conversation.documents else {}),
            "tools": self._no_tools if tools is None else tools,
            "add_generation_prompt": conversation.add_generation_prompt,
            _DEADLINE: (time.monotonic() + MAX_RENDER_S, time.thread_time() + MAX_RENDER_S),
        }
        try:
            text = _run(self._template, variables | {"messages": self._in_parts(messages)})
        except RequestError:  # Many templates take one system message, and roles that alternate.
            if not retries:
                raise
            if conversation.documents:  # With them, Command R's template loops over the tools.
                variables["tools"] = tools or []
            text = _run(
                self._template, variables | {"messages": self._in_parts(alternating(messages))}
            )
        if conversation.continue_final_message:
            text, is_kept, _ = text.rpartition(CUT)
            if not is_kept:
                problem = "the chat template drops the last message"
                raise RequestError(problem, "continue_final_message")
        return self._marks.read(text) if self._marks else strip_marks(text)

    def _in_parts(self, messages: list[Message]) -> list[Message]:
        return [
            x | {"content": _parts(x["content"])}
            if x["content"] is not None and (self._needs_parts or IMAGE in x["content"])
            else x
            for x in messages
        ]

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            return {**message, "role": "system"}
        return message


def _reply_tokens(source: str, tokenizer: Tokenizer) -> set[str]:
    """What may mark the thinking in a past reply: the usual tokens, and those that it is split on.

    As text, they would hide the thinking from the template, and miss the reply's cached tokens.
    """
    tokens = {x for pair in THINKING_MARKERS.values() for x in pair}
    tokens |= set(re.findall(r"""split\(\s*['"](.+?)['"]""", source))
    return {x for x in tokens if tokenizer.control_tokens.ids.get(x) not in tokenizer.end_token_ids}


def _run(template: jinja2.Template, variables: dict[str, Any]) -> str:
    try:
        return template.render(variables)
    except Exception as error:  # A template is a program, and can fail in any way.
        problem = first_line(strip_marks(str(error)).strip() or error)
        raise RequestError(f"the chat template refused: {problem}", "messages") from None


def _parts(content: str) -> list[Message]:
    parts: list[Message] = []
    for index, text in enumerate(content.split(IMAGE)):
        parts += [{"type": "image"}] * (index > 0) + [{"type": "text", "text": text}] * bool(text)
    return parts or [{"type": "text", "text": ""}]


@jinja2.pass_context
def _check_deadline(context: Context, _: None) -> None:
    """Only this thread's own time counts, but the wall clock is quicker to read."""
    by_wall, by_thread = context[_DEADLINE]
    if time.monotonic() > by_wall and time.thread_time() > by_thread:
        raise jinja2.TemplateError(f"it took over {MAX_RENDER_S} s; send fewer messages")
