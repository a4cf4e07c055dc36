"""Tensor parallelism: which columns of each tensor, and which part of each weight, a rank holds.

A split starts at a `Headwise` node or at the logits. It spreads through `Columnwise` nodes, back
to the products that make its columns and on to the products that consume them:

    x -> rows of products -> columnwise -> heads -> columnwise -> columns of a product -> sum

A columnwise node may change the width of a head, as a product for each head does.
Shards may be uneven, and never cut a block of quantised weights.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sapwood.core.errors import LoadError
from sapwood.core.graph import Columns, Columnwise, Graph, Heads, Headwise, MlpNode, Node
from sapwood.core.ops.experts import Experts
from sapwood.core.ops.products import Product
from sapwood.core.ops.rows import Embed, Split
from sapwood.core.weight import Weight

MAX_RANKS = 64

BlockSize = Callable[[Weight], int]  # How many columns of a weight a backend must keep together.


@dataclass
class Shards:
    """One rank's part of a model. Whatever is not listed, every rank holds whole."""

    columns: dict[Node, Columns] = field(default_factory=dict)  # Of a node's own tensor.
    # Of an embedding's table, or of an MLP's gate and up. The node's result is a partial sum.
    weight_rows: dict[Node, range] = field(default_factory=dict)
    weight_columns: dict[Node, range] = field(default_factory=dict)  # Likewise, of a product.
    experts: dict[Node, range] = field(default_factory=dict)  # Whole ones, in place of those rows.
    replicated: list[Node] = field(default_factory=list)  # Nodes at which a split could not start.

    def held(self, node: Node) -> Columns:
        return self.columns.get(node, range(node.width))


class _UnsplittableError(Exception):
    pass


def plan_shards(
    graph: Graph, size: int, block_size: BlockSize, by_expert: bool = False
) -> list[Shards]:
    """For each of `size` ranks. `by_expert` is expert parallelism."""
    try:
        return _plan(graph, size, block_size, by_expert)
    except _UnsplittableError as error:
        works = (n for n in range(1, MAX_RANKS + 1) if _works(graph, n, block_size, by_expert))
        sizes = ", ".join(map(str, works))
        raise LoadError(
            f"--tensor-parallel-size {size} cannot split {error}; the sizes that work are {sizes}"
        ) from None


def _works(graph: Graph, size: int, block_size: BlockSize, by_expert: bool) -> bool:
    try:
        _plan(graph, size, block_size, by_expert, spreads=False)
    except _UnsplittableError:
        return False
    return True


def _plan(
    graph: Graph, size: int, block_size: BlockSize, by_expert: bool, *, spreads: bool = True
) -> list[Shards]:
    """Unless it `spreads` the splits, it only finds out whether they can be made."""
    plans = [Shards() for _ in range(size)]
    for node in graph.nodes if size > 1 else ():
        for rank, plan in enumerate(plans):
            if isinstance(node, Embed) and not node.by_position:
                plan.weight_rows[node] = _vocabulary_share(node.table.shape[0], rank, size)
            elif isinstance(node, Experts) and by_expert:
                if len(node.mlps) < size:
                    raise _UnsplittableError(f"{len(node.mlps)} experts")
                plan.experts[node] = _share(len(node.mlps), rank, size)
            elif isinstance(node, MlpNode):
                plan.weight_rows[node] = _hidden_share(node.down, block_size(node.down), rank, size)

        consumers: list[Product]
        if node is graph.result:
            consumers, shares = [], [_vocabulary_share(node.width, i, size) for i in range(size)]
        elif isinstance(node, Headwise):
            consumers = _consumers(graph, node)
            shares = _head_shares(node, consumers, block_size, size)
        else:
            continue
        if spreads and not (shares and _split(graph, plans, node, consumers, shares)):
            for plan in plans:
                plan.replicated.append(node)
    return plans


def _consumers(graph: Graph, node: Node) -> list[Product]:
    """The products that a node's heads reach in order, or none if they reach anything else."""
    products: list[Product] = []
    for user in graph.users[node]:
        keeps_columns = isinstance(user, Columnwise) and not isinstance(user, Headwise | Split)
        if isinstance(user, Product):
            products.append(user)
        elif keeps_columns and (further := _consumers(graph, user)):
            products += further
        else:
            return []
    return products


def _split(
    graph: Graph, plans: list[Shards], start: Node, consumers: list[Product], shares: list[range]
) -> bool:
    """Gives each rank its share of the consumers' inputs, or of `start`, if all can have it."""
    regions = []
    for plan, share in zip(plans, shares, strict=True):
        wanted = {product.inputs[0]: share for product in consumers} or {start: share}
        region = _spread(graph, wanted, consumers)
        if region is None or any(x in plan.columns or x in plan.weight_columns for x in region):
            return False
        if any(isinstance(x, Headwise) and x is not start for x in region):
            return False
        regions.append(region)
    for plan, share, region in zip(plans, shares, regions, strict=True):
        plan.columns |= region
        plan.weight_columns |= dict.fromkeys(consumers, share)
    return True


def _spread(
    graph: Graph, wanted: dict[Node, range], consumers: Sequence[Product]
) -> dict[Node, Columns] | None:
    """The columns of each node that `wanted` needs. None if a node's users disagree about them."""
    # What each user needs of a node. The results of one `split` count as one user.
    needs: dict[Node, dict[Node, set[int]]] = {node: {} for node in wanted}
    for product in consumers:
        needs[product.inputs[0]][product] = set(wanted[product.inputs[0]])
    region: dict[Node, Columns] = {}
    for node in reversed(graph.nodes):
        if node not in needs:
            continue
        asked = list(needs[node].values()) or [set(wanted[node])]
        is_whole = all(len(columns) == node.width for columns in asked)
        if is_whole and not isinstance(node, Split):
            continue
        is_agreed = all(columns == asked[0] for columns in asked)
        if not is_agreed or not all(x in region or x in consumers for x in graph.users[node]):
            return None
        region[node] = _compact(sorted(asked[0]))
        if isinstance(node, Product):
            continue
        sources = node.input_columns(region[node]) if isinstance(node, Columnwise) else None
        if sources is None:
            return None
        user = node.siblings[0] if isinstance(node, Split) else node
        for source, columns in zip(node.inputs, sources, strict=True):
            needs.setdefault(source, {}).setdefault(user, set()).update(columns)
    return region


def _compact(columns: list[int]) -> Columns:
    run = range(columns[0], columns[-1] + 1)
    return run if len(run) == len(columns) else tuple(columns)


def _vocabulary_share(num_tokens: int, rank: int, size: int) -> range:
    """Equal but for the last, so that gathered logits need only their end cut off."""
    share = -(-num_tokens // size)
    if (size - 1) * share >= num_tokens:
        raise _UnsplittableError(f"a vocabulary of {num_tokens}")
    return range(rank * share, min(num_tokens, (rank + 1) * share))


def _hidden_share(down: Weight, block: int, rank: int, size: int) -> range:
    width, unit = down.shape[1], block
    if width % 64 == 0 and width >= 64 * size:
        unit = max(unit, 64)  # Tensor cores want aligned rows.
    if width // unit < size:
        raise _UnsplittableError(f"an MLP of width {width} in blocks of {unit}")
    return _scaled(_share(width // unit, rank, size), unit)


def _head_shares(
    node: Headwise, consumers: Sequence[Product], block_size: BlockSize, size: int
) -> list[range]:
    """Each rank's columns of the consumers' inputs. There are none unless those are whole heads."""
    num_heads, widths = node.width // node.heads.dim, {x.inputs[0].width for x in consumers}
    if len(widths) != 1 or min(widths) % num_heads:
        return []
    heads = node.heads._replace(dim=min(widths) // num_heads)
    block = math.lcm(*(block_size(product.layer.weight) for product in consumers))
    return [_head_share(heads, num_heads, block, rank, size) for rank in range(size)]


def _head_share(heads: Heads, num_heads: int, block: int, rank: int, size: int) -> range:
    """The columns of a rank's heads: whole groups of them, or part of one group."""
    dim, group_size = heads
    group_width, num_groups = dim * group_size, num_heads // group_size
    groups_per_unit = math.lcm(group_width, block) // group_width
    if size <= num_groups // groups_per_unit:
        groups = _scaled(_share(num_groups // groups_per_unit, rank, size), groups_per_unit)
        return _scaled(groups, group_width)

    unit = math.lcm(dim, block)
    if groups_per_unit > 1 or -(-size // num_groups) > group_width // unit:
        counts = f"{num_heads} query and {num_groups} KV heads"
        raise _UnsplittableError(counts + (f" in blocks of {block}" if block > 1 else ""))
    teams = [_share(size, group, num_groups) for group in range(num_groups)]
    group, team = next((i, team) for i, team in enumerate(teams) if rank in team)
    own = _scaled(_share(group_width // unit, rank - team.start, len(team)), unit)
    first = group * group_width
    return range(first + own.start, first + own.stop)


def _share(count: int, index: int, num_shares: int) -> range:
    return range(index * count // num_shares, (index + 1) * count // num_shares)


def _scaled(units: range, factor: int) -> range:
    return range(units.start * factor, units.stop * factor)
