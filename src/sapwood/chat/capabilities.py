"""Finds what a chat template can do, by rendering made-up conversations at start-up."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import get_args

from sapwood.chat.calls.format import CallFormat
from sapwood.chat.calls.known import ALIASES, FORMATS, HARMONY_THINKING
from sapwood.chat.conversation import Conversation, Message
from sapwood.chat.history import INSTRUCTING, HistoryStyle, IdStyle, InstructionPlaces
from sapwood.chat.parser import ReplyFormat, ReplyParser
from sapwood.chat.probing import probe as words
from sapwood.chat.probing.arguments import WORD
from sapwood.chat.probing.calls import derive_formats
from sapwood.chat.probing.layout import ReplyLayout, ReplyProbe
from sapwood.chat.probing.probe import KEYS, NAMES, USER, Probe, call_id, reply, tools_for
from sapwood.chat.template import THINKING_MARKERS, ChatTemplate
from sapwood.chat.tools import ToolChoice, callable_tools
from sapwood.core.errors import RequestError
from sapwood.text.tokenizer import Tokenizer

DERIVED = "the template's own"
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_ARGUMENTS = {KEYS[0]: WORD, KEYS[1]: "two words"}


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a chat template shows of a conversation, and the formats that its model writes."""

    format_name: str
    formats: tuple[CallFormat, ...]  # The model may write any of them.
    layout: ReplyLayout
    lists_tools: bool
    shows_calls: bool  # If not, past calls are written into their messages' text.
    shows_results: bool
    shows_stray_results: bool  # Tools' results that follow no call.
    shows_any_role: bool
    shows_documents: bool
    history: HistoryStyle
    instructions: InstructionPlaces
    # Each reasoning_effort that the template refuses, and the one to give it instead, if any.
    effort_substitutes: Mapping[str, str | None]

    @classmethod
    def of(
        cls, template: ChatTemplate, tokenizer: Tokenizer, tool_parser: str, reasoning_parser: str
    ) -> "TemplateCapabilities":
        probe = Probe(template, tokenizer, _history_style(template, tokenizer))
        replies = ReplyProbe(probe)
        layout, tools = replies.layout(), tools_for({})
        listing = probe.render(USER, tools=tools, asks=True)
        calling = probe.after_question(reply(_ARGUMENTS))
        shows_calls = NAMES[0] in calling and WORD in calling
        derived = derive_formats(replies, layout) if shows_calls else ()
        if derived and not _reads_back(replies.written(calling) or "", derived, layout):
            derived = ()
        # A turn's ending that stops nothing is hidden, unless other markers have made it text.
        ending, texts = replies.ending.strip(), layout.texts() + [x.marker for x in derived]
        if ending and any(ending in text for text in texts):
            layout = replace(layout, text_closing=layout.text_closing or ending)

        name: str | None = ALIASES.get(tool_parser, tool_parser)
        if name not in FORMATS:
            name = _name_of(derived, layout) if derived else _known_from_marker(listing, tokenizer)
        is_usable = name is not None  # Calls that cannot be read are worse than a generic prompt.
        formats = derived if name == DERIVED else FORMATS[name or "hermes"]

        two = probe.after_question(reply(_ARGUMENTS, _ARGUMENTS))
        result = {"role": "tool", "tool_call_id": call_id(0), "content": words.RESULT}
        answered = probe.after_question(reply(_ARGUMENTS), result, asks=True)
        stray = probe.after_question(reply(text=words.TEXT), result, asks=True)
        stranger = {"role": "probeRole", "content": WORD}
        reasoning_parser = reasoning_parser.replace("-", "_")
        if reasoning_parser in (*THINKING_MARKERS, "none"):
            layout = replace(layout, thinking=THINKING_MARKERS.get(reasoning_parser))
        lists_tools, shows_calls = is_usable and words.PURPOSE in listing, is_usable and shows_calls
        return cls(
            format_name=name or "hermes",
            formats=formats,
            layout=layout,
            lists_tools=lists_tools,
            shows_calls=shows_calls,
            # A template that knows nothing of tools may still write any role that it is given.
            shows_results=(lists_tools or shows_calls) and words.RESULT in answered,
            shows_stray_results=words.RESULT in stray,
            shows_any_role=WORD in probe.after_question(reply(text=words.TEXT), stranger),
            shows_documents=_shows_documents(template),
            history=replace(probe.style, has_parallel_calls=not shows_calls or NAMES[1] in two),
            instructions=_instruction_places(probe),
            effort_substitutes=_effort_substitutes(probe),
        )

    @property
    def tool_summary(self) -> str:
        prompt = "the template's prompt" if self.lists_tools else "a generic prompt"
        name, marker = self.format_name, self.formats[0].marker
        if name == DERIVED and marker:
            name += f" ({marker})"
        return f"{name}, with {prompt}"

    @property
    def thinking_summary(self) -> str:
        return " ... ".join(self.layout.thinking or ["none"]).strip()


def _shows_documents(template: ChatTemplate) -> bool:
    documents = [{"title": words.PURPOSE, "text": WORD}]
    try:
        return WORD in template.render(Conversation([USER], documents=documents))
    except RequestError:
        return False


def _history_style(template: ChatTemplate, tokenizer: Tokenizer) -> HistoryStyle:
    """The first style in which the template shows a call, and not as Python prints a dict."""
    replies = [reply(_ARGUMENTS), reply(_ARGUMENTS, text=words.TEXT)]
    for message in replies:
        message["tool_calls"][0]["id"] = "call_with_a_long_id"
    needs_reasoning = not Probe(template, tokenizer).after_question(reply(text=words.TEXT))
    for is_null, is_text, ids in product((False, True), (False, True), get_args(IdStyle)):
        style = HistoryStyle(is_text, is_null, needs_reasoning, ids)
        texts = map(Probe(template, tokenizer, style).after_question, replies)
        if all(NAMES[0] in x and WORD in x and str(_ARGUMENTS) not in x for x in texts):
            return style
    return HistoryStyle(needs_reasoning=needs_reasoning)


def _instruction_places(probe: Probe) -> InstructionPlaces:
    offers = [None, *[tools_for({})] * bool(probe.render(USER, tools=tools_for({})))]
    question = {"role": "user", "content": "And?"}

    def is_shown(role: str, *before: Message) -> bool:
        """Whether the message comes in its place, and leaves the replies before it as they were."""
        messages = [*before, {"role": role, "content": WORD}, question]
        for tools in offers:
            text = probe.render(*messages, tools=tools, asks=True, retries=False)
            if (places := [text.find(x["content"]) for x in messages]) != sorted({*places} - {-1}):
                return False
            past, has_reply, _ = text.partition(words.TEXT)
            if has_reply and not probe.render(*before, question, tools=tools).startswith(past):
                return False
        return True

    first = [{"role": x, "content": words.RESULT} for x in INSTRUCTING if is_shown(x)]
    answered = probe.render(*first[:1], USER, reply(text=words.TEXT))
    return InstructionPlaces(
        first=frozenset(x["role"] for x in first),
        second=frozenset(x for x in INSTRUCTING if first and all(is_shown(x, y) for y in first)),
        later=frozenset(x for x in INSTRUCTING if is_shown(x, USER, reply(text=words.TEXT))),
        needs_question=words.TEXT in answered and words.RESULT not in answered,
    )


def _effort_substitutes(probe: Probe) -> dict[str, str | None]:
    """The nearest effort that the template takes, or the greater of two that are as near."""
    if "reasoning_effort" not in probe.template.source:
        return {}
    every = ("none", *EFFORTS)
    refused = [x for x in every if not probe.render(USER, asks=True, reasoning_effort=x)]
    taken = [x for x in reversed(EFFORTS) if x not in refused]

    def nearest(effort: str) -> str | None:
        return min(taken, key=lambda x: abs(every.index(x) - every.index(effort)), default=None)

    return {x: None if x == "none" else nearest(x) for x in refused}


def _reads_back(text: str, formats: tuple[CallFormat, ...], layout: ReplyLayout) -> bool:
    tools = callable_tools(tools_for({}), ToolChoice())
    parser = ReplyParser(ReplyFormat(None, layout, formats, tools, has_free_text=True))
    parser.feed(text, "stop")
    read = [(x.name, "".join(x.text.split())) for x in parser.parts if x.kind == "call"]
    return read == [(NAMES[0], "".join(json.dumps(_ARGUMENTS).split()))]


def _name_of(derived: tuple[CallFormat, ...], layout: ReplyLayout) -> str:
    """A named format has more variants than a template shows, so one that has these is better."""
    own = derived[0]
    for name, formats in FORMATS.items():
        for x in formats:
            pairs = ((own.opening, x.opening), (own.head, x.head), (own.tail, x.tail))
            if (own.marker, own.arguments) == (x.marker, x.arguments) and all(
                {*a} <= {*b} for a, b in (*pairs, (own.separator, x.separator))
            ):
                return name if own.closing.strip() == x.closing or not own.separator else DERIVED
    is_harmony = layout.thinking is not None and layout.thinking[0] == HARMONY_THINKING
    return "harmony" if is_harmony and not own.separator else DERIVED


def _known_from_marker(listing: str, tokenizer: Tokenizer) -> str | None:
    """For a template that lists tools and shows no calls: a format whose marker the model has."""
    if words.PURPOSE not in listing:
        return None
    markers = {name: formats[0].marker for name, formats in FORMATS.items() if formats[0].marker}
    tokens = tokenizer.control_tokens.ids
    return next((name for name, x in markers.items() if x in listing or x in tokens), None)
