"""The engine as its callers see it: submit, abort, and updates that come back."""

import atexit
import logging
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, Literal, TypeVar

from sapwood.core.errors import BackendError, EngineError, first_line
from sapwood.core.outputs import Update
from sapwood.engine.core import EngineCore
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.scheduling.sequence import Listener, Request

logger = logging.getLogger(__name__)

IDLE_CHECK_S = 0.5
STORE_POLL_S = 0.002

T = TypeVar("T")
Call = tuple[Callable[[], Any], Future[Any]]
Message = (
    tuple[Literal["submit", "abort", "close"], Sequence[Request]] | tuple[Literal["call"], Call]
)


class Engine:
    """Steps in a thread of its own, and reads its messages between steps."""

    def __init__(self, input_processor: InputProcessor, core: EngineCore) -> None:
        self.input_processor = input_processor
        self.core = core
        self.is_alive = True
        self.failure: str | None = None  # Why it stopped, if nobody asked it to.
        self.stopped = threading.Event()
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._lock = threading.Lock()  # So that nothing is submitted after the last reading.
        self._thread = threading.Thread(target=self._serve, name="sapwood-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python must not shut down under a native call.

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        """`listener` runs in the engine's thread. A request's last update has a finish reason."""
        for index, request in enumerate(requests):
            request.index, request.listener = index, listener
        self._post(("submit", requests))

    def stream(self, requests: Sequence[Request]) -> Generator[Update, None, None]:
        """Submits, and blocks for each update. Closing the generator aborts what is left."""
        updates: SimpleQueue[Update] = SimpleQueue()
        num_running = len(requests)
        try:
            self.submit(requests, updates.put)
            while num_running:
                if error := (update := updates.get()).error:
                    raise error
                num_running -= update.finish_reason is not None
                yield update
        finally:
            self.abort(requests)

    def abort(self, requests: Sequence[Request]) -> None:
        """Harmless for requests that have finished."""
        self._inbox.put(("abort", requests))

    def count_cached(self, request: Request) -> dict[str, int]:
        """How many of its first tokens each tier holds. It is not run, and nothing changes."""
        scheduler, slots, keys = self.core.scheduler, self.core.slots, request.prompt.keys()
        partition = slots.partition(request) if slots else request.partition
        hit = self._call(lambda: scheduler.cache.match(partition, keys, len(keys)))
        behind = scheduler.tiers.count(partition, keys) if scheduler.tiers else {}
        return {"device": hit.num_tokens, **behind}

    def clear_cache(self) -> bool:
        """Empties all tiers but storage, which others may share. False if there are requests."""

        def clear() -> bool:
            if is_idle := not self.core.is_busy:
                self.core.scheduler.cache.clear()
                if tiers := self.core.scheduler.tiers:
                    tiers.clear_memory()
                if draft_policy := self.core.draft_policy:
                    draft_policy.drafter.clear()
            return is_idle

        return self._call(clear)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._inbox.put(("close", ()))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, message: Message) -> None:
        with self._lock:
            if not self.is_alive:
                raise EngineError(self._epitaph)
            self._inbox.put(message)

    def _call(self, work: Callable[[], T]) -> T:
        """Runs it between two steps."""
        future: Future[T] = Future()
        self._post(("call", (work, future)))
        return future.result()

    def _serve(self) -> None:
        try:
            while self._read_messages():
                if not self.core.step() and self._inbox.empty():
                    time.sleep(STORE_POLL_S)
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            self.failure = first_line(error)
            logger.error("%s", self._epitaph, exc_info=not isinstance(error, BackendError))
        self._fail_remaining()
        try:
            self.core.close(flushes=self.failure is None)
        finally:
            self.stopped.set()

    @property
    def _epitaph(self) -> str:
        return (
            f"the engine has stopped: {self.failure}" if self.failure else "the engine has stopped"
        )

    def _read_messages(self) -> bool:
        """Waits until there is work. False means close."""
        while not self._inbox.empty() or not self.core.has_work:
            try:
                message = self._inbox.get(timeout=IDLE_CHECK_S)
            except Empty:
                self.core.executor.check()
                continue
            if message[0] == "close":
                return False
            if message[0] == "call":
                self._answer(*message[1])
                continue
            for request in message[1]:
                (self.core.scheduler.add if message[0] == "submit" else self.core.abort)(request)
        return True

    def _answer(self, work: Callable[[], T], future: Future[T]) -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(EngineError(first_line(error)))
            raise

    def _fail_remaining(self) -> None:
        with self._lock:
            self.is_alive = False
        remaining = self.core.scheduler.running + self.core.scheduler.waiting
        while not self._inbox.empty():
            message = self._inbox.get()
            if message[0] == "call":
                message[1][1].set_exception(EngineError(self._epitaph))
            elif message[0] == "submit":
                remaining += message[1]
        for request in remaining:
            request.listener(request.failure(EngineError(self._epitaph)))
