"""The sampler's tables on the device, and which of its programs a block of logits goes through."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array

from sapwood.backends.jax import sampling
from sapwood.backends.jax.target import NOWHERE, PIECE_ENTRIES, Target, in_pieces, set_rows, zeros
from sapwood.backends.packing import Ints
from sapwood.backends.sample_packing import (
    ADJUSTMENT_WORDS,
    PARAMETERS,
    SAMPLE_WORDS,
    SamplePacker,
    SamplerSizes,
    read_results,
)
from sapwood.core.batch import MAX_SCORED_TOKENS, Filters, SampledToken, SampleSpec


class Sampler:
    """Samples on the device. Only the function that `sample` returns waits for it."""

    def __init__(self, target: Target, sizes: SamplerSizes, block_rows: int) -> None:
        self._sizes, self._rows, self._packer = sizes, block_rows, SamplePacker(sizes)
        self._parameters = np.zeros((sizes.max_samples, len(PARAMETERS)), np.float32)
        ints, compile = target.abstract, target.compile
        masks, counts = ints(*sizes.mask_shape), ints(sizes.max_adjusted, sizes.vocab_size)
        self._masks, self._counts = zeros(masks), zeros(counts)

        def floats(*shape: int) -> Any:
            return target.abstract(*shape, dtype=np.float32)

        rows, cells, logits = (
            ints(block_rows),
            ints(PIECE_ENTRIES, 2),
            floats(block_rows, counts.shape[1]),
        )
        self._set_masks = compile(set_rows, masks, rows, ints(block_rows, masks.shape[1]), donate=0)
        self._clear_counts = compile(sampling.clear_rows, counts, rows, donate=0)
        self._add_counts = compile(sampling.add_at, counts, cells, ints(PIECE_ENTRIES), donate=0)
        self._add = compile(sampling.add_at, logits, cells, floats(PIECE_ENTRIES))
        parameters = floats(block_rows, len(PARAMETERS))
        records = ints(block_rows, ADJUSTMENT_WORDS), ints(block_rows, MAX_SCORED_TOKENS)
        self._adjust = compile(sampling.adjust, logits, masks, counts, parameters, *records)
        self._filter = compile(
            sampling.apply_filters, logits, floats(block_rows, len(Filters._fields))
        )
        samples, last_tokens = ints(block_rows, SAMPLE_WORDS), ints(sizes.max_samples)
        self._choose = compile(
            sampling.choose, logits, logits, samples, parameters, last_tokens, ints()
        )

    def sample(
        self, blocks: Sequence[Array], specs: Sequence[SampleSpec], last_tokens: Array
    ) -> tuple[Callable[[], list[SampledToken]], Array]:
        """Returns a way to wait for the results, and `last_tokens` with their ids."""
        try:
            sections = self._send(specs)
        except BaseException:
            self._packer = SamplePacker(self._sizes)  # The device may not have had the changes.
            raise
        samples, adjustments, drafted, bias_at, bias, dry_at, dry, filtered, filters = sections
        samples = self._in_blocks(samples.reshape(-1, SAMPLE_WORDS), (0, 0, -1, 0, 0))
        adjustments = self._in_blocks(adjustments.reshape(-1, ADJUSTMENT_WORDS), -1)
        results = []
        for index, (logits, own) in enumerate(zip(blocks, samples, strict=False)):
            first, parameters = index * self._rows, self._parameters[own[:, 0]]
            adjusted = self._added(logits, first, bias_at, bias)
            if len(adjustments) and ((records := adjustments[index]) >= 0).any():
                drafts = np.full((self._rows, MAX_SCORED_TOKENS), NOWHERE, np.int32)
                for draft, (start, end) in zip(drafts, records[:, 3:].tolist(), strict=True):
                    draft[: end - start] = drafted[start:end]
                tables = self._masks, self._counts
                adjusted = self._adjust(adjusted, *tables, parameters, records, drafts)
            adjusted = self._added(adjusted, first, dry_at, dry)
            if (is_own := filtered // self._rows == index).any():
                settings = np.array([Filters()] * self._rows, np.float32)
                given = filters.view(np.float32).reshape(len(filtered), -1)
                settings[filtered[is_own] - first] = given[is_own]
                adjusted = self._filter(adjusted, settings)
            rest = own, parameters, last_tokens, np.int32(first)
            result, last_tokens = self._choose(logits, adjusted, *rest)
            result.copy_to_host_async()
            results.append(result)
        counts = [min(x.num_logprobs, self._sizes.vocab_size) for x in specs]

        def wait() -> list[SampledToken]:
            if not results:  # There is still a wait, which keeps the engine from running far ahead.
                blocks[0].block_until_ready()
                return []
            return read_results(np.concatenate(results)[: len(counts)], counts)

        return wait, last_tokens

    def _send(self, specs: Sequence[SampleSpec]) -> list[Ints]:
        """Brings the tables up to date, and returns the sections that are for this step alone."""
        packed = self._packer.pack(specs)
        views = packed.sections.views(packed.sections.words)
        parameter_rows, parameters, mask_rows, cleared, additions = views[2:7]
        self._parameters[parameter_rows] = parameters.view(np.float32).reshape(-1, len(PARAMETERS))
        for piece in in_pieces(self._rows, mask_rows, packed.masks):
            self._masks = self._set_masks(self._masks, *piece)
        for piece in in_pieces(self._rows, cleared):
            self._counts = self._clear_counts(self._counts, *piece)
        additions = additions.reshape(-1, 3)
        for piece in in_pieces(PIECE_ENTRIES, additions[:, :2], additions[:, 2]):
            self._counts = self._add_counts(self._counts, *piece)
        return views[:2] + views[7:]

    def _added(self, logits: Array, first_row: int, indices: Ints, bits: Ints) -> Array:
        """`indices` are in the whole step's flattened logits."""
        if len(indices):
            cells = np.stack(np.divmod(indices, self._sizes.vocab_size), 1)
            cells[:, 0] -= first_row
            is_own = (cells[:, 0] >= 0) & (cells[:, 0] < self._rows)
            for piece in in_pieces(PIECE_ENTRIES, cells[is_own], bits.view(np.float32)[is_own]):
                logits = self._add(logits, *piece)
        return logits

    def _in_blocks(self, records: Ints, padding: int | tuple[int, ...]) -> Ints:
        spare = np.full((-len(records) % self._rows, records.shape[1]), padding, np.int32)
        return np.concatenate([records, spare]).reshape(-1, self._rows, records.shape[1])
