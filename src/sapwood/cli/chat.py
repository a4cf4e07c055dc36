"""`sapwood chat`."""

import re
import sys
import time
from contextlib import closing, suppress

from rich.console import Console

from sapwood.chat.conversation import Conversation, Message
from sapwood.chat.parser import ReplyParser
from sapwood.chat.parts import as_message
from sapwood.chat.processor import ChatProcessor, PreparedChat
from sapwood.core.errors import RequestError
from sapwood.core.options import ChatOptions, EngineOptions
from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.engine import Engine
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.model_pool import ModelPool

HELP = "/clear starts over, Ctrl-C stops a reply, and Ctrl-D or /exit leaves."
# A reply must not drive the terminal with control characters.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(options: EngineOptions, own: ChatOptions) -> None:
    with closing(ModelPool(options)) as models:
        _converse(models.engine, options, own)


def _converse(engine: Engine, options: EngineOptions, own: ChatOptions) -> None:
    model = ChatProcessor(engine.input_processor.tokenizer, options)
    chosen = {"temperature": own.temperature, "max_tokens": own.max_tokens}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    params = SamplingParams(**{"max_tokens": None, **engine.input_processor.defaults, **chosen})
    opening = [{"role": "system", "content": own.system_prompt}] if own.system_prompt else []

    notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False)
    notes.print(f"{options.model}. {HELP}")
    messages = list(opening)
    while (line := _read_line()) != "/exit":
        if line == "/clear":
            messages = list(opening)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                turn = model.turn(Conversation(asked), params)
                messages = [*asked, _answer(engine, turn, params, notes)]
            except RequestError as error:
                notes.print(f"{error}\n{HELP}", style="red")


def _read_line() -> str:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives input() editing and history.
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def _answer(engine: Engine, turn: PreparedChat, params: SamplingParams, notes: Console) -> Message:
    group = RequestGroup()
    engine.input_processor.add(
        group, turn.prompt, params, add_special_tokens=False, constraint=turn.constraint
    )
    reader, num_tokens, began = ReplyParser(turn.reply_format), 0, time.perf_counter()
    with suppress(KeyboardInterrupt), closing(engine.stream(group)) as updates:
        for update in updates:
            num_tokens += len(update.token_ids)
            for delta in reader.feed(update.text, update.finish_reason):
                if delta.is_first and delta.part is not reader.parts[0]:
                    notes.print("\n")
                text = CONTROL_CHARACTERS.sub("", delta.text)
                if delta.part.kind == "reasoning":
                    notes.out(text, end="")
                else:
                    print(text, end="", flush=True)
    print(flush=True)
    ending = {"stop": "", "length": ", cut by the token limit"}.get(
        reader.finish_reason or "", ", interrupted"
    )
    notes.print(f"{num_tokens} tokens in {time.perf_counter() - began:.1f} s{ending}")
    return as_message(reader.parts)
