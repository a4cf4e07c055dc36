"""A graph as one function of a padded batch, which XLA compiles for each bucket of shapes."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from sapwood.backends import sizing
from sapwood.backends.jax.lowering import OPS, Builder, Group, Step
from sapwood.backends.jax.matrices import block_size
from sapwood.backends.jax.pages import Pages
from sapwood.backends.jax.target import AXIS, LANES, Target, pad_to, round_up
from sapwood.backends.packing import CHUNK_WORDS, ROPE_AXES, TILE_WORDS, PackedWords, pack_batch
from sapwood.backends.sharding import plan_shards
from sapwood.backends.state_groups import StateGroups, assign_groups
from sapwood.backends.tables import ResidentTables
from sapwood.core.batch import MAX_SCORED_TOKENS, MAX_SPAN_TOKENS, Chunk
from sapwood.core.graph import Node
from sapwood.core.ops import Model, trace
from sapwood.core.ops.attention import Attention
from sapwood.core.ops.rows import HiddenStates, InputEmbeddings
from sapwood.core.options import EngineOptions
from sapwood.core.state import PAGE_TOKENS

TPU_STEP_TOKENS = 2048
BUCKET_TOKENS = (16, 64, 256, *(512 << i for i in range(12)))
TPU_BLOCK_ROWS, CPU_BLOCK_ROWS = 32, 8  # Logits leave a step in blocks, for one sampler to take.
POOL_AXES = None, None, AXIS


@dataclass
class Loaded:
    arrays: Any


# A device's models share a matrix, such as a draft head's embeddings, for as long as any is open.
LoadedParameters = WeakValueDictionary[Hashable, Loaded]


class Bucket(NamedTuple):
    """The sizes that a batch is padded to."""

    num_tokens: int
    num_outputs: int


class Program:
    """A model lowered for a target. Until `load`, no matrix is read and no device is used."""

    def __init__(
        self, model: Model, options: EngineOptions, target: Target, window_groups: bool
    ) -> None:
        self.graph = graph = trace(model)
        OPS.check(graph)
        self.target, shards = target, plan_shards(graph, target.size, block_size)
        groups = assign_groups(graph, model.context_length) if window_groups else StateGroups()
        num_kv_heads = {
            node: max(len(x.held(node.inputs[1])) for x in shards) // node.spec.head_dim
            for node in graph.of_type(Attention)
        }
        self.pages = Pages(target, num_kv_heads, groups, model.is_encoder)
        builder = Builder(graph, shards, target, self.pages)
        self._computes = {node: OPS.lower(builder, node) for node in graph.nodes}
        self._parameters, self._gathers = builder.parameters, graph.result in shards[0].columns
        self.hidden_states = next(iter(graph.of_type(HiddenStates)), None)
        self._given = graph.of_type(InputEmbeddings)

        usual = TPU_STEP_TOKENS if target.is_tpu else sizing.CPU_STEP_TOKENS
        self.step_tokens = most = options.max_num_batched_tokens or usual
        self.max_sequences = min(options.max_num_seqs, most)
        self._context_length = options.max_model_len or model.context_length
        self.block_rows = TPU_BLOCK_ROWS if target.is_tpu else CPU_BLOCK_ROWS
        max_outputs = most if model.is_encoder else self.max_sequences + MAX_SCORED_TOKENS
        sizes = [(x, min(x, max_outputs)) for x in (*BUCKET_TOKENS, most) if x <= most]
        if not model.is_encoder and any(x.inputs for x in self._given):  # It takes images.
            sizes.append((most + MAX_SPAN_TOKENS, min(most, max_outputs) + MAX_SPAN_TOKENS))
        padded = ((round_up(x, 16), round_up(y, self.block_rows)) for x, y in sizes)
        self.buckets = sorted({Bucket(*x) for x in padded})

    @property
    def rank_weight_bytes(self) -> int:
        leaves = jax.tree.leaves([x.shapes for x in self._parameters.values()])
        return int(sum(x.size * x.dtype.itemsize for x in leaves))

    def load(self, shared: LoadedParameters) -> list[Loaded]:
        """Puts each rank's part of every parameter on its device, one parameter at a time."""
        devices, sharding, loaded = self.target.devices, self.target.sharding(AXIS), []

        def join(*parts: Array) -> Array:
            shape = len(parts) * len(parts[0]), *parts[0].shape[1:]
            return jax.make_array_from_single_device_arrays(shape, sharding, list(parts))

        for key, parameter in self._parameters.items():
            if (own := shared.get(key)) is None:
                parts = [jax.device_put(parameter.load(i), x) for i, x in enumerate(devices)]
                own = shared[key] = Loaded(jax.tree.map(join, *jax.block_until_ready(parts)))  # type: ignore[no-untyped-call]
            loaded.append(own)
        return loaded

    def table_pages(self, num_pages: int) -> int:
        """An encoder's caller may list every page for one sequence."""
        context_pages = num_pages if self.pages.is_encoder else self._context_length // PAGE_TOKENS
        return round_up(min(num_pages, context_pages + 1), LANES)

    def new_tables(self, num_pages: int) -> ResidentTables:
        """The spare rows are for an encoder's passages, and for a step's snapshots."""
        layout = self.pages.state_layout
        num_rows = self.max_sequences + self.step_tokens // PAGE_TOKENS + 16
        sizes = 1 + len(layout.windows), self.table_pages(num_pages), layout.state_pages
        return ResidentTables(num_rows, *sizes)

    def pack(
        self, batch: list[Chunk], bucket: Bucket, tables: ResidentTables | None
    ) -> PackedWords:
        """With a tile for each chunk. Only the last section's length depends on the batch."""
        size, layout = bucket.num_tokens, self.pages.state_layout
        return pack_batch(batch, size, size, layout=layout, resident=tables)

    def abstract_pool(self, num_pages: int) -> Any:
        (slots, lanes), num_units = self.pages.unit_shape, num_pages * self.pages.page_units
        shape = num_units, PAGE_TOKENS, self.target.size * slots, lanes
        return self.target.abstract(*shape, dtype=self.pages.dtype, axes=POOL_AXES)

    def abstract_tables(self, num_pages: int) -> Any:
        """A read of a whole table's width may begin anywhere in the last table."""
        num_words = self.new_tables(num_pages).num_words
        return self.target.abstract(num_words + self.table_pages(num_pages))

    def abstract_embeddings(self, bucket: Bucket) -> tuple[Any, Any] | None:
        if not self._given:
            return None
        rows = self.target.abstract(bucket.num_tokens, self._given[0].width, dtype=np.float32)
        return self.target.abstract(bucket.num_tokens, dtype=np.bool_), rows

    def trace(self, bucket: Bucket, num_pages: int) -> jax.stages.Traced:
        """A step takes the arguments below, and gives the pool, the logits and hidden states."""
        target, windows = self.target, [[0]] * len(self.pages.state_layout.windows)
        packed = self.pack([Chunk([0], 0, [0], window_page_ids=windows)], bucket, None)

        def of_all_ranks(x: Any) -> Any:
            shape = target.size * x.shape[0], *x.shape[1:]
            return target.abstract(*shape, dtype=x.dtype, axes=(AXIS,))

        arguments = (
            self.abstract_pool(num_pages),
            jax.tree.map(of_all_ranks, [x.shapes for x in self._parameters.values()]),
            self.abstract_tables(num_pages),
            target.abstract(len(packed.split_last(packed.words)[0])),
            target.abstract(self.buckets[-1].num_outputs),  # The tokens that were last sampled.
            self.abstract_embeddings(bucket),
        )
        pool, split, whole = (target.sharding(*x).spec for x in (POOL_AXES, [AXIS], []))
        step = jax.shard_map(
            partial(self._step, bucket, packed, self.table_pages(num_pages)),
            mesh=target.mesh,
            in_specs=(pool, split, whole, whole, whole, whole),
            out_specs=(pool, whole, whole),
            check_vma=False,
        )
        # By default a TPU rounds the FP32 inputs of a product to BF16.
        with jax.default_matmul_precision("highest" if target.dtype == np.float32 else None):
            return jax.jit(step, donate_argnums=0).trace(*arguments)

    def _step(
        self,
        bucket: Bucket,
        packed: PackedWords,
        table_pages: int,
        pool: Array,
        parameters: list[Any],
        tables: Array,
        words: Array,
        last_tokens: Array,
        embeddings: tuple[Array, Array] | None,
    ) -> tuple[Array, list[Array], Array | None]:
        views = packed.views(words)[:-1]
        token_ids, positions, slots, output_rows, tiles, _, reaches = views[:7]
        groups = [(slots, tiles), *zip(views[13::3], views[14::3], strict=True)]
        step = Step(
            dict(zip(self._parameters.values(), parameters, strict=True)),
            *(pool, tables, self.max_sequences, table_pages),
            token_ids=jnp.where(token_ids < 0, last_tokens[-1 - token_ids], token_ids),
            positions=positions,
            rope_positions=views[11].reshape(-1, ROPE_AXES),
            reaches=reaches,
            output_rows=output_rows[: bucket.num_outputs],
            groups=[Group(x, y.reshape(-1, TILE_WORDS)) for x, y in groups],
            chunks=views[10].reshape(-1, CHUNK_WORDS),
            input_embeddings=embeddings,
        )
        values: dict[Node, Any] = {}
        for node, compute in self._computes.items():
            values[node] = compute(step, *(values[x] for x in node.inputs))
        result = values[self.graph.result][: bucket.num_outputs]
        if self._gathers:
            result = lax.all_gather(result, AXIS, axis=1, tiled=True)[:, : self.graph.result.width]
        num_blocks = 1 if self.pages.is_encoder else bucket.num_outputs // self.block_rows
        blocks = jnp.split(pad_to(result, bucket.num_outputs), num_blocks)
        return step.pool, blocks, values[self.hidden_states] if self.hidden_states else None
