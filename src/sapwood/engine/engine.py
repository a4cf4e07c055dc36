"""The engine as its callers see it: submit, abort, stats, and updates that come back."""

import atexit
import logging
import threading
import time
from collections.abc import Generator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from sapwood.cache.page_table import CachedTokens
from sapwood.core.errors import BackendError, EngineError, first_line
from sapwood.core.outputs import Update
from sapwood.engine.core import EngineCore, Message
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.messages import ClearCache, CountCached, EngineStats, Shutdown
from sapwood.engine.outputs.tracker import Listener, RequestTracker

logger = logging.getLogger(__name__)

IDLE_CHECK_S = 0.5
STORE_POLL_S = 0.002


class Engine:
    """Runs an `EngineCore` in a thread of its own, which reads messages between steps."""

    def __init__(self, input_processor: InputProcessor, core: EngineCore) -> None:
        self.input_processor = input_processor
        self.core = core
        self.is_alive = True
        self.failure: str | None = None  # Why the engine stopped, if nobody asked it to.
        self.stopped = threading.Event()
        self._inbox: SimpleQueue[tuple[Message | Shutdown, Future[Any] | None]] = SimpleQueue()
        max_running = core.scheduler.max_running
        self._tracker = RequestTracker(self._post, max_running - max_running // 8)
        self._lock = threading.Lock()  # So that nothing is submitted after the last reading.
        self._thread = threading.Thread(target=self._serve, name="sapwood-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Python must not shut down under a native call.

    def submit(self, group: RequestGroup, listener: Listener) -> None:
        """`listener` may run in any thread. A request's last update has a finish reason."""
        with self._lock:
            self._check_alive()
            self._tracker.submit(group, listener)

    def stream(self, group: RequestGroup) -> Generator[Update, None, None]:
        """Submits, and blocks for each update. Closing the generator aborts what is left."""
        updates: SimpleQueue[Update] = SimpleQueue()
        num_running = len(group.specs)
        try:
            self.submit(group, updates.put)
            while num_running:
                if error := (update := updates.get()).error:
                    raise error
                num_running -= update.finish_reason is not None
                yield update
        finally:
            self.abort(group)

    def abort(self, group: RequestGroup) -> None:
        """Harmless at any time, even for a group that was never submitted."""
        self._tracker.abort(group)

    def stats(self) -> EngineStats:
        stats = self.core.stats()
        return stats._replace(num_waiting=stats.num_waiting + self._tracker.num_held_back)

    def count_cached(self, spec: RequestSpec) -> dict[str, CachedTokens]:
        """How many of a prompt's first tokens each tier holds. Nothing runs or changes."""
        partition = self.core.partition(spec)
        return {
            "device": self._ask(CountCached(spec, partition)),
            **self.core.count_in_tiers(spec, partition),
        }

    def clear_cache(self) -> bool:
        """Empties all tiers but storage, which others may share. False if there are requests."""
        return bool(self._ask(ClearCache()))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._post(Shutdown())
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, message: Message | Shutdown) -> None:
        self._inbox.put((message, None))

    def _ask(self, message: Message) -> Any:
        answer: Future[Any] = Future()
        with self._lock:
            self._check_alive()
            self._inbox.put((message, answer))
        return answer.result()

    def _check_alive(self) -> None:
        if not self.is_alive:
            raise EngineError(self._stop_message)

    @property
    def _stop_message(self) -> str:
        return "the engine has stopped" + (f": {self.failure}" if self.failure else "")

    def _serve(self) -> None:
        try:
            while self._read_messages():
                has_progressed = self.core.step()
                self._tracker.deliver(self.core.take_outputs())
                if not has_progressed and self._inbox.empty():
                    time.sleep(STORE_POLL_S)
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            self.failure = first_line(error)
            logger.error("%s", self._stop_message, exc_info=not isinstance(error, BackendError))
        self._fail_remaining()
        try:
            self.core.close(flushes=self.failure is None)
        finally:
            self.stopped.set()

    def _read_messages(self) -> bool:
        """Waits until there is work. False means shut down."""
        while not self._inbox.empty() or not self.core.has_work:
            try:
                message, answer = self._inbox.get(timeout=IDLE_CHECK_S)
            except Empty:
                self.core.executor.check()
                continue
            if isinstance(message, Shutdown):
                return False
            try:
                result = self.core.handle(message)
            except Exception as error:
                if answer:
                    answer.set_exception(EngineError(first_line(error)))
                raise
            if answer:
                answer.set_result(result)
            self._tracker.deliver(self.core.take_outputs())
        return True

    def _fail_remaining(self) -> None:
        with self._lock:
            self.is_alive = False
        while not self._inbox.empty():
            if answer := self._inbox.get()[1]:
                answer.set_exception(EngineError(self._stop_message))
        self._tracker.fail_all(self._stop_message)
