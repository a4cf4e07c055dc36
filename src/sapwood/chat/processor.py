"""From a conversation to all that its next reply needs: a prompt, a constraint and a reader."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sapwood.chat.capabilities import FORMATS, TemplateCapabilities
from sapwood.chat.conversation import Conversation, Message
from sapwood.chat.grammar import reply_grammar
from sapwood.chat.parser import ReplyFormat
from sapwood.chat.template import THINKING_MARKERS, ChatTemplate
from sapwood.chat.tool_prompt import spell_out
from sapwood.chat.tools import ToolChoice, callable_tools
from sapwood.core.constraints import Constraint, Thinking
from sapwood.core.errors import TEXT_ONLY, RequestError
from sapwood.core.options import EngineOptions
from sapwood.core.sampling_params import SamplingParams
from sapwood.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedChat:
    """The prompt for a chat's next reply, and how to constrain and parse that reply."""

    prompt: str  # Already has its special tokens, such as BOS.
    constraint: Constraint
    reply_format: ReplyFormat
    images: Sequence[object]


class ChatProcessor:
    """Prepares conversations for one model."""

    def __init__(
        self, tokenizer: Tokenizer, options: EngineOptions, *, takes_images: bool = False
    ) -> None:
        self._takes_images = takes_images
        self.template = ChatTemplate(
            tokenizer,
            options.chat_template,
            options.default_chat_template_kwargs,
            allow_control_tokens=options.allow_control_tokens_in_chat,
        )
        self.capabilities = TemplateCapabilities.of(
            self.template, options.tool_call_parser, options.reasoning_parser
        )
        self._format = FORMATS[self.capabilities.format_name]
        self._variables = dict(options.default_chat_template_kwargs or {})
        prompt = (
            "the template's prompt" if self.capabilities.template_has_tools else "a generic prompt"
        )
        names = self.capabilities.format_name, prompt, self.capabilities.thinking_name or "none"
        logger.info("tool calls: %s, with %s; thinking: %s", *names)

    def prompt(self, conversation: Conversation) -> str:
        """Renders the prompt alone. It checks the tools' names, but not their schemas."""
        callable_tools(conversation.tools or (), ToolChoice("none"))
        return self._render(conversation)

    def turn(self, conversation: Conversation, params: SamplingParams) -> PreparedChat:
        choice, wanted = conversation.tool_choice, params.structured_outputs
        tools = callable_tools(conversation.tools or (), choice)
        if not self.capabilities.takes_parallel_calls:  # The next turn could not be rendered.
            choice = replace(choice, max_calls=1)
        prompt = self._render(conversation)
        thinking = self._thinking(conversation, prompt, params.thinking_token_budget)
        if thinking and tools and self.capabilities.thinking_name == "qwen3":
            thinking = replace(thinking, call_marker=self._format.marker)
        reply_format = ReplyFormat(
            thinking, self._format, tools, not wanted and choice.mode != "required"
        )
        grammar, marker = reply_grammar(reply_format, choice, wanted), self._format.marker
        constraint = Constraint(grammar, thinking, marker if tools else None)
        return PreparedChat(prompt, constraint, reply_format, conversation.images)

    def _render(self, conversation: Conversation) -> str:
        if conversation.images and not self._takes_images:
            raise RequestError(TEXT_ONLY, "messages")
        messages, tools = self.template.mark_replies(conversation.messages), conversation.tools
        if self.capabilities.template_has_tools:
            messages = [self._with_accepted_ids(message) for message in messages]
        else:
            offered = () if conversation.tool_choice.mode == "none" else tools or ()
            has_system = self.capabilities.has_system_role
            messages = spell_out(messages, offered, self._format, has_system_role=has_system)
            tools = None
        return self.template.render_with(conversation, messages, tools)

    def _with_accepted_ids(self, message: Message) -> Message:
        def fixed(item: Message, key: str) -> Message:
            return item | {key: self._format.accepted_id(str(item[key]))} if key in item else item

        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [fixed(call, "id") for call in calls]}
        return fixed(message, "tool_call_id")

    def _thinking(
        self, conversation: Conversation, prompt: str, budget: int | None
    ) -> Thinking | None:
        """Finds from the prompt's end whether thinking is open, closed or optional."""
        if (name := self.capabilities.thinking_name) is None:
            return None
        opening, closing = THINKING_MARKERS[name]
        if conversation.continue_final_message and (begun := conversation.messages[-1]["content"]):
            is_open = begun.rfind(opening) > begun.rfind(closing)
            return Thinking(opening, closing, True, budget=budget) if is_open else None
        is_open = prompt.rstrip().endswith(opening)
        is_off = (self._variables | dict(conversation.variables)).get("enable_thinking") is False
        if prompt.rstrip().endswith(closing) or (is_off and not is_open):
            return None
        # Some templates open thinking even when it is off, so a budget of 0 closes it.
        budget = 0 if is_off else budget
        return Thinking(opening, closing, is_open or name == "deepseek_r1", budget=budget)
