from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sapwood.backends.cpu.stubs.attention import *
from sapwood.backends.cpu.stubs.experts import *
from sapwood.backends.cpu.stubs.ngrams import *
from sapwood.backends.cpu.stubs.products import *
from sapwood.backends.cpu.stubs.recurrent import *
from sapwood.backends.cpu.stubs.rope import *
from sapwood.backends.cpu.stubs.rows import *
from sapwood.backends.cpu.stubs.sparse import *
from sapwood.backends.cpu.stubs.streams import *
from sapwood.core.batch import Chunk, SampleSpec
from sapwood.core.weight import Floats

PAGE_TOKENS: int
MAX_PENDING: int
PANEL_ROWS: int

_SampledToken = tuple[int, float, int, list[tuple[int, float]]]

def instruction_sets() -> list[str]:
    """The instruction sets that this processor can run, fastest first."""

class Device:
    instruction_set: str
    def __init__(
        self,
        instruction_set: str,
        num_threads: int,
        /,
        nodes: Sequence[tuple[int, list[int], int]] = (),
    ) -> None:
        """Each of the NUMA `nodes` is its number, its processors, and how many threads it runs."""
    def start_timing(self) -> None:
        """From now on, the calling thread does all of the work itself."""
    def end_timing(self) -> list[list[float]]:
        """The seconds of each item, for each phase that threads would have shared."""
    def panel_items(
        self, num_tiles: int, num_panels: list[int], /
    ) -> list[tuple[int, int, int, int]]:
        """A product's items in order: the tile, the matrix, the panel and the node's index."""
    def end_arena(self) -> None:
        """Later weights share no mapping with earlier ones, so each are freed by themselves."""
    def sample(
        self, logits: NDArray[np.float32], samples: Sequence[SampleSpec], /
    ) -> list[_SampledToken]: ...

class Program(
    RowOps,
    ProductOps,
    ExpertOps,
    RopeOps,
    AttentionOps,
    RecurrentOps,
    NgramOps,
    SparseOps,
    StreamOps,
):
    def __init__(self, device: Device, int8_cache: bool, is_encoder: bool, /) -> None: ...
    def input_embeddings(self, width: int, otherwise: int, /) -> int: ...
    def hidden_states(self, x: int, /) -> None: ...
    def split(self, x: int, widths: Sequence[int], /) -> list[int]: ...
    def output_rows(self, x: int, /) -> int: ...
    def finish(self, result: int, /) -> None: ...
    def page_bytes(self) -> int: ...
    def state_pages(self) -> int:
        """How many pages hold one recurrent state. Known after `finish`."""
    def allocate_pages(self, num_pages: int, /) -> None: ...
    def copy_page(self, source: int, target: int, /) -> None: ...
    def move_kv(
        self,
        frequencies: Sequence[Sequence[float]],
        source: Sequence[int],
        source_start: int,
        target: Sequence[int],
        target_start: int,
        count: int,
        /,
    ) -> None: ...
    def read_page(self, page_id: int, /) -> bytes: ...
    def write_page(self, page_id: int, data: bytes | memoryview, /) -> None: ...
    def set_adapter(self, slot: int, adapter: Adapter, /) -> None: ...
    def read_hidden_states(self) -> Floats: ...
    def forward(self, batch: Sequence[Chunk], /) -> Floats:
        """The result's rows in FP32, one for each sample, without sampling."""
    def step(self, batch: Sequence[Chunk], /) -> list[_SampledToken]: ...
