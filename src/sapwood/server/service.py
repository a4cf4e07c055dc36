"""What every route works with."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import anyio

from sapwood.chat.conversation import Conversation
from sapwood.chat.turn import Chat, Turn
from sapwood.core.constraints import Constraint
from sapwood.core.options import EngineOptions
from sapwood.core.sampling_params import SamplingParams
from sapwood.core.server_options import ServerOptions
from sapwood.engine.engine import Engine
from sapwood.engine.intake import Intake
from sapwood.engine.request import Request
from sapwood.engine.suite import Suite
from sapwood.server import status
from sapwood.server.bodies import GenerationBody
from sapwood.server.capture import CaptureFile, capturing
from sapwood.server.catalog import Catalog
from sapwood.server.gate import Gate
from sapwood.server.guard import own_salt
from sapwood.server.mailbox import Mailbox
from sapwood.server.metrics import Metrics


class Service:
    def __init__(self, suite: Suite, options: ServerOptions, capture: CaptureFile | None) -> None:
        self.suite, self.options, self.capture = suite, options, capture
        self.catalog = Catalog(suite, options.served_model_name or [suite.options.model])
        self.chat = Chat(suite.tokenizer, suite.options, sees=suite.sees)
        self.gate = Gate(options.max_num_queued_reqs, self._count_places)
        self.metrics = Metrics(suite.generator, self.gate, self.catalog.names[0])
        self.mailbox, self.created = Mailbox(), int(time.time())

    @property
    def engine(self) -> Engine:
        return self.suite.engine

    @property
    def intake(self) -> Intake:
        return self.engine.intake

    @property
    def is_alive(self) -> bool:
        return self.suite.generator is None or self.engine.is_alive

    def settings(self) -> dict[str, Any]:
        """As they are in effect."""
        settings = status.public_settings(self.suite.options, self.options)
        settings |= {
            "served_model_name": self.catalog.names,
            "max_model_len": self.suite.max_tokens,
        }
        if engine := self.suite.generator:
            cache, executor = engine.stepper.scheduler.cache, engine.stepper.executor
            settings["max_total_tokens"] = cache.num_pages * cache.page_tokens
            settings["max_num_batched_tokens"] = executor.step_tokens
        return settings

    def tokenize(self, conversation: Conversation, *, add_special_tokens: bool) -> list[int]:
        text, images = self.chat.prompt(conversation), conversation.images
        return self.intake.encode(text, images, add_special_tokens=add_special_tokens)

    def begin_turn(
        self,
        body: GenerationBody,
        conversation: Conversation,
        params: SamplingParams,
        param: str = "messages",
    ) -> tuple[Turn, list[Request]]:
        turn = self.chat.turn(conversation, params)
        return turn, self.requests(body, turn.prompt, params, param, turn.constraint, turn.images)

    def requests(
        self,
        body: GenerationBody,
        prompt: str | Sequence[int],
        params: SamplingParams,
        param: str,
        constraint: Constraint | None = None,
        images: Sequence[object] = (),
    ) -> list[Request]:
        add_special, priority = body.add_special_tokens, body.priority or 0
        with _beside_the_pool() if images else nullcontext():
            return self.intake.requests(
                prompt,
                params,
                add_special_tokens=constraint is None if add_special is None else add_special,
                priority=-priority if self.options.enable_priority_scheduling else priority,
                cache_salt=own_salt(body.cache_salt),
                param=param,
                constraint=constraint,
                adapter=self.catalog.adapter(body.model, body.lora_path),
                images=images,
            )

    def _count_places(self) -> int:
        scheduler = self.engine.stepper.scheduler if self.suite.generator else None
        if scheduler and scheduler.waiting and scheduler.running:
            return len(scheduler.running)
        return self.suite.options.max_num_seqs


@contextmanager
def _beside_the_pool() -> Iterator[None]:
    """Routes share a few threads, and one that queues for the vision tower must not count."""

    def resize(change: int) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens += change

    anyio.from_thread.run_sync(resize, 1)
    try:
        yield
    finally:
        anyio.from_thread.run_sync(resize, -1)


@contextmanager
def open_service(engine: EngineOptions, server: ServerOptions) -> Iterator[Service]:
    with ExitStack() as stack:
        capture = stack.enter_context(capturing(server.capture))
        service = Service(stack.enter_context(closing(Suite(engine))), server, capture)
        status.log_settings(service.settings())
        if service.suite.generator and not server.disable_log_stats:
            stack.enter_context(status.reporting(service.engine, service.metrics))
        yield service
