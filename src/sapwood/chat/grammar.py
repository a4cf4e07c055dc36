"""One grammar for a whole reply: free thinking, then an answer or calls."""

from collections.abc import Sequence
from dataclasses import replace

from sapwood.chat.calls.format import GAP
from sapwood.chat.parser import MAX_NEWLINES, ReplyFormat
from sapwood.chat.tools import ToolChoice
from sapwood.core.constraints import Grammar, StructuredOutputsParams
from sapwood.text.json_schema.choices import request_budget
from sapwood.text.lark import ANY, ANY_TEXT, Lark, literal, one_of, pattern
from sapwood.text.structured import add_answer


def reply_grammar(
    reply: ReplyFormat,
    choice: ToolChoice,
    answer_format: StructuredOutputsParams | None,
    offered: Sequence[str],
) -> Grammar | None:
    """Returns None if the chat has neither tools nor a format for its answer.

    `offered` names all of the request's tools. `reply.tools` has those that `choice` allows.
    """
    if not offered and answer_format is None:
        return None

    def relaxed() -> Grammar:
        budget = request_budget()
        tools = [tool.relaxed(budget) for tool in reply.tools]
        return _grammar(replace(reply, tools=tools), choice, answer_format, offered)

    may_relax = any(tool.choices.is_lenient for tool in reply.tools)
    grammar = _grammar(reply, choice, answer_format, offered)
    return replace(grammar, relaxed=relaxed if may_relax else None)


def _grammar(
    reply: ReplyFormat,
    choice: ToolChoice,
    answer_format: StructuredOutputsParams | None,
    offered: Sequence[str],
) -> Grammar:
    lark, layout = Lark(answer_format.param if answer_format else "tools"), reply.layout
    # For each format: its calls as a whole reply, and its calls after free text.
    calls = {
        x: x.grammar(lark, reply.tools, choice.max_calls) for x in reply.formats if reply.tools
    }
    text_opening = literal(*layout.text_openings[:1])
    gap = "" if reply.has_free_text else f"/\\n{{1,{MAX_NEWLINES}}}/?"
    if reply.has_free_text and calls:  # Text, which calls may follow.
        options = [ANY_TEXT, *(among_text for _, among_text in calls.values())]
    elif reply.has_free_text:  # tool_choice is none: any text that opens no call.
        starts = ((ANY if x.is_anywhere else GAP) + x.trigger(offered) for x in reply.formats)
        with_call = pattern(f"(?:{'|'.join(starts)}){ANY}")
        text = lark.terminal(f"{ANY_TEXT} & ~{with_call}")
        options = [f"{text_opening} {text}"]
    else:  # Calls, or an answer in its format, from the start.
        lead = gap if choice.mode == "required" else ""  # A newline must not rule out an answer.
        options = [f"{lead} {whole}" for x, (whole, _) in calls.items() if not x.follows_text]
        answer = add_answer(lark, answer_format) if answer_format else ""  # This checks it too.
        if answer_format and answer and choice.mode != "required":
            is_marked = layout.text_openings or layout.text_closing
            is_json = answer_format.json is not None or answer_format.json_object
            closing = "" if is_json else f"{literal(layout.text_closing)}?"
            options.append(f"{text_opening} {answer} {closing}" if is_marked else answer)
    body = options[0] if len(options) == 1 else lark.rule(one_of(options))

    if (thinking := reply.thinking) is None:
        return lark.finish(f"{gap} {body}" if reply.follows_thinking else body)
    # Thinking ends at its closing marker, or at a call's.
    endings = [f"{lark.text_through(thinking.closing)} {gap} {body}"]
    endings += [among for x, (_, among) in calls.items() if x.marker == thinking.call_marker]
    if thinking.is_open:
        return lark.finish(one_of(endings))
    opening = literal(thinking.opening)
    opening = lark.shortest(f"/\\n?/ {opening}") if reply.has_free_text else f'"\\n"? {opening}'
    return lark.finish(f"{opening} {one_of(endings)} | {body}")
