"""The engine as its callers see it: submit, abort, stats, and updates that come back."""

import atexit
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Protocol

from sapwood.cache.page_table import CachedTokens
from sapwood.core.errors import EngineError
from sapwood.core.outputs import Update
from sapwood.engine.core import EngineCore
from sapwood.engine.inputs.group import RequestGroup
from sapwood.engine.inputs.processor import InputProcessor
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.messages import (
    AbortRequests,
    AddRequests,
    EngineOutput,
    EngineStats,
    stop_message,
)
from sapwood.engine.outputs.tracker import Listener, RequestTracker
from sapwood.engine.thread import CoreThread


class CoreClient(Protocol):
    """The way to a core that runs in a thread (`CoreThread`) or a process (`CoreProcess`)."""

    max_running: int
    # Done once the core takes no more messages. It holds the cause, unless the core was closed.
    stopping: Future[str | None]
    stopped: threading.Event  # Set after that, once the core has given up all that it held.

    def start(self, deliver: Callable[[list[EngineOutput]], None]) -> None:
        """`deliver` is given each step's outputs, in the client's own thread."""

    def post(self, message: AddRequests | AbortRequests) -> None:
        """Never waits."""

    def stats(self) -> EngineStats: ...

    def count_cached(self, spec: RequestSpec) -> dict[str, CachedTokens]: ...

    def clear_cache(self) -> bool: ...

    def close(self) -> None: ...


class Engine:
    """Takes requests from any thread, and gives their tokens text. A bare core gets a thread."""

    def __init__(self, input_processor: InputProcessor, core: EngineCore | CoreClient) -> None:
        self.input_processor, self.core = input_processor, core
        self._client: CoreClient = CoreThread(core) if isinstance(core, EngineCore) else core
        self.is_alive = True
        self.failure: str | None = None  # Why the engine stopped, if nobody asked it to.
        self.stopped = self._client.stopped
        max_running = self._client.max_running
        self._tracker = RequestTracker(self._client.post, max_running - max_running // 8)
        self._lock = threading.Lock()  # So that nothing is submitted after the rest have failed.
        self._client.stopping.add_done_callback(self._fail_remaining)
        self._client.start(self._tracker.deliver)
        atexit.register(self.close)  # Python must not shut down under a native call.

    def submit(self, group: RequestGroup, listener: Listener) -> None:
        """`listener` may run in any thread. A request's last update has a finish reason."""
        with self._lock:
            if not self.is_alive:
                raise EngineError(stop_message(self.failure))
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
        stats = self._client.stats()
        return stats._replace(num_waiting=stats.num_waiting + self._tracker.num_held_back)

    def count_cached(self, spec: RequestSpec) -> dict[str, CachedTokens]:
        """How many of a prompt's tokens each tier holds. Nothing runs or changes."""
        return self._client.count_cached(spec)

    def clear_cache(self) -> bool:
        """Empties all tiers but storage, which others may share. False if there are requests."""
        return self._client.clear_cache()

    def close(self) -> None:
        """Fails what still runs, and returns once the core's thread or process has ended."""
        atexit.unregister(self.close)
        self._client.close()

    def _fail_remaining(self, stopping: Future[str | None]) -> None:
        with self._lock:
            self.failure, self.is_alive = stopping.result(), False
        self._tracker.fail_all(stop_message(self.failure))
