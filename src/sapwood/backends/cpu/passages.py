"""Whether a model's cached keys can be moved to other positions, and by what rotation."""

from sapwood.core.graph import Graph
from sapwood.core.ops.attention import Attention
from sapwood.core.ops.rope import Rotate
from sapwood.core.ops.rows import Embed
from sapwood.core.state import StateLayout


def join_refusal(graph: Graph, layout: StateLayout) -> str | None:
    """Why passages that were computed apart cannot be joined, if they cannot."""
    if layout.windows or layout.state_pages:
        return "this model is a hybrid, with sliding-window or recurrent layers"
    for node in graph.nodes:
        if node.keeps_state and not (isinstance(node, Attention) and len(node.inputs) == 3):
            return "this model has latent or sparse attention"
        if (isinstance(node, Embed) and node.by_position) or (
            isinstance(node, Rotate) and not isinstance(graph.only_user(node), Attention)
        ):
            return "this model's keys cannot be rotated to another position"
    return None


def key_frequencies(graph: Graph) -> list[tuple[float, ...]]:
    """RoPE's frequencies for the keys of each attention layer. They are zeros if it has no RoPE."""
    return [
        keys.rope.inverse_frequencies
        if isinstance(keys := node.inputs[1], Rotate)
        else (0.0,) * (node.spec.head_dim // 2)
        for node in graph.nodes
        if isinstance(node, Attention)
    ]
