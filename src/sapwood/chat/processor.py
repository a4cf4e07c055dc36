"""From a conversation to all that its next reply needs: a prompt, a constraint and a reader."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from sapwood.chat.calls.format import Call
from sapwood.chat.calls.known import ALIASES, FORMATS
from sapwood.chat.capabilities import TemplateCapabilities
from sapwood.chat.conversation import Conversation, Message
from sapwood.chat.document_order import CacheView, DocumentOrderer
from sapwood.chat.documents import as_text
from sapwood.chat.grammar import reply_grammar
from sapwood.chat.history import INSTRUCTING
from sapwood.chat.parser import ReplyFormat
from sapwood.chat.passage_bounds import passage_bounds
from sapwood.chat.template import THINKING_MARKERS, ChatTemplate
from sapwood.chat.token_marks import mark_all
from sapwood.chat.tool_prompt import (
    with_calls_as_text,
    with_every_field,
    with_results_as_text,
    with_tools_as_text,
)
from sapwood.chat.tools import ToolChoice, callable_tools
from sapwood.core.constraints import Constraint, Thinking
from sapwood.core.errors import RequestError
from sapwood.core.options import EngineOptions
from sapwood.core.sampling_params import SamplingParams
from sapwood.text.control_tokens import RenderedPrompt
from sapwood.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

READ_FROM_TEMPLATE = "%s %s has no effect: the format is read from the chat template"
ROLES = (*INSTRUCTING, "user", "assistant", "tool")

C = TypeVar("C", bound=Conversation)


@dataclass(frozen=True)
class PreparedChat:
    """The prompt for a chat's next reply, and how to constrain and parse that reply."""

    prompt: str  # Already has its special tokens, such as BOS.
    constraint: Constraint
    reply_format: ReplyFormat
    images: Sequence[object]
    document_order: list[int] | None = None


@dataclass(frozen=True)
class ChatOpening:
    """What a model's maker has put before every chat, as an Ollama Modelfile can."""

    system: str = ""  # A chat's own system message replaces it.
    messages: Sequence[Mapping[str, Any]] = ()

    def before(self, messages: list[Message]) -> list[Message]:
        num_own = int(messages[0]["role"] in INSTRUCTING)
        usual = [{"role": "system", "content": self.system}] if self.system else []
        return [*(messages[:num_own] or usual), *map(dict, self.messages), *messages[num_own:]]


class ChatProcessor:
    """Prepares conversations for one model."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: EngineOptions,
        *,
        takes_images: bool = False,
        opening: ChatOpening | None = None,
    ) -> None:
        self._takes_images, self._opening = takes_images, opening or ChatOpening()
        self.template = ChatTemplate(
            tokenizer,
            options.chat_template,
            options.default_chat_template_kwargs,
            allow_control_tokens=options.allow_control_tokens_in_chat,
        )
        self.capabilities = found = TemplateCapabilities.of(
            self.template, tokenizer, options.tool_call_parser, options.reasoning_parser
        )
        self._control_tokens = tokenizer.control_tokens
        self._reasoning_parser = options.reasoning_parser.replace("-", "_")
        self._document_reuse = options.document_reuse
        self._orderer = DocumentOrderer(options.document_reuse)
        self._budget = options.reasoning_budget
        self._variables = dict(options.default_chat_template_kwargs or {})
        texts = [*found.layout.texts(), *(text for x in found.formats for text in x.texts())]
        tokens = (x for text in texts for x in tokenizer.control_tokens.split(text)[1::2])
        ids = frozenset(tokenizer.control_tokens.ids[token] for token in tokens)
        self._marker_ids = ids & tokenizer.control_ids - tokenizer.end_token_ids
        if options.tool_call_parser not in ("auto", *FORMATS, *ALIASES):
            logger.warning(READ_FROM_TEMPLATE, "--tool-call-parser", options.tool_call_parser)
        if self._reasoning_parser not in ("auto", "none", *THINKING_MARKERS):
            logger.warning(READ_FROM_TEMPLATE, "--reasoning-parser", options.reasoning_parser)
        if self.template.source:
            logger.info("tool calls: %s; thinking: %s", found.tool_summary, found.thinking_summary)

    def prompt(self, conversation: Conversation) -> str:
        """Renders the prompt alone. It checks the tools' names, but not their schemas."""
        callable_tools(conversation.tools or (), ToolChoice("none"), conversation.tool_params)
        return self._prompt(conversation)

    def computes_apart(self, conversation: Conversation) -> bool:
        return (conversation.document_reuse or self._document_reuse) == "independent"

    def arrange(self, conversation: C, cache: CacheView) -> C:
        """Gives the documents the order that `document_reuse` asks for."""
        if self.computes_apart(conversation):
            order = list(range(len(conversation.documents)))
        else:
            order = self._orderer.choose(conversation, self._render, cache)
        return conversation.in_order(order) if order else conversation

    def turn(self, conversation: Conversation, params: SamplingParams) -> PreparedChat:
        """Renders the prompt, and derives the reply's grammar and how to parse it."""
        found, wanted = self.capabilities, params.structured_outputs
        choice, layout = conversation.tool_choice, found.layout
        tools = callable_tools(conversation.tools or (), choice, conversation.tool_params)
        if not found.history.has_parallel_calls:  # The model was not trained to make them.
            choice = replace(choice, max_calls=1)
        prompt = self._prompt(conversation)
        budget = params.thinking_token_budget
        thinking = self._thinking(conversation, prompt, self._budget if budget is None else budget)
        marker = found.formats[0].marker if tools else ""
        if thinking and marker and self._reasoning_parser not in ("deepseek_r1", "mistral"):
            thinking = replace(thinking, call_marker=marker)
        if conversation.continue_final_message or prompt.endswith(layout.text_openings):
            layout = replace(layout, text_openings=())
        reply_format = ReplyFormat(
            thinking,
            layout,
            found.formats,
            tools,
            has_free_text=not wanted and choice.mode != "required",
            follows_thinking=layout.closes_thinking(prompt),
            ids=found.history.ids,
        )
        offered = [tool["function"]["name"] for tool in conversation.tools or ()]
        grammar = reply_grammar(reply_format, choice, wanted, offered)
        constraint = Constraint(grammar, thinking, marker or None, self._marker_ids)
        images, order = conversation.images, conversation.document_order
        return PreparedChat(prompt, constraint, reply_format, images, order)

    def _prompt(self, conversation: Conversation) -> str:
        prompt = self._render(conversation)
        if conversation.documents and self.computes_apart(conversation):
            if not isinstance(prompt, RenderedPrompt):
                prompt = RenderedPrompt.of(self._control_tokens.split(prompt))
            prompt.passage_bounds = passage_bounds(conversation, prompt, self._render)
        return prompt

    def _render(self, conversation: Conversation) -> str:
        """Takes the images out of `conversation` if the model cannot see them."""
        if conversation.images and not self._takes_images:
            conversation.drop_images()
        self._check_roles(conversation.messages)
        conversation = self._with_known_effort(conversation)
        tools = conversation.listed_tools or conversation.tools
        if tools and self.capabilities.lists_tools:
            # Some templates read a tool's fields and schema, and fail on what these lack.
            with suppress(RequestError):
                return self._render_with(conversation, tools, lists_tools=True)
            if (filled := with_every_field(tools)) != tools:
                with suppress(RequestError):
                    return self._render_with(conversation, filled, lists_tools=True)
        return self._render_with(conversation, tools, lists_tools=False)

    def _check_roles(self, messages: Sequence[Message]) -> None:
        """Refuses a role that the template does not name, and whose message it would drop."""
        if self.capabilities.shows_any_role:
            return
        for index, message in enumerate(messages):
            role, source = message["role"], self.template.source
            if role not in ROLES and f"'{role}'" not in source and f'"{role}"' not in source:
                problem = f"has the role {role!r:.40}, which the chat template does not know"
                raise RequestError(f"messages[{index}] {problem}", f"messages[{index}]")

    def _with_known_effort(self, conversation: Conversation) -> Conversation:
        variables, substitutes = dict(conversation.variables), self.capabilities.effort_substitutes
        if (effort := str(variables.pop("reasoning_effort", ""))) not in substitutes:
            return conversation
        if substitute := substitutes[effort]:
            variables["reasoning_effort"] = substitute
        conversation = copy(conversation)
        conversation.variables = variables
        return conversation

    def _render_with(
        self,
        conversation: Conversation,
        tools: Sequence[Mapping[str, Any]] | None,
        *,
        lists_tools: bool,
    ) -> str:
        found = self.capabilities
        messages = self.template.mark_replies(self._opening.before(conversation.messages))
        if tools and not lists_tools:
            messages = with_tools_as_text(messages, tools, self._write_calls)
        if conversation.documents and not found.shows_documents:
            messages = _after_system_prompt(messages, as_text(conversation.documents))
            conversation = conversation.with_documents(())
        messages = found.instructions.place(messages)
        if not (found.shows_results and found.shows_stray_results):
            messages = with_results_as_text(messages, only_strays=found.shows_results)
        if not found.shows_calls:
            messages = with_calls_as_text(messages, self._write_calls)
        messages = found.history.restyle(messages)
        return self.template.render_with(conversation, messages, tools if lists_tools else None)

    def _write_calls(self, calls: Sequence[Call]) -> str:
        return self.capabilities.formats[0].write(calls, partial(mark_all, self._control_tokens))

    def _thinking(
        self, conversation: Conversation, prompt: str, budget: int | None
    ) -> Thinking | None:
        """Finds from the prompt's end whether thinking is open, closed or optional."""
        if (layout := self.capabilities.layout).thinking is None:
            return None
        opening, closing = layout.thinking
        if conversation.continue_final_message and (begun := conversation.messages[-1]["content"]):
            is_open = bool(opening) and begun.rfind(opening) > begun.rfind(closing)
            return Thinking(opening, closing, True, budget=budget) if is_open else None
        if layout.closes_thinking(prompt.rstrip()) or prompt.endswith(layout.text_openings):
            return None
        is_open = prompt.rstrip().endswith(opening)
        is_off = (self._variables | dict(conversation.variables)).get("enable_thinking") is False
        # A template may have no switch for thinking, so a budget of 0 closes any that opens.
        is_open = is_open or (self._reasoning_parser == "deepseek_r1" and not is_off)
        return Thinking(opening, closing, is_open, budget=0 if is_off else budget)


def _after_system_prompt(messages: list[Message], text: str) -> list[Message]:
    """Ends the last of the opening instructions with a text, or makes a system message of it."""
    count = len(list(takewhile(lambda x: x["role"] in INSTRUCTING, messages)))
    last = messages[count - 1] if count else {"role": "system", "content": ""}
    content = f"{last['content']}\n\n{text}" if last["content"] else text
    return [*messages[: max(0, count - 1)], last | {"content": content}, *messages[count:]]
