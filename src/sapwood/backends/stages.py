"""Cuts a model between its layers, into stages that run in different places.

A stage is a model in its own right, so any backend can open one. All that the later layers need of
the earlier ones crosses a cut as one row for each token:

    input embeddings -> split -> the stage's layers -> concatenate -> hidden states

The first stage begins as the model does, and the last ends as it does.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from itertools import accumulate, cycle, pairwise

from sapwood.backends.state_groups import FULL_GROUP, StateGroups, assign_groups
from sapwood.core.errors import LoadError
from sapwood.core.graph import Graph, Node
from sapwood.core.ops import Model, Ops, trace
from sapwood.core.ops.attention import SharedAttention
from sapwood.core.ops.ngrams import EmbedNgrams
from sapwood.core.ops.rows import Add, Embed, RmsNorm
from sapwood.core.ops.sparse import CachedRows, Selection
from sapwood.core.state import PAGE_TOKENS, Paged
from sapwood.core.weight import Weight

_LAYER_NAME = re.compile(r"(?:^|\.)(?:layers?|blk|h)\.(\d+)\.")


def weights_of(value: object) -> Iterator[Weight]:
    """The weights in a node's own fields, or in a part of those."""
    if isinstance(value, Weight):
        yield value
    elif is_dataclass(value):
        for part in (getattr(value, x.name) for x in fields(value) if x.repr):
            yield from () if isinstance(part, Node) else weights_of(part)
    elif isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
        for part in value:
            yield from weights_of(part)


def layer_of(node: Node) -> int | None:
    """A graph has no layers, so this is the number in the name of a node's weights."""
    first = next(weights_of(node), None)
    return int(found[1]) if first and (found := _LAYER_NAME.search(first.name)) else None


def stored_bytes(weight: Weight) -> int:
    num_rows = weight.shape[0] if len(weight.shape) == 2 else len(weight.data)
    return int(num_rows * weight.data.shape[1])


@dataclass
class Stage:
    """A `Model` of some neighbouring layers."""

    whole: Model
    graph: Graph
    layers: range
    groups: StateGroups  # Every stage has the same groups, and some of the layers of each.
    embedding_type: str | None  # The whole model's, which chooses the type of the activations.
    input_width: int  # Of the rows that cross its cuts. 0 at an end of the model.
    output_width: int

    def __post_init__(self) -> None:
        whole = self.whole
        self.overflows_float16, self.is_encoder = whole.overflows_float16, whole.is_encoder
        self.vocab_size, self.context_length = whole.vocab_size, whole.context_length

    @property
    def weight_bytes(self) -> int:
        return sum(map(stored_bytes, self._weights))

    @property
    def converted_bytes(self) -> int:
        return sum(stored_bytes(x) for x in self._weights if x.compute)

    def forward(self, ops: Ops) -> Node:
        ops.nodes += self.graph.nodes
        return self.graph.result

    @cached_property
    def _weights(self) -> set[Weight]:
        return {weight for node in self.graph.nodes for weight in weights_of(node)}


def groups_of(model: Model, graph: Graph, window_groups: bool) -> StateGroups:
    """The state groups of a model's graph, or of a stage's."""
    if not window_groups:
        return StateGroups()
    return model.groups if isinstance(model, Stage) else assign_groups(graph, model.context_length)


def embedding_type(model: Model, graph: Graph) -> str | None:
    if isinstance(model, Stage):
        return model.embedding_type
    return next((node.table.dtype for node in graph.of_type(Embed)), None)


class Layers:
    """A graph's layers, and the places between them at which it can be cut."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.numbers = {x: n for x in graph.nodes if (n := layer_of(x)) is not None}
        self.count = 1 + max(self.numbers.values(), default=0)
        # Only tokens' rows cross a cut, so a node of output rows is always in the last stage.
        end = len(graph.nodes)
        self.places = {x: end if x.is_per_output else i for i, x in enumerate(graph.nodes)}
        ties = [(self.places[x], self.places[y]) for x, y in _ties(graph)]
        last_cut = min((n for x, n in self.numbers.items() if x.is_per_output), default=self.count)
        self.cuts: dict[int, int] = {}  # For a layer, the place of a stage that begins with it.
        reached = 0
        for place, node in enumerate(graph.nodes):
            if (number := self.numbers.get(node, 0)) > reached:
                # A backend fuses a sum with its norm, and the bits must not depend on the cuts.
                reached, cut = number, place + isinstance(node, RmsNorm)
                if number <= last_cut and not any(x < cut <= y for x, y in ties):
                    self.cuts[number] = cut

    def balanced(self, num_stages: int) -> list[int]:
        """The first layers of all stages but the first, such that each reads about as much."""
        if num_stages > len(self.cuts) + 1:
            is_tied = len(self.cuts) + 1 < self.count
            raise LoadError(
                f"--pipeline-parallel-size {num_stages} cannot split {self.count} layers"
                f"{', of which some share their state' * is_tied}; the most that works is "
                f"{len(self.cuts) + 1}"
            )
        sizes = [0] * (len(self.graph.nodes) + 1)
        for node, place in self.places.items():
            if not isinstance(node, Embed | EmbedNgrams):  # A step reads a few rows of these.
                sizes[place] += sum(map(stored_bytes, weights_of(node)))
        before, chosen, left = [0, *accumulate(sizes)], list[int](), list(self.cuts)
        for num_later in range(num_stages - 1, 0, -1):
            start = before[self.cuts[chosen[-1]]] if chosen else 0
            goal = start + (before[-1] - start) / (num_later + 1)
            candidates = left[: len(left) - num_later + 1]
            chosen.append(min((abs(before[self.cuts[x]] - goal), x) for x in candidates)[1])
            left = left[left.index(chosen[-1]) + 1 :]
        return chosen


def _ties(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Pairs of nodes that must be in one stage."""
    for node in graph.nodes:
        if isinstance(node, SharedAttention):
            yield node.source, node
        for source in node.inputs:
            is_fused = isinstance(source, Add) and isinstance(node, RmsNorm)
            if is_fused or isinstance(source, CachedRows | Selection):
                yield source, node


def pipeline_stages(model: Model, num_stages: int) -> Sequence[Model]:
    if num_stages == 1:
        return [model]
    layers = Layers(trace(model))
    return cut_stages(model, layers, layers.balanced(num_stages))


def cut_stages(model: Model, layers: Layers, first_layers: Sequence[int]) -> list[Stage]:
    """The stages take over the nodes of `layers.graph`, which is of no further use."""
    graph, places = layers.graph, layers.places
    groups, stored = (
        _dealt(assign_groups(graph, model.context_length)),
        embedding_type(model, graph),
    )
    edges = [0, *(layers.cuts[x] for x in first_layers), len(graph.nodes) + 1]
    last_use = {
        x: max(map(places.__getitem__, users), default=0) for x, users in graph.users.items()
    }
    crossing = [[x for x in graph.nodes if places[x] < edge <= last_use[x]] for edge in edges]
    stages = []
    for index, numbers in enumerate(pairwise([0, *first_layers, layers.count])):
        (start, end), (given, passed) = edges[index : index + 2], crossing[index : index + 2]
        ops, own = Ops(), [x for x in graph.nodes if start <= places[x] < end]
        stand_ins = dict(zip(given, _receive(ops, given), strict=True))
        for node in own:
            node.inputs = tuple(stand_ins.get(x, x) for x in node.inputs)
        ops.nodes += own
        _pad_pages(ops, graph, groups)
        result = _pass_on(ops, [stand_ins.get(x, x) for x in passed]) if passed else graph.result
        widths = (sum(x.width for x in nodes) for nodes in (given, passed))
        own_graph = Graph(ops.nodes, result)
        stages.append(Stage(model, own_graph, range(*numbers), groups, stored, *widths))
    return stages


def _receive(ops: Ops, nodes: Sequence[Node]) -> list[Node]:
    if not nodes:
        return []
    widths = [node.width for node in nodes]
    # A part is a view with gaps between its rows, which could change the kernels that read it.
    return [ops.scale(x, 1) for x in ops.split(ops.input_embeddings(sum(widths)), *widths)]


def _pass_on(ops: Ops, nodes: Sequence[Node]) -> Node:
    """Returns a result, which only a backend's checks of itself read."""
    ops.hidden_states(rows := ops.concatenate(*nodes))
    return ops.output_rows(rows)


def _dealt(groups: StateGroups) -> StateGroups:
    """Deals layers to their window's groups in turn, so that any stage fills its pages evenly."""
    numbered = list(enumerate(groups.windows, 1))
    turns = {size: cycle([i for i, x in numbered if x == size]) for size in groups.windows}
    dealt = {x: next(turns[x.window or 0]) for x in groups.window_layers}
    return StateGroups(groups.windows, dealt)


def _pad_pages(ops: Ops, whole: Graph, groups: StateGroups) -> None:
    """Gives pages a size in a stage that has recurrent layers and no others.

    A state takes as many pages on every stage as it does on any. Were this stage's pages tiny, that
    would be thousands.
    """

    def count_recurrent(nodes: Sequence[Node]) -> int:
        return sum(x.keeps_state and not isinstance(x, Paged) for x in nodes)

    if any(isinstance(x, Paged) for x in ops.nodes) or not (count := count_recurrent(ops.nodes)):
        return
    paged = (x for x in whole.nodes if isinstance(x, Paged))
    cells = sum(x.page_cells for x in paged if groups.group(x) == FULL_GROUP)
    width = -(-cells * count // (count_recurrent(whole.nodes) * PAGE_TOKENS * 32)) * 32
    if width:
        rows = ops.take_columns(ops.nodes[0], [0] * width)
        ops.nodes.append(CachedRows((rows,), width, 32))
