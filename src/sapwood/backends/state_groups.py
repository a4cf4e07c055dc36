"""Assigns attention layers to the groups that each have a page table."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sapwood.core.graph import Graph
from sapwood.core.state import LayerPlace, Paged, UngroupedPage

FULL_GROUP = 0
# Where every layer has a window, one layer in this many is kept in the Full group all the same,
# since the prefix tree hangs on that group's pages.
LAYERS_PER_FULL_LAYER = 8


@dataclass(frozen=True)
class StateGroups:
    """Which page table each attention layer uses. By default, all use the Full group's."""

    windows: tuple[int, ...] = ()  # In tokens, for each group from 1 on.
    window_layers: dict[Paged, int] = field(default_factory=dict)  # The group of each.

    def group(self, layer: Paged) -> int:
        return self.window_layers.get(layer, FULL_GROUP)


def assign_groups(graph: Graph, context_length: int) -> StateGroups:
    """Packs the layers of each window size into groups whose pages are no larger than Full's.

    All pages are of one size, so a larger group would waste room in the pages that last longest.
    """
    layers = [node for node in graph.nodes if isinstance(node, Paged)]
    sliding = [x for x in layers if x.window and x.window < context_length]
    if len(sliding) == len(layers):
        del sliding[: max(1, round(len(layers) / LAYERS_PER_FULL_LAYER))]
    full_cells = sum(x.page_cells for x in layers if x not in sliding)
    page_cells = max([full_cells, *(x.page_cells for x in sliding)])
    windows: list[int] = []
    spare_cells: list[int] = []
    window_layers: dict[Paged, int] = {}
    for layer in sorted(sliding, key=lambda x: (x.window, -x.page_cells)):
        groups = enumerate(zip(windows, spare_cells, strict=True))
        fitting = (i for i, (n, spare) in groups if n == layer.window and spare >= layer.page_cells)
        if (index := next(fitting, len(windows))) == len(windows):
            windows.append(layer.window or 0)
            spare_cells.append(page_cells)
        spare_cells[index] -= layer.page_cells
        window_layers[layer] = index + 1
    return StateGroups(tuple(windows), window_layers)


def join_pages(parts: Sequence[tuple[int, UngroupedPage]]) -> UngroupedPage:
    """For a page that is several devices' pages end to end, given the bytes and layout of each."""
    layers, start, ungrouped_start = list[LayerPlace](), 0, 0
    for page_bytes, page in parts:
        layers += [
            LayerPlace(group, start + offset, ungrouped_start + ungrouped_offset, num_bytes)
            for group, offset, ungrouped_offset, num_bytes in page.layers
        ]
        start, ungrouped_start = start + page_bytes, ungrouped_start + page.num_bytes
    return UngroupedPage(ungrouped_start, tuple(layers))


def place_layers(layers: Sequence[tuple[int, int]], alignment: int = 1) -> UngroupedPage:
    """Lays out (group, bytes) pairs in order: in their groups' pages, and in one page of all."""
    places, ends, ungrouped_end = [], dict[int, int](), 0
    for group, num_bytes in layers:
        places.append(LayerPlace(group, ends.get(group, 0), ungrouped_end, num_bytes))
        padded = -(-num_bytes // alignment) * alignment
        ends[group], ungrouped_end = places[-1].offset + padded, ungrouped_end + padded
    return UngroupedPage(ungrouped_end, tuple(places))
