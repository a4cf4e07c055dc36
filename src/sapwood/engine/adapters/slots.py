"""Which adapters the backend holds. The engine's thread never waits for one to load."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from sapwood.core.errors import first_line
from sapwood.core.executor import Executor
from sapwood.core.ops.products import AdapterWeights
from sapwood.engine.adapters.registry import Adapter
from sapwood.engine.inputs.spec import RequestSpec
from sapwood.engine.messages import AdapterStats
from sapwood.engine.scheduling.admission import MAX_CONSIDERED, MAX_OVERTAKEN
from sapwood.engine.scheduling.sequence import SequenceState


class _Loaded(NamedTuple):
    """An adapter as the backend prepared it, and a digest of its weights."""

    prepared: Any
    digest: str


@dataclass
class _Slot:
    """One of the backend's places for an adapter."""

    index: int
    loading: Future[_Loaded]
    is_set: bool = False
    num_users: int = 0


class LoraSlots:
    """Lends the backend's adapter slots. A request takes one as it nears the front of the queue."""

    def __init__(
        self, executor: Executor, read: Callable[[Adapter], AdapterWeights], num_spare: int
    ) -> None:
        """`num_spare` adapters stay prepared in host memory after they have lost their slots."""
        self.num_loads = 0
        self._executor, self._read, self._num_spare = executor, read, num_spare
        self._free = list(range(executor.num_adapter_slots))
        # Adapters in slots, and prepared ones without a slot: least recently used first.
        self._slots: OrderedDict[Adapter, _Slot] = OrderedDict()
        self._spare: OrderedDict[Adapter, Future[_Loaded]] = OrderedDict()
        self._holders: set[SequenceState] = set()
        self._loader = ThreadPoolExecutor(1, "sapwood-adapters")

    @property
    def num_loaded(self) -> int:
        return len(self._slots)

    def serve(self, waiting: Sequence[SequenceState]) -> list[tuple[SequenceState, str]]:
        """Gives slots to waiting sequences. Returns those whose adapter failed, and why."""
        failed, is_closed = [], False
        # A sequence that later arrivals pushed back still holds its slot, and must get to use it.
        for sequence in dict.fromkeys((*waiting[:MAX_CONSIDERED], *self._holders)):
            if (adapter := sequence.spec.adapter) is None or sequence.slot >= 0:
                continue
            if sequence not in self._holders and (is_closed or not self._hold(sequence, adapter)):
                # Popular adapters could keep every slot, so a long wait closes the queue.
                is_closed = is_closed or sequence.num_overtaken >= MAX_OVERTAKEN
            elif (slot := self._slots[adapter]).loading.done():
                if error := slot.loading.exception():
                    failed.append((sequence, f"cannot load {adapter.name!r}: {first_line(error)}"))
                    continue
                prepared, digest = slot.loading.result()
                if not slot.is_set:
                    self._executor.set_adapter(slot.index, prepared)
                    slot.is_set = True
                sequence.slot, sequence.partition = slot.index, (sequence.spec.cache_salt, digest)
        return failed

    def release(self, sequence: SequenceState) -> None:
        if sequence.spec.adapter is None or sequence not in self._holders:
            return
        self._holders.remove(sequence)
        (slot := self._slots[sequence.spec.adapter]).num_users -= 1
        self._slots.move_to_end(sequence.spec.adapter)
        if not slot.num_users and not slot.is_set:  # Its load failed, or nobody waits for it.
            self._slots.pop(sequence.spec.adapter).loading.cancel()
            self._free.append(slot.index)

    def partition(self, spec: RequestSpec) -> Hashable:
        """The cache partition that a request would have. It may read the adapter, in any thread."""
        if spec.adapter is None:
            return spec.cache_salt
        if (slot := self._slots.get(spec.adapter)) and slot.is_set:
            return spec.cache_salt, slot.loading.result().digest
        return spec.cache_salt, _digest(self._read(spec.adapter))

    def stats(
        self, running: Sequence[SequenceState], waiting: Sequence[SequenceState]
    ) -> AdapterStats:
        names = {
            state: sorted({x.spec.adapter.name for x in list(queue) if x.spec.adapter})
            for state, queue in (("running", running), ("waiting", waiting))
        }
        num_slots = self._executor.num_adapter_slots
        return AdapterStats(num_slots, self.num_loaded, self.num_loads, names)

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)

    def _hold(self, sequence: SequenceState, adapter: Adapter) -> bool:
        if adapter not in self._slots:
            if not self._free and not self._evict():
                return False
            if (loading := self._spare.pop(adapter, None)) is None:
                loading = self._loader.submit(self._load, adapter)
                self.num_loads += 1
            self._slots[adapter] = _Slot(self._free.pop(), loading)
            while len(self._spare) > self._num_spare:
                self._spare.popitem(last=False)
        self._slots[adapter].num_users += 1
        self._holders.add(sequence)
        return True

    def _evict(self) -> bool:
        if idle := next((x for x, slot in self._slots.items() if not slot.num_users), None):
            self._spare[idle] = self._slots[idle].loading
            self._free.append(self._slots.pop(idle).index)
        return idle is not None

    def _load(self, adapter: Adapter) -> _Loaded:
        weights = self._read(adapter)
        return _Loaded(self._executor.prepare_adapter(weights), _digest(weights))


def _digest(weights: AdapterWeights) -> str:
    from xxhash import xxh3_128

    digest = xxh3_128()
    for target, lora in sorted(weights.items(), key=lambda x: (x[0].module, x[0].rows or ())):
        digest.update(f"{target.module} {lora.dtype} {lora.scale} {lora.a.shape}".encode())
        digest.update(lora.a.data)
        digest.update(lora.b.data)
    return digest.hexdigest()
