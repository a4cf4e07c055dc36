"""`sapwood chat`."""

import re
import sys
import time
from contextlib import closing, suppress

from rich.console import Console

from sapwood.chat.conversation import Conversation, Message
from sapwood.chat.template import ChatTemplate
from sapwood.core.errors import RequestError
from sapwood.core.options import ChatOptions, EngineOptions
from sapwood.core.outputs import Update
from sapwood.core.sampling_params import SamplingParams
from sapwood.engine.engine import Engine
from sapwood.engine.loading import load

HELP = "/clear starts over, Ctrl-C stops a reply, and Ctrl-D or /exit leaves."
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # These could drive the terminal.


def chat(options: EngineOptions, own: ChatOptions) -> None:
    intake, stepper = load(options)
    template = ChatTemplate(intake.tokenizer, options.chat_template)
    chosen = {"temperature": own.temperature, "max_tokens": own.max_tokens}
    chosen = {name: value for name, value in chosen.items() if value is not None}
    params = SamplingParams(**{"max_tokens": None, **intake.defaults, **chosen})
    opening = [{"role": "system", "content": own.system_prompt}] if own.system_prompt else []

    notes = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False)
    notes.print(f"{options.model}. {HELP}")
    messages = list(opening)
    with closing(Engine(intake, stepper)) as engine:
        while (line := _read_line()) != "/exit":
            if line == "/clear":
                messages = list(opening)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    prompt = template.render(Conversation(asked))
                    messages = [*asked, _answer(engine, prompt, params, notes)]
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


def _answer(engine: Engine, prompt: str, params: SamplingParams, notes: Console) -> Message:
    requests = engine.intake.requests(prompt, params, add_special_tokens=False)
    reply, began = Update(0), time.perf_counter()
    with suppress(KeyboardInterrupt), closing(engine.stream(requests)) as updates:
        for update in updates:
            reply.extend(update)
            print(CONTROL_CHARACTERS.sub("", update.text), end="", flush=True)
    print(flush=True)
    ending = {"stop": "", "length": ", cut by the token limit"}.get(
        reply.finish_reason or "", ", interrupted"
    )
    notes.print(f"{len(reply.token_ids)} tokens in {time.perf_counter() - began:.1f} s{ending}")
    return {"role": "assistant", "content": reply.text}
