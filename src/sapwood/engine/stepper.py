"""One step of the engine: plan, run, commit."""

import logging
import time

from sapwood.core.batch import Drawn
from sapwood.core.errors import EngineError, first_line
from sapwood.core.ops import Executor
from sapwood.core.outputs import Update
from sapwood.engine.pacing import Pacer
from sapwood.engine.request import Request
from sapwood.engine.scheduler import Grant, Scheduler

logger = logging.getLogger(__name__)


class Stepper:
    """Not thread-safe: `Engine` gives it a thread of its own."""

    def __init__(self, executor: Executor, scheduler: Scheduler, pacer: Pacer) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self._pacer = pacer

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def abort(self, request: Request) -> None:
        if not request.is_finished:
            self._send(request, request.update("abort"))

    def step(self) -> None:
        running = self.scheduler.running
        has_streams = any(request.backlog == 1 for request in running)
        grants = self.scheduler.plan(self._pacer.budget(len(running), has_streams=has_streams))
        began = time.perf_counter()
        results = self._run(grants)
        self._pacer.observe(sum(count for _, count in grants), time.perf_counter() - began)
        for (request, num_tokens), result in zip(grants, results, strict=True):
            if update := self._commit(request, num_tokens, result):
                self._send(request, update)

    def _run(self, grants: list[Grant]) -> list[list[Drawn] | Exception]:
        """A batch that fails is run again a request at a time, to fail only the one at fault."""
        try:
            batch = [request.chunk(num_tokens) for request, num_tokens in grants]
            rows = iter(self.executor.run(batch))
            return [[next(rows) for _ in chunk.draws] for chunk in batch]
        except Exception as error:
            if len(grants) > 1:
                return [self._run([grant])[0] for grant in grants]
            logger.exception("a request failed in the backend")
            return [error]

    def _commit(
        self, request: Request, num_tokens: int, result: list[Drawn] | Exception
    ) -> Update | None:
        if isinstance(result, Exception):
            return request.update("error", first_line(result))
        self.scheduler.commit(request, num_tokens)
        try:
            return request.accept(result)
        except EngineError as error:
            return request.update("error", str(error))

    def _send(self, request: Request, update: Update) -> None:
        if update.finish_reason:
            request.is_finished = True
            self.scheduler.remove(request)
        request.listener(update)
