"""One grammar for a whole reply: free thinking, then an answer or calls."""

from sapwood.chat.calls.base import Entry
from sapwood.chat.parser import GAP, MAX_NEWLINES, ReplyFormat
from sapwood.chat.tools import ToolChoice
from sapwood.core.constraints import Grammar, StructuredOutputsParams
from sapwood.text.lark import ANY_TEXT, Lark, literal, one_of, pattern
from sapwood.text.structured import add_answer


def reply_grammar(
    reply_format: ReplyFormat, choice: ToolChoice, wanted: StructuredOutputsParams | None
) -> Grammar | None:
    if not reply_format.tools and wanted is None:
        return None
    lark = Lark(wanted.param if wanted else "tools")
    entries = (
        reply_format.format.entries(lark, reply_format.tools, choice.max_calls)
        if reply_format.tools
        else []
    )
    answer = add_answer(lark, wanted) if wanted else None

    if reply_format.has_free_text:
        options = [ANY_TEXT, *(_among_text(lark, x, reply_format.format.marker) for x in entries)]
    else:
        options = [f"{entry.opening} {entry.rest}" for entry in entries]
        options += [answer] if answer and choice.mode != "required" else []
    body = options[0] if len(options) == 1 else lark.rule(one_of(options))
    if (thinking := reply_format.thinking) is None:
        return lark.finish(body)

    gap = "" if reply_format.has_free_text else f"/\\n{{1,{MAX_NEWLINES}}}/?"
    endings = [f"{lark.text_through(thinking.closing)} {gap} {body}"]
    if thinking.call_marker:
        endings += [f"{lark.text_through(thinking.call_marker)} {x.rest}" for x in entries]
    if thinking.is_open:
        return lark.finish(one_of(endings))
    opening = lark.shortest(f"/\\n?/ {literal(thinking.opening)}")
    return lark.finish(f"{opening} {one_of(endings)} | {body}")


def _among_text(lark: Lark, entry: Entry, marker: str | None) -> str:
    lead = lark.text_through(marker) if marker else lark.shortest(pattern(GAP + entry.pattern))
    return f"{lead} {entry.rest}"
