"""Chooses what of a model stays in main memory, when a card cannot hold it all or is told not to.

The flags mean what they do in llama.cpp. It is the first layers, or their experts, that stay.
"""

import logging
from bisect import bisect_left
from typing import NamedTuple

from sapwood.backends import sizing
from sapwood.backends.stages import Layers, stored_bytes, weights_of
from sapwood.core.graph import Node
from sapwood.core.ops.experts import Experts
from sapwood.core.options import EngineOptions
from sapwood.core.state import PAGE_TOKENS, Paged
from sapwood.core.weight import Weight

logger = logging.getLogger(__name__)

REPACKED_SIZE = 1.03  # Of most quantised types on a card, over their size in a file.
# A model is left whole if it fits with the first of these beside it. If not, or if it then proves
# too large, it is split to leave room for the next. Each is working bytes, and tokens of cache.
RESERVES = ((512 << 20, 4096), (2 << 30, 32768), (5 << 30, 32768))


class Offload(NamedTuple):
    """What runs on the CPU: so many of the first layers, and the experts of so many."""

    num_layers: int = 0
    num_expert_layers: int = 0


def is_asked(options: EngineOptions) -> bool:
    """Whether flags choose the split, which is then never changed to fit."""
    return bool(options.cpu_moe or options.n_cpu_moe) or options.n_gpu_layers is not None


class OffloadPlanner:
    """Knows how much of a card each way of splitting a model would take."""

    def __init__(self, layers: Layers, options: EngineOptions) -> None:
        self.layers, self._options = layers, options
        self._weights = {node: list(weights_of(node)) for node in layers.graph.nodes}

    def asked(self) -> Offload:
        """The head counts as a layer. A cut moves to the next place that works, or the last."""
        options, layers, num_layers = self._options, self.layers, 0
        if isinstance(options.n_gpu_layers, int) and options.n_gpu_layers <= layers.count:
            cuts = [0, *layers.cuts]
            index = bisect_left(cuts, layers.count + 1 - options.n_gpu_layers)
            num_layers = cuts[min(index, len(cuts) - 1)]
        plan = Offload(num_layers, layers.count if options.cpu_moe else options.n_cpu_moe or 0)
        last = max((layers.numbers[x] for x in self.host_experts(plan)), default=-1)
        return Offload(num_layers, last + 1)

    def to_fit(self, card_bytes: int, working_bytes: int, num_tokens: int) -> Offload:
        """The least that must stay: experts first, since a token reads only a few of them.

        If no split seems to fit, it is the most that can stay.
        """
        layers = self.layers
        numbers = [layers.numbers[x] + 1 for x in self.host_experts(Offload(0, layers.count))]
        plans = [Offload(0, x) for x in (0, *numbers)]
        most = plans[-1].num_expert_layers
        plans += [Offload(x, most if most > x else 0) for x in layers.cuts]

        def fits(plan: Offload) -> bool:
            own = self._on_card(plan)
            needed = self._bytes(own) + self._cache_bytes(own, num_tokens) + working_bytes
            return needed <= card_bytes

        return plans[bisect_left(plans[:-1], True, key=fits)]

    def to_try(self, card_bytes: int | None, context_length: int) -> list[Offload]:
        """The splits to load, until one fits. Each leaves more room than the one before."""
        if is_asked(self._options) or card_bytes is None:
            return [self.asked()]
        asked = self._options.max_model_len
        reserves = ((working, min(context_length, asked or usual)) for working, usual in RESERVES)
        whole, *splits = (self.to_fit(card_bytes, *reserve) for reserve in reserves)
        return list(dict.fromkeys(splits if any(whole) else [whole, *splits]))

    def host_experts(self, plan: Offload) -> list[Experts]:
        """Of the layers that are otherwise on the card."""
        own, numbers = range(plan.num_layers, plan.num_expert_layers), self.layers.numbers
        return [x for x in self.layers.graph.of_type(Experts) if numbers.get(x) in own]

    def host_weights(self, plan: Offload) -> set[Weight]:
        on_card = set(self._on_card(plan))
        return {x for node, own in self._weights.items() if node not in on_card for x in own}

    def describe(self, plan: Offload) -> str:
        count, parts, flags = self.layers.count, [], []
        if plan.num_layers:
            parts.append(f"the first {plan.num_layers} of {count} layers")
            flags.append(f"-ngl {count + 1 - plan.num_layers}")
        if experts := self.host_experts(plan):
            parts.append(f"the experts of {len(experts)} of {count} layers")
            flags.append(f"--n-cpu-moe {plan.num_expert_layers}")
        host = sizing.size(sum(map(stored_bytes, self.host_weights(plan))))
        card = sizing.size(self._bytes(self._on_card(plan)))
        return (
            f"{' and '.join(parts)} run on the CPU ({' '.join(flags)}): "
            f"{host} in main memory, and about {card} on the card"
        )

    def _on_card(self, plan: Offload) -> list[Node]:
        cut, experts = self.layers.cuts.get(plan.num_layers, 0), set(self.host_experts(plan))
        return [x for x, place in self.layers.places.items() if place >= cut and x not in experts]

    def _bytes(self, nodes: list[Node]) -> int:
        def on_card(weight: Weight) -> float:
            size = {"F32": 4, "F16": 2, "BF16": 2}.get(weight.dtype)
            return stored_bytes(weight) * (self._float_bytes / size if size else REPACKED_SIZE)

        return int(sum(map(on_card, {x for node in nodes for x in self._weights[node]})))

    def _cache_bytes(self, nodes: list[Node], num_tokens: int) -> int:
        options = self._options
        paged = (x for x in nodes if isinstance(x, Paged))
        cells = sum(x.page_cells * min(num_tokens, x.window or num_tokens) for x in paged)
        cell_bytes = self._float_bytes if options.kv_cache_dtype == "auto" else 1
        return options.kv_cache_memory_bytes or cells * cell_bytes // PAGE_TOKENS

    @property
    def _float_bytes(self) -> int:
        dtype, is_stand_in = self._options.dtype, self._options.device == "cpu"
        return 4 if dtype in ("float32", "float") or (dtype == "auto" and is_stand_in) else 2


def report_unused(options: EngineOptions, plan: Offload) -> None:
    """Warns of the options that only a split would have used."""
    if (options.cpu_moe or options.n_cpu_moe) and not plan.num_expert_layers:
        flag = "--cpu-moe" if options.cpu_moe else "--n-cpu-moe"
        logger.warning("%s has no effect: those layers have no experts", flag)
    given = {
        "--threads": options.threads and options.device != "cpu",
        "--instruction-set": options.instruction_set != "auto",
        "--load-format mmap": options.load_format == "mmap",
    }
    for flag in (flag for flag, is_given in given.items() if is_given and not any(plan)):
        logger.warning("%s has no effect: all of the model is on the card", flag)
