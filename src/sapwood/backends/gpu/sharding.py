"""Which part of each weight a rank holds. Shards may be uneven, and never cut a block."""

import math
from dataclasses import dataclass, field

from sapwood.backends.gpu.matrix import ALL_FORMATS
from sapwood.backends.trace import (
    Attention,
    Embed,
    FeedForward,
    Node,
    Norm,
    OutputRows,
    Product,
)
from sapwood.core.errors import LoadError
from sapwood.core.weight import Weight

MAX_RANKS = 64


@dataclass
class Shards:
    """Whatever is not listed, every rank holds whole."""

    rows: dict[Node, range] = field(default_factory=dict)  # For an MLP, of gate and up.
    columns: dict[Node, range] = field(default_factory=dict)  # Its result is a partial sum.


class _UnsplittableError(Exception):
    pass


def plan_shards(nodes: list[Node], rank: int, size: int) -> Shards:
    try:
        return _plan(nodes, rank, size)
    except _UnsplittableError as error:
        sizes = ", ".join(str(n) for n in range(1, MAX_RANKS + 1) if _works(nodes, n))
        raise LoadError(
            f"--tensor-parallel-size {size} cannot split {error}; the sizes that work are {sizes}"
        ) from None


def _works(nodes: list[Node], size: int) -> bool:
    try:
        _plan(nodes, 0, size)
    except _UnsplittableError:
        return False
    return True


def _plan(nodes: list[Node], rank: int, size: int) -> Shards:
    """Whether this fails does not depend on the rank."""
    shards = Shards()
    if size == 1:
        return shards
    head = [node for node in nodes if isinstance(node, Product)][-1]
    for node in nodes:
        if isinstance(node, Embed) and not node.by_position:
            shards.rows[node] = vocabulary_share(node.table.shape[0], rank, size)
        elif node is head:
            shards.rows[node] = vocabulary_share(node.width, rank, size)
        elif isinstance(node, FeedForward):
            shards.rows[node] = _hidden_share(node.mlps[0].down.weight, rank, size)
        elif isinstance(node, Product) and (attention := _attention_before(node)):
            queries, keys = _head_share(attention, _block(node.layer.weight), rank, size)
            shards.columns[node] = queries
            for source, rows in zip(attention.inputs, (queries, keys, keys), strict=True):
                shards.rows[_product_before(source, attention.head_dim)] = rows
    return shards


def vocabulary_share(num_tokens: int, rank: int, size: int) -> range:
    """Equal but for the last, so that gathered logits need only their end cut off."""
    share = -(-num_tokens // size)
    if (size - 1) * share >= num_tokens:
        raise _UnsplittableError(f"a vocabulary of {num_tokens}")
    return range(rank * share, min(num_tokens, (rank + 1) * share))


def _hidden_share(down: Weight, rank: int, size: int) -> range:
    width, unit = down.shape[1], _block(down)
    if width % 64 == 0 and width >= 64 * size:
        unit = max(unit, 64)  # Tensor cores want aligned rows.
    if width // unit < size:
        raise _UnsplittableError(f"an MLP of width {width} in blocks of {unit}")
    return _scaled(_share(width // unit, rank, size), unit)


def _head_share(attention: Attention, block: int, rank: int, size: int) -> tuple[range, range]:
    """The columns of q, and of k and v. A rank has whole groups of heads, or part of one group."""
    dim, kv_width = attention.head_dim, attention.inputs[1].width
    num_groups, group_width = kv_width // dim, attention.width // kv_width * dim
    groups_per_unit = math.lcm(group_width, block) // group_width
    if size <= num_groups // groups_per_unit:
        groups = _scaled(_share(num_groups // groups_per_unit, rank, size), groups_per_unit)
        return _scaled(groups, group_width), _scaled(groups, dim)

    unit = math.lcm(dim, block)
    if groups_per_unit > 1 or -(-size // num_groups) > group_width // unit:
        heads = f"{attention.width // dim} query and {num_groups} KV heads"
        raise _UnsplittableError(heads + (f" in blocks of {block}" if block > 1 else ""))
    teams = [_share(size, group, num_groups) for group in range(num_groups)]
    group, team = next((i, team) for i, team in enumerate(teams) if rank in team)
    own = _scaled(_share(group_width // unit, rank - team.start, len(team)), unit)
    first = group * group_width
    return range(first + own.start, first + own.stop), range(group * dim, (group + 1) * dim)


def _attention_before(product: Product) -> Attention | None:
    node = product.inputs[0]
    node = node.inputs[0] if isinstance(node, OutputRows) else node
    return node if isinstance(node, Attention) else None


def _product_before(node: Node, head_dim: int) -> Product:
    if isinstance(node, Norm) and node.weight.shape == (head_dim,):
        node = node.inputs[0]
    if not isinstance(node, Product):
        raise _UnsplittableError("attention whose heads depend on each other")
    return node


def _block(weight: Weight) -> int:
    return ALL_FORMATS[weight.dtype].block if weight.dtype in ALL_FORMATS else 1


def _share(count: int, index: int, num_shares: int) -> range:
    return range(index * count // num_shares, (index + 1) * count // num_shares)


def _scaled(units: range, factor: int) -> range:
    return range(units.start * factor, units.stop * factor)
