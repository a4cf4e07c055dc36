"""How each family of models cuts an image into square tiles, and writes it in a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from sapwood.core.errors import LoadError
from sapwood.core.weight import Floats

Size = tuple[int, int]  # Width, height.
MAX_EDGE = 4096


class Layout(ABC):
    """One family's image processor: how it tiles an image, and the tokens that it writes."""

    marker: str  # What a chat template writes for an image.
    filler: str  # The token that each of its rows replaces.
    default_filter: Image.Resampling

    def __init__(self, settings: Mapping[str, Any], side: int, tile_tokens: int) -> None:
        self._settings, self._side, self._fill = settings, side, self.filler * tile_tokens
        try:
            self._filter = Image.Resampling(settings.get("resample", self.default_filter))
            mean, spread = (np.float32(settings.get(f"image_{x}", 0.5)) for x in ("mean", "std"))
            self._scale = (
                np.float32(settings.get("rescale_factor", 1 / 255))
                / spread
                * np.ones(3, np.float32)
            )
            self._shift = mean / spread
            self.text((1, 1))
        except (ValueError, TypeError, KeyError) as error:
            raise LoadError(
                f"the image processor's settings are not valid: {error!r:.200}"
            ) from None
        for key in ("do_resize", "do_rescale", "do_normalize", "do_pan_and_scan"):
            if settings.get(key) not in (None, key != "do_pan_and_scan"):
                raise LoadError(f"an image processor with {key}={settings[key]} is not supported")

    @abstractmethod
    def text(self, size: Size) -> str:
        """The text that replaces an image's marker in the prompt."""

    @abstractmethod
    def cut(self, image: Image.Image) -> Iterator[Image.Image]: ...

    def tiles(self, image: Image.Image) -> Iterator[Floats]:
        """Yields each tile's normalised pixels, as [y, x, colour]."""
        return (
            np.asarray(tile, np.float32) * self._scale - self._shift for tile in self.cut(image)
        )

    def _square(self, image: Image.Image) -> Image.Image:
        return image.resize((self._side, self._side), self._filter)


class Gemma3Layout(Layout):
    """Squeezes the whole image into one tile."""

    marker, filler = "<start_of_image>", "<image_soft_token>"
    default_filter = Image.Resampling.BILINEAR

    def text(self, size: Size) -> str:
        return f"\n\n{self.marker}{self._fill}<end_of_image>\n\n"

    def cut(self, image: Image.Image) -> Iterator[Image.Image]:
        yield self._square(image)


class Idefics3Layout(Layout):
    """Cuts a grid of tiles if the image needs several, then adds the whole as one."""

    marker = filler = "<image>"
    default_filter = Image.Resampling.LANCZOS
    EDGE = "<fake_token_around_image>"

    def text(self, size: Size) -> str:
        columns, rows = self._grid(self._scaled(size))
        whole = f"{self.EDGE}<global-img>{self._fill}{self.EDGE}"
        if rows * columns == 1:
            return whole
        lines = (
            "".join(f"{self.EDGE}<row_{y + 1}_col_{x + 1}>{self._fill}" for x in range(columns))
            for y in range(rows)
        )
        return "\n".join([*lines, "", whole])

    def cut(self, image: Image.Image) -> Iterator[Image.Image]:
        image, side = image.resize(self._scaled(image.size), self._filter), self._side
        columns, rows = self._grid(image.size)
        if rows * columns > 1:
            image = image.resize((columns * side, rows * side), self._filter)
            for y, x in np.ndindex(rows, columns):
                yield image.crop((x * side, y * side, (x + 1) * side, (y + 1) * side))
        yield self._square(image)

    def _scaled(self, size: Size) -> Size:
        edge = self._settings.get("size", {"longest_edge": 4 * self._side})["longest_edge"]
        if type(edge) is not int or not 0 < edge <= MAX_EDGE:
            raise ValueError(f"longest_edge must be from 1 to {MAX_EDGE}")
        short = _other_side(size, edge)
        return _oriented(size, edge, max(1, short + short % 2))

    def _grid(self, size: Size) -> Size:
        if self._settings.get("do_image_splitting") is False:
            return 1, 1
        along = -(-max(size) // self._side)
        return _oriented(
            size, along, max(1, -(-_other_side(size, along * self._side) // self._side))
        )


def _other_side(size: Size, longer: int) -> int:
    """Scales the shorter side, rounding just as the models' own processor does."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


def _oriented(size: Size, longer: int, shorter: int) -> Size:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)


LAYOUTS: dict[str, type[Layout]] = {"gemma3": Gemma3Layout, "idefics3": Idefics3Layout}
