"""The engine as its callers see it: submit, abort, and updates that come back."""

import atexit
import logging
import threading
from collections.abc import Generator, Sequence
from queue import Empty, SimpleQueue
from typing import Literal

from sapwood.core.errors import BackendError, EngineError, first_line
from sapwood.core.outputs import Update
from sapwood.engine.intake import Intake
from sapwood.engine.request import Listener, Request
from sapwood.engine.stepper import Stepper

logger = logging.getLogger(__name__)

IDLE_CHECK_S = 0.5

Message = tuple[Literal["submit", "abort", "close"], Sequence[Request]]


class Engine:
    """Steps in a thread of its own, and reads its messages between steps."""

    def __init__(self, intake: Intake, stepper: Stepper) -> None:
        self.intake = intake
        self.stepper = stepper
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
        with self._lock:
            if not self.is_alive:
                raise EngineError(self._epitaph)
            self._inbox.put(("submit", requests))

    def stream(self, requests: Sequence[Request]) -> Generator[Update, None, None]:
        """Submits, and blocks for each update. Closing the generator aborts what is left."""
        updates: SimpleQueue[Update] = SimpleQueue()
        num_running = len(requests)
        try:
            self.submit(requests, updates.put)
            while num_running:
                if (update := updates.get()).error:
                    raise EngineError(update.error)
                num_running -= update.finish_reason is not None
                yield update
        finally:
            self.abort(requests)

    def abort(self, requests: Sequence[Request]) -> None:
        """Harmless for requests that have finished."""
        self._inbox.put(("abort", requests))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._inbox.put(("close", ()))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._read_messages():
                self.stepper.step()
        except Exception as error:
            self.failure = first_line(error)
            logger.error("%s", self._epitaph, exc_info=not isinstance(error, BackendError))
        finally:
            self._fail_remaining()
            self.stepper.executor.close()
            self.stopped.set()

    @property
    def _epitaph(self) -> str:
        return (
            f"the engine has stopped: {self.failure}" if self.failure else "the engine has stopped"
        )

    def _read_messages(self) -> bool:
        """Waits until there is work. False means close."""
        while not self._inbox.empty() or not self.stepper.has_work:
            try:
                kind, requests = self._inbox.get(timeout=IDLE_CHECK_S)
            except Empty:
                self.stepper.executor.check()
                continue
            if kind == "close":
                return False
            for request in requests:
                (self.stepper.scheduler.add if kind == "submit" else self.stepper.abort)(request)
        return True

    def _fail_remaining(self) -> None:
        with self._lock:
            self.is_alive = False
        remaining = self.stepper.scheduler.running + self.stepper.scheduler.waiting
        while not self._inbox.empty():
            kind, requests = self._inbox.get()
            remaining += requests if kind == "submit" else ()
        for request in remaining:
            request.listener(request.update("error", self._epitaph))
