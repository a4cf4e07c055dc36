"""What every route works with."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from typing import Any

import anyio

from sapwood.chat.conversation import Conversation
from sapwood.chat.processor import ChatProcessor, PreparedChat
from sapwood.core.constraints import Constraint
from sapwood.core.options import EngineOptions
from sapwood.core.sampling_params import SamplingParams
from sapwood.core.server_options import ServerOptions
from sapwood.engine.engine import Engine
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.model_pool import ModelPool
from sapwood.engine.scheduling.sequence import Request
from sapwood.server.bodies import GenerationBody
from sapwood.server.catalog import ModelCatalog
from sapwood.server.middleware.auth import own_salt
from sapwood.server.middleware.capture import CaptureFile, capturing
from sapwood.server.middleware.queue_limit import QueueLimit
from sapwood.server.monitoring import log as status
from sapwood.server.monitoring.metrics import Metrics
from sapwood.server.replies.output_queue import OutputQueue


class Service:
    def __init__(
        self, models: ModelPool, options: ServerOptions, capture: CaptureFile | None
    ) -> None:
        self.models, self.options, self.capture = models, options, capture
        self.catalog = ModelCatalog(models, options.served_model_name or [models.options.model])
        self.chat = ChatProcessor(models.tokenizer, models.options, sees=models.sees)
        self.queue_limit = QueueLimit(options.max_num_queued_reqs, self._count_places)
        self.metrics = Metrics(models.generator, self.queue_limit, self.catalog.names[0])
        self.output_queue, self.created = OutputQueue(), int(time.time())

    @property
    def engine(self) -> Engine:
        return self.models.engine

    @property
    def input_processor(self) -> InputProcessor:
        return self.engine.input_processor

    @property
    def is_alive(self) -> bool:
        return self.models.generator is None or self.engine.is_alive

    def settings(self) -> dict[str, Any]:
        """As they are in effect."""
        settings = status.public_settings(self.models.options, self.options)
        settings |= {
            "served_model_name": self.catalog.names,
            "max_model_len": self.models.max_tokens,
        }
        if engine := self.models.generator:
            cache, executor = engine.core.scheduler.cache, engine.core.executor
            settings["max_total_tokens"] = cache.num_pages * cache.page_tokens
            settings["max_num_batched_tokens"] = executor.step_tokens
        return settings

    def tokenize(self, conversation: Conversation, *, add_special_tokens: bool) -> list[int]:
        text, images = self.chat.prompt(conversation), conversation.images
        return self.input_processor.encode(text, images, add_special_tokens=add_special_tokens)

    def begin_turn(
        self,
        body: GenerationBody,
        conversation: Conversation,
        params: SamplingParams,
        param: str = "messages",
    ) -> tuple[PreparedChat, list[Request]]:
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
            return self.input_processor.requests(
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
        scheduler = self.engine.core.scheduler if self.models.generator else None
        if scheduler and scheduler.waiting and scheduler.running:
            return len(scheduler.running)
        return self.models.options.max_num_seqs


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
        service = Service(stack.enter_context(closing(ModelPool(engine))), server, capture)
        status.log_settings(service.settings())
        if service.models.generator and not server.disable_log_stats:
            stack.enter_context(status.reporting(service.engine, service.metrics))
        yield service
