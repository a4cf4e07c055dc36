"""A loaded model as routes see it, and the server that has only one."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import anyio
from prometheus_client import generate_latest

from sapwood.chat.conversation import Conversation
from sapwood.chat.processor import ChatOpening, ChatProcessor, PreparedChat
from sapwood.core.constraints import Constraint
from sapwood.core.options import EngineOptions
from sapwood.core.retention_hint import RetentionHint
from sapwood.core.sampling_params import SamplingParams
from sapwood.core.server_options import ServerOptions
from sapwood.engine.cache_view import EngineCacheView
from sapwood.engine.engine import Engine
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.loaded_models import LoadedModels
from sapwood.engine.pool.library import ModelEntry
from sapwood.server.catalog import ModelCard, ModelCatalog
from sapwood.server.fields.bodies import GenerationBody
from sapwood.server.fields.retention import CacheMark, body_hints, mark_hints
from sapwood.server.middleware.auth import own_salt, tenant
from sapwood.server.middleware.capture import CaptureFile, capturing
from sapwood.server.model_server import ModelServer, RunningModel
from sapwood.server.monitoring import log
from sapwood.server.monitoring.metrics import Metrics
from sapwood.text.tokenizer import LONG_CHARS

C = TypeVar("C", bound=Conversation)


class Service:
    """A loaded model, with any encoders beside it, and all that a route needs to use it."""

    def __init__(
        self,
        server: ModelServer,
        models: LoadedModels,
        catalog: ModelCatalog,
        metrics: Metrics,
        opening: ChatOpening | None = None,
    ) -> None:
        self.server, self.models, self.options = server, models, server.options
        self.queue_limit, self.output_queue = server.queue_limit, server.output_queue
        self.response_store = server.response_store
        self.catalog, self.metrics = catalog, metrics
        self.chat = ChatProcessor(
            models.tokenizer, models.options, takes_images=models.sees, opening=opening
        )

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
        """The options as they are in effect, with each default and `auto` decided."""
        settings = log.public_settings(self.models.options, self.options)
        settings |= {
            "served_model_name": self.catalog.names,
            "max_model_len": self.models.max_tokens,
        }
        if engine := self.models.generator:
            stats = engine.stats()
            settings["max_total_tokens"] = stats.num_pages * stats.page_tokens
            settings["max_num_batched_tokens"] = stats.step_tokens
        return settings

    def tokenize(self, conversation: Conversation, *, add_special_tokens: bool) -> list[int]:
        text, images = self.chat.prompt(conversation), conversation.images
        with self.taking_turns(text, images):
            return self.input_processor.encode(text, images, add_special_tokens=add_special_tokens)

    @contextmanager
    def taking_turns(
        self, prompt: str | Sequence[int], images: Sequence[object] = ()
    ) -> Iterator[None]:
        """Surrounds work that may queue for the tokenizer, an image's host or the vision tower.

        Each key brings one long text at a time, so none waits behind all of another key's.
        """
        is_long = isinstance(prompt, str) and len(prompt) > LONG_CHARS
        own = self.server.long_text_locks.setdefault(tenant.get(), threading.Lock())
        with (
            _beside_the_pool() if is_long or images else nullcontext(),
            own if is_long and not images else nullcontext(),
        ):
            yield

    def begin_turn(
        self,
        body: GenerationBody,
        conversation: Conversation,
        params: SamplingParams,
        param: str = "messages",
        marks: Sequence[CacheMark] = (),
    ) -> tuple[PreparedChat, RequestGroup]:
        """Turns a chat into checked requests, one for each choice. Nothing is submitted yet."""
        conversation = self.arrange(body, conversation, group := RequestGroup(is_limited=True))
        turn, hints = self.chat.turn(conversation, params), self.retention(marks, conversation)
        self.add(group, body, turn.prompt, params, param, turn.constraint, turn.images, hints)
        return turn, group

    def arrange(self, body: GenerationBody, conversation: C, group: RequestGroup | None) -> C:
        """Orders the documents of a request that will run in `group`, or that only asks."""
        adapter, salt = self.catalog.adapter(body.model, body.lora_path), own_salt(body.cache_salt)
        cache = EngineCacheView(self.engine, group, adapter, salt, tenant.get(), self.taking_turns)
        return self.chat.arrange(conversation, cache)

    def retention(
        self, marks: Sequence[CacheMark], conversation: Conversation
    ) -> list[RetentionHint]:
        def count_tokens(text: str) -> int:
            with self.taking_turns(text):
                return len(self.input_processor.encode(text, (), add_special_tokens=False))

        return mark_hints(marks, conversation, self.chat.prompt, count_tokens)

    def add(
        self,
        group: RequestGroup,
        body: GenerationBody,
        prompt: str | Sequence[int],
        params: SamplingParams,
        param: str,
        constraint: Constraint | None = None,
        images: Sequence[object] = (),
        retention: Sequence[RetentionHint] = (),
    ) -> list[RequestSpec]:
        """Adds a prompt's choices to `group`. Only a chat, with its own BOS, has a `constraint`."""
        add_special, priority = body.add_special_tokens, body.priority or 0
        with self.taking_turns(prompt, images):
            return self.input_processor.add(
                group,
                prompt,
                params,
                add_special_tokens=constraint is None if add_special is None else add_special,
                priority=-priority if self.options.enable_priority_scheduling else priority,
                cache_salt=own_salt(body.cache_salt),
                param=param,
                constraint=constraint,
                adapter=self.catalog.adapter(body.model, body.lora_path),
                images=images,
                retention=[*retention, *body_hints(body)],
            )

    def count_places(self) -> int:
        """How many requests can run at once just now."""
        stats = self.engine.stats() if self.models.generator else None
        if stats and stats.num_waiting and stats.num_running:
            return stats.num_running
        return self.models.options.max_num_seqs


class SingleModelServer(ModelServer):
    """Serves one model for as long as it runs. Its routes check a request's `model`."""

    def __init__(
        self, models: LoadedModels, options: ServerOptions, capture: CaptureFile | None
    ) -> None:
        super().__init__(options, capture)
        catalog = ModelCatalog(models, options.served_model_name or [models.options.model])
        self.title, self._engine = catalog.names[0], models.generator
        metrics = Metrics(self._engine, self.queue_limit, self.title)
        self.service = Service(self, models, catalog, metrics)
        self.stopped = self._engine.stopped if self._engine else threading.Event()

    def using(
        self, model: str | None, keep_alive_s: float | None = None
    ) -> AbstractAsyncContextManager[Service]:
        return nullcontext(self.service)

    async def unload(self, model: str | None) -> None:
        self.service.catalog.check(model)

    def loaded(self) -> list[Service]:
        return [self.service]

    def cards(self) -> list[ModelCard]:
        return list(self.service.catalog.cards())

    def entry(self, name: str) -> ModelEntry:
        self.service.catalog.check(name)
        return self._entries.get(name, self._entries[self.title])

    def running(self) -> list[RunningModel]:
        is_on_gpu = self.service.models.options.device in ("cuda", "tpu")
        return [
            RunningModel(card.id, self._entries[card.id], card.max_model_len or 0, is_on_gpu)
            for card in self.cards()
            if card.id in self._entries
        ]

    def metrics_text(self) -> bytes:
        return generate_latest(self.service.metrics.registry)

    def stop(self) -> None:
        if self._engine:
            self._engine.close()

    @property
    def is_alive(self) -> bool:
        return self.service.is_alive

    @property
    def failure(self) -> str | None:
        return self._engine.failure if self._engine else None

    @cached_property
    def _entries(self) -> dict[str, ModelEntry]:
        """Of the main model, and of each encoder beside it."""
        main = self.service.models.options
        beside = (name for name in self.service.models.encoders if name != main.model)
        options = {name: EngineOptions(name, download_dir=main.download_dir) for name in beside}
        return {name: ModelEntry.of(name, x) for name, x in (options | {self.title: main}).items()}


@contextmanager
def _beside_the_pool() -> Iterator[None]:
    """Adds a thread to the routes' pool, since this one may wait long for its turn."""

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
        models = stack.enter_context(closing(LoadedModels(engine)))
        service = SingleModelServer(models, server, capture).service
        log.log_settings(service.settings())
        if service.models.generator and not server.disable_log_stats:
            stack.enter_context(log.reporting(service.engine, service.metrics))
        yield service
