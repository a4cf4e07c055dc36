"""Decides which models are in memory. It knows a model only by its name, size and users."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Literal, Protocol, TypeVar

from sapwood.backends.sizing import size
from sapwood.core.errors import EngineError, LoadError, first_line, printable

logger = logging.getLogger(__name__)

# After a load has waited this long for busy models, they take no new requests, so that it ends.
DRAIN_AFTER_S = 2.0
STOPPING = "the server is stopping"


class Loaded(Protocol):
    """What `Residency` needs of a loaded model."""

    @property
    def is_alive(self) -> bool: ...
    def close(self) -> None: ...


M = TypeVar("M", bound=Loaded)
Reserve = Callable[[int], None]  # Waits until there is room for so many more bytes, and takes it.


@dataclass(eq=False)
class ModelClaim(Generic[M]):
    """One request's claim on a model, which is in use from when it is `granted` until released."""

    resident: "Resident[M]"
    version: object
    load: Callable[[Reserve], M]
    usual_keep_alive_s: float
    keep_alive_s: float | None
    granted: Future[None] = field(default_factory=Future)
    arrived: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class Resident(Generic[M]):
    """All that is known of one name that has been asked for, whether or not it is loaded now."""

    name: str
    state: Literal["absent", "loading", "loaded", "closing"] = "absent"
    model: M | None = None
    version: object = None
    num_bytes: int = 0
    users: set[ModelClaim[M]] = field(default_factory=set)
    waiting: list[ModelClaim[M]] = field(default_factory=list)
    keep_alive_s: float = 0
    last_used: float = 0
    must_leave: bool = False  # It is unloaded once idle, and new requests wait to load it again.
    is_draining: bool = False  # New requests wait, until another model's load has found room.
    num_loads: int = 0
    num_failures: int = 0
    load_s: float = 0  # Of all its loads together.

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded, if it is used no more."""
        if self.users:
            return self.keep_alive_s
        return 0 if self.must_leave else self.last_used + self.keep_alive_s - time.monotonic()

    @property
    def is_staying(self) -> bool:
        return self.state == "loaded" and bool(self.users or self.seconds_left > 0)


class Residency(Generic[M]):
    """Loads models one at a time in one thread, and unloads them in another. No caller blocks."""

    def __init__(self, max_bytes: int, max_models: float, collect: Callable[[], None]) -> None:
        """`collect` frees the memory of models that have closed or have failed to load."""
        self.max_bytes, self._max_models, self._collect = max_bytes, max_models, collect
        self._residents: dict[str, Resident[M]] = {}
        self._changed, self._is_closed = threading.Condition(), False
        self._threads = [
            threading.Thread(target=target, name=f"sapwood-{name}", daemon=True)
            for name, target in (("loader", self._load_all), ("unloader", self._unload_all))
        ]
        for thread in self._threads:
            thread.start()

    def acquire(
        self,
        name: str,
        version: object,
        load: Callable[[Reserve], M],
        usual_keep_alive_s: float,
        keep_alive_s: float | None = None,
    ) -> ModelClaim[M]:
        """Every claim must be released. A model of another `version` is loaded again."""
        with self._changed:
            if self._is_closed:
                raise EngineError(STOPPING)
            resident = self._residents.setdefault(name, Resident(name))
            claim = ModelClaim(resident, version, load, usual_keep_alive_s, keep_alive_s)
            claim.granted.set_running_or_notify_cancel()  # Only `release` withdraws it.
            if resident.model and (resident.version != version or not resident.model.is_alive):
                resident.must_leave = True
            resident.waiting.append(claim)
            if not self._grant(resident):
                self._changed.notify_all()
            return claim

    def release(self, claim: ModelClaim[M]) -> None:
        with self._changed:
            if claim in (resident := claim.resident).users:
                resident.users.remove(claim)
                resident.last_used = time.monotonic()
            with suppress(ValueError):
                resident.waiting.remove(claim)
            if not resident.users:
                self._changed.notify_all()

    def unload(self, name: str) -> None:
        """Unloads a model as soon as its present users have finished."""
        with self._changed:
            if (resident := self._residents.get(name)) and resident.state == "loaded":
                resident.keep_alive_s = 0
                self._changed.notify_all()

    def is_loaded(self, name: str) -> bool:
        return name in self._residents and self._residents[name].state == "loaded"

    def snapshot(self) -> list[Resident[M]]:
        """Copies, whose state and model agree. Their `users` and `waiting` are only to count."""
        with self._changed:
            return [copy(x) for x in self._residents.values()]

    def close(self) -> None:
        """Fails the requests that wait, and closes every model, in use or not."""
        with self._changed:
            self._is_closed = True
            for resident in self._residents.values():
                self._fail(resident, EngineError, STOPPING)
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        for resident in self._residents.values():
            if resident.model:
                resident.model.close()

    def _grant(self, resident: Resident[M], *, is_new: bool = False) -> bool:
        """Gives a model to all who wait for it, if it may have new users."""
        if not is_new and (not resident.is_staying or resident.must_leave or resident.is_draining):
            return False
        for claim in resident.waiting:
            resident.users.add(claim)
            if claim.keep_alive_s is not None:
                resident.keep_alive_s = claim.keep_alive_s
            resident.last_used = time.monotonic()
            claim.granted.set_result(None)
        resident.waiting = []
        return True

    def _fail(self, resident: Resident[M], kind: type[Exception], message: str) -> None:
        for claim in resident.waiting:
            claim.granted.set_exception(kind(message))
        resident.waiting = []

    def _load_all(self) -> None:
        while True:
            with self._changed:
                while not (wanted := [x for x in self._in("absent") if x.waiting]):
                    if self._is_closed:
                        return
                    self._changed.wait()
                resident = min(wanted, key=lambda x: x.waiting[0].arrived)
                resident.state, claim = "loading", resident.waiting[-1]
            self._load(resident, claim)

    def _load(self, resident: Resident[M], claim: ModelClaim[M]) -> None:
        began, model, problem, name = time.monotonic(), None, None, printable(resident.name)
        try:
            model = claim.load(partial(self._reserve, resident))
        except _UnwantedError:
            logger.info("not loading %s: no request waits for it any more", name)
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            problem = f"cannot load {name}: {first_line(error)}"
            logger.error("%s", printable(problem), exc_info=not isinstance(error, LoadError))
        if model is None:
            self._collect()
        with self._changed:
            if model is None:
                resident.state, resident.num_bytes = "absent", 0
                if problem:
                    resident.num_failures += 1
                    self._fail(resident, LoadError, problem)
            else:
                resident.state, resident.model, resident.version = "loaded", model, claim.version
                resident.keep_alive_s = claim.usual_keep_alive_s
                resident.last_used, resident.must_leave = time.monotonic(), False
                resident.num_loads += 1
                resident.load_s += (elapsed_s := resident.last_used - began)
                logger.info("loaded %s in %.2f s", name, elapsed_s)
                self._grant(resident, is_new=True)
            self._changed.notify_all()

    def _reserve(self, own: Resident[M], num_bytes: int) -> None:
        if (needed := own.num_bytes + num_bytes) > self.max_bytes:
            raise LoadError(
                f"it needs {size(needed)}, and --models-memory is {size(self.max_bytes)}"
            )

        def fits_beside(others: Iterable[Resident[M]]) -> bool:
            sizes = [x.num_bytes for x in others]
            return len(sizes) < self._max_models and sum(sizes) + needed <= self.max_bytes

        drains_at = time.monotonic() + DRAIN_AFTER_S
        with self._changed:
            try:
                while own.waiting and not fits_beside(self._in("loaded", "closing")):
                    patience_s = drains_at - time.monotonic()
                    self._make_room(fits_beside, drains=patience_s <= 0)
                    self._changed.wait(patience_s if patience_s > 0 else None)
                if not own.waiting:
                    raise _UnwantedError
                own.num_bytes = needed
            finally:
                for resident in self._residents.values():
                    resident.is_draining = False
                    self._grant(resident)

    def _make_room(self, fits_beside: Callable[[list[Resident[M]]], bool], *, drains: bool) -> None:
        """Evicts idle models if that is enough. Otherwise it may stop busy ones from staying so."""
        staying = [x for x in self._residents.values() if x.is_staying]
        staying.sort(key=lambda x: x.last_used)
        if fits_beside(busy := [x for x in staying if x.users]):
            while not fits_beside(staying):
                staying.remove(evicted := next(x for x in staying if not x.users))
                evicted.must_leave = True
                self._changed.notify_all()
        while drains and not fits_beside([x for x in busy if not x.is_draining]):
            next(x for x in busy if not x.is_draining).is_draining = True

    def _unload_all(self) -> None:
        while resident := self._next_to_unload():
            self._close_model(resident)
            self._collect()
            with self._changed:
                resident.state, resident.num_bytes = "absent", 0
                self._changed.notify_all()
            logger.info("unloaded %s", printable(resident.name))

    def _next_to_unload(self) -> Resident[M] | None:
        with self._changed:
            while not self._is_closed:
                idle = [x for x in self._in("loaded") if not x.users]
                first = min(idle, key=lambda x: x.seconds_left, default=None)
                if (wait_s := first.seconds_left if first else math.inf) <= 0 and first:
                    first.state = "closing"
                    return first
                self._changed.wait(min(wait_s, threading.TIMEOUT_MAX))
        return None

    def _close_model(self, resident: Resident[M]) -> None:
        model, resident.model = resident.model, None
        assert model
        try:
            model.close()
        except Exception:
            logger.exception("%s did not close cleanly", printable(resident.name))

    def _in(self, *states: str) -> list[Resident[M]]:
        return [x for x in self._residents.values() if x.state in states]


class _UnwantedError(Exception):
    """Ends a load that all of its requests have left."""
