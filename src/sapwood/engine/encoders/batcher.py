"""Packs the passages of all callers into steps, with no padding, in a thread of its own."""

import atexit
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from sapwood.core.errors import EngineError, first_line
from sapwood.core.weight import Floats

logger = logging.getLogger(__name__)


class Passage(NamedTuple):
    """One text, or one pair of texts, tokenised for an encoder."""

    token_ids: list[int]
    type_ids: list[int]


@dataclass(eq=False)
class _Job:
    """One caller's passages, and their results so far."""

    waiting: deque[Passage]
    future: Future[list[Floats]] = field(default_factory=Future)
    results: list[Floats] = field(default_factory=list)


class Batcher:
    """Runs passages in steps. Jobs give one each in turn, so a query waits behind no corpus."""

    def __init__(
        self,
        run: Callable[[list[Passage]], list[Floats]],
        room: int,
        size: Callable[[Passage], int],
    ) -> None:
        """A step's passages have sizes that add up to at most `room`, unless there is only one."""
        self._run, self._room, self._size = run, room, size
        self._jobs: deque[_Job] = deque()
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="sapwood-encoder", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python must not shut down under a native call.

    def submit(self, passages: Sequence[Passage]) -> Future[list[Floats]]:
        """Queues passages as one job. Cancelling the future drops what is left of them."""
        with self._changed:
            if self._is_closed:
                raise EngineError("the engine has stopped")
            job = _Job(deque(passages))
            if passages:
                self._jobs.append(job)
                self._changed.notify()
            else:
                _settle(job)
        return job.future

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while step := self._next_step():
            try:
                results = self._run([passage for _, passage in step])
            except Exception as error:
                logger.error("a step of an encoder failed", exc_info=error)
                for job, _ in step:
                    _settle(job, first_line(error))
                continue
            for (job, _), result in zip(step, results, strict=True):
                job.results.append(result)
            for job in {job for job, _ in step if not job.waiting}:
                _settle(job)
        for job in self._jobs:
            _settle(job, "the engine has stopped")

    def _next_step(self) -> list[tuple[_Job, Passage]]:
        step: list[tuple[_Job, Passage]] = []
        room = self._room
        with self._changed:
            while not self._is_closed:
                if not self._jobs and not step:
                    self._changed.wait()
                elif self._jobs and self._jobs[0].future.done():
                    self._jobs.popleft()
                elif not self._jobs or (step and self._size(self._jobs[0].waiting[0]) > room):
                    return step
                else:
                    job = self._jobs.popleft()
                    step.append((job, job.waiting.popleft()))
                    room -= self._size(step[-1][1])
                    self._jobs.extend([job] if job.waiting else [])
        return []


def _settle(job: _Job, problem: str | None = None) -> None:
    with suppress(InvalidStateError):  # It has been cancelled, or has failed already.
        if problem:
            job.future.set_exception(EngineError(problem))
        else:
            job.future.set_result(job.results)
