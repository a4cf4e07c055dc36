"""A server of every model on the machine, each of which is loaded when a request names it."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial

from starlette.exceptions import HTTPException

from sapwood.chat.processor import ChatOpening
from sapwood.core.errors import LoadError, RequestError, printable
from sapwood.core.options import EngineOptions
from sapwood.core.pool_options import PoolOptions
from sapwood.core.server_options import ServerOptions
from sapwood.engine.pool.library import Library, ModelEntry, plain_name
from sapwood.engine.pool.loader import ModelLoader
from sapwood.engine.pool.residency import Reserve, Residency
from sapwood.server.catalog import ModelCard, ModelCatalog
from sapwood.server.middleware.capture import CaptureFile, capturing
from sapwood.server.model_server import ModelServer, RunningModel
from sapwood.server.monitoring import log
from sapwood.server.monitoring.metrics import Metrics
from sapwood.server.monitoring.pool_metrics import pool_metrics_text
from sapwood.server.service import Service

logger = logging.getLogger(__name__)


class PooledModel:
    """A loaded model's service, and what must end when it is unloaded."""

    def __init__(self, entry: ModelEntry, service: Service, stack: ExitStack) -> None:
        self.entry, self.service, self.close = entry, service, stack.close

    @property
    def is_alive(self) -> bool:
        return self.service.is_alive


class PoolServer(ModelServer):
    def __init__(
        self,
        engine: EngineOptions,
        options: ServerOptions,
        pool: PoolOptions,
        capture: CaptureFile | None,
    ) -> None:
        if options.served_model_name:
            raise LoadError("--served-model-name is for one model: a config file gives aliases")
        super().__init__(options, capture)
        self.pool_options, self.library = pool, Library(engine, pool)
        self._loader = loader = ModelLoader(engine, pool)
        self.engine_options = loader.options
        self.residency = Residency[PooledModel](loader.max_bytes, loader.max_models, loader.collect)
        self.title, self.stopped = "models", threading.Event()
        self._metrics: dict[str, Metrics] = {}  # They outlast their models, so counters only rise.
        self._refreshed = time.monotonic()
        logger.info("found %d models; /v1/models lists them", len(self.library.entries))
        for entry in filter(self.library.is_configured, self.library.entries):
            if problem := entry.stored.problem:
                logger.warning("the config's model %s cannot load: %s", entry.name, problem)

    @asynccontextmanager
    async def using(
        self, model: str | None, keep_alive_s: float | None = None
    ) -> AsyncIterator[Service]:
        entry = await self._requested(model)
        usual_s = self.pool_options.keep_alive if entry.keep_alive_s is None else entry.keep_alive_s
        load = partial(self._load, entry)
        claim = self.residency.acquire(entry.name, entry, load, usual_s, keep_alive_s)
        try:
            try:
                await asyncio.wrap_future(claim.granted)
            except LoadError as error:
                raise HTTPException(500, str(error)) from None
            assert claim.resident.model
            yield claim.resident.model.service
        finally:
            self.residency.release(claim)

    async def unload(self, model: str | None) -> None:
        self.residency.unload((await self._requested(model)).name)

    def loaded(self) -> list[Service]:
        return [x.model.service for x in self.residency.snapshot() if x.model]

    def running(self) -> list[RunningModel]:
        return [
            RunningModel(
                x.name,
                x.model.entry,
                x.model.service.models.max_tokens,
                self.engine_options.device in ("cuda", "tpu"),
                x.num_bytes,
                x.seconds_left,
            )
            for x in self.residency.snapshot()
            if x.model and x.is_staying
        ]

    def entry(self, name: str) -> ModelEntry:
        return self.library.find(name)

    async def find(self, name: str) -> ModelEntry:
        await self.rescan()
        return self.library.find(name)

    def cards(self) -> list[ModelCard]:
        self._refresh(time.monotonic())
        contexts, cards = {x.name: x.max_tokens for x in self.running()}, []
        for entry in self.library.entries:
            if kind := entry.description.kind:
                card = partial(ModelCard, kind=kind, is_loaded=entry.name in contexts)
                context = contexts.get(entry.name)
                cards += [card(name, entry.name, None, context) for name in entry.names]
                cards += [card(name, name, entry.name, context) for name in entry.adapter_names]
        return cards

    async def rescan(self) -> None:
        """Brings the library up to date with the disk."""
        await self.reading(partial(self._refresh, time.monotonic()))

    def _refresh(self, since: float) -> None:
        """Looks at the disk, unless a look has begun since that time. Call it through `reading`."""
        if self._refreshed < since:
            self._refreshed = time.monotonic()
            self.library.refresh()
            for resident in self.residency.snapshot():
                if self.library.get(resident.name) is None:  # No request could unload it now.
                    self.residency.unload(resident.name)

    def metrics_text(self) -> bytes:
        return pool_metrics_text([*self._metrics.values()], self.residency, self.queue_limit)

    def stop(self) -> None:
        self.residency.close()
        self.stopped.set()

    close = stop

    @property
    def is_alive(self) -> bool:
        """A model whose engine dies fails its own requests, and is loaded again for the next."""
        return not self.stopped.is_set()

    async def _requested(self, model: str | None) -> ModelEntry:
        """Only a model that is not loaded costs a look at the disk, where it may be new or gone."""
        if not model:
            how = "name one as the body's `model`, or as ?model=NAME; /v1/models lists them"
            raise RequestError(f"this server has many models: {how}", "model")
        entry = self.library.get(model)
        return entry if entry and self.residency.is_loaded(entry.name) else await self.find(model)

    def _count_places(self) -> int:
        return super()._count_places() or self.engine_options.max_num_seqs

    def _load(self, entry: ModelEntry, reserve: Reserve) -> PooledModel:
        name, stored = entry.name, entry.stored
        if stored.unused:
            unused = printable(", ".join(stored.unused))
            logger.warning("of Ollama's %s, these have no effect: %.500s", printable(name), unused)
        with ExitStack() as stack:
            models = self._loader.load(entry, reserve)
            stack.callback(self._loader.close, models)
            metrics = self._metrics.get(name) or Metrics(None, None, name)
            catalog = ModelCatalog(models, entry.all_names, plain_name)
            opening = ChatOpening(stored.system, stored.messages)
            service = Service(self, models, catalog, metrics, opening)
            self._metrics[name], metrics.engine = metrics, models.generator
            stack.callback(setattr, metrics, "engine", None)
            if models.generator and not self.options.disable_log_stats:
                stack.enter_context(log.reporting(models.generator, metrics, printable(name)))
            return PooledModel(entry, service, stack.pop_all())


@contextmanager
def open_pool(
    engine: EngineOptions, server: ServerOptions, pool: PoolOptions
) -> Iterator[PoolServer]:
    """`engine` has the options of every model. Its own `model` is not read."""
    with (
        capturing(server.capture) as capture,
        closing(PoolServer(engine, server, pool, capture)) as served,
    ):
        settings = log.public_settings(served.engine_options, server, pool)
        log.log_settings(settings | {"model": None, "models": [*pool.models] or None})
        yield served
