"""The image processors of towers that take squares of one size."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from PIL import Image

from sapwood.images.layouts import MAX_EDGE, ImageLayout, Settings, Size


class SquareLayout(ImageLayout):
    """Resizes each tile to the tower's one size, so every tile has the same number of tokens."""

    def read_limits(self, stored: Settings, asked: Settings) -> None:
        side = self._tile_size // self._token_size
        self._tile_grid, self.max_tokens = (side, side), side**2
        self._fill = self.filler * self.max_tokens

    def _square(self, image: Image.Image) -> Image.Image:
        return image.resize((self._tile_size, self._tile_size), self._filter)


class Gemma3Layout(SquareLayout):
    """Squeezes the whole image into one tile."""

    marker = "<start_of_image>"
    fillers = ("<image_soft_token>", "<pad>")  # Some GGUF files end their vocabulary before it.
    defaults: ClassVar = {"resample": Image.Resampling.BILINEAR}

    def grids(self, size: Size) -> list[Size]:
        return [self._tile_grid]

    def text(self, size: Size) -> str:
        return f"\n\n{self.marker}{self._fill}<end_of_image>\n\n"

    def cut(self, image: Image.Image) -> Iterator[Image.Image]:
        yield self._square(image)


class Idefics3Layout(SquareLayout):
    """Cuts a grid of tiles if the image needs several, then adds the whole as one."""

    marker, fillers = "<image>", ("<image>",)
    defaults: ClassVar = {"resample": Image.Resampling.LANCZOS}
    EDGE = "<fake_token_around_image>"

    def grids(self, size: Size) -> list[Size]:
        columns, rows = self._count_tiles(self._scaled(size))
        return [self._tile_grid] * (rows * columns + (rows * columns > 1))

    def text(self, size: Size) -> str:
        columns, rows = self._count_tiles(self._scaled(size))
        whole = f"{self.EDGE}<global-img>{self._fill}{self.EDGE}"
        if rows * columns == 1:
            return whole
        lines = (
            "".join(f"{self.EDGE}<row_{y + 1}_col_{x + 1}>{self._fill}" for x in range(columns))
            for y in range(rows)
        )
        return "\n".join([*lines, "", whole])

    def cut(self, image: Image.Image) -> Iterator[Image.Image]:
        image, side = image.resize(self._scaled(image.size), self._filter), self._tile_size
        columns, rows = self._count_tiles(image.size)
        if rows * columns > 1:
            image = image.resize((columns * side, rows * side), self._filter)
            for y, x in np.ndindex(rows, columns):
                yield image.crop((x * side, y * side, (x + 1) * side, (y + 1) * side))
        yield self._square(image)

    def _scaled(self, size: Size) -> Size:
        edge = self._settings.get("size", {"longest_edge": 4 * self._tile_size})["longest_edge"]
        if type(edge) is not int or not 0 < edge <= MAX_EDGE:
            raise ValueError(f"longest_edge must be from 1 to {MAX_EDGE}")
        short = _other_side(size, edge)
        return _oriented(size, edge, max(1, short + short % 2))

    def _count_tiles(self, size: Size) -> Size:
        if self._settings.get("do_image_splitting") is False:
            return 1, 1
        side = self._tile_size
        along = -(-max(size) // side)
        return _oriented(size, along, max(1, -(-_other_side(size, along * side) // side)))


def _other_side(size: Size, longer: int) -> int:
    """Scales the shorter side, rounding just as the models' own processor does."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


def _oriented(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
