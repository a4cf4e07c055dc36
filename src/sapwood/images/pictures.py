"""Decodes an image as a viewer would show it, having first checked its size."""

import hashlib
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sapwood.core.errors import first_line
from sapwood.images.sources import read_url, refusal

MAX_PIXELS, MAX_SIDE = 64_000_000, 65_535
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


class ImageInput:
    """Making one reads only its header."""

    def __init__(self, source: object, hosts: Collection[str]) -> None:
        if isinstance(source, Image.Image):
            self._data, image = None, source
        elif isinstance(source, str):
            self._data = read_url(source, hosts)
            with _reading():
                image = Image.open(io.BytesIO(self._data), formats=FORMATS)
        else:
            raise refusal("must be a URL or a PIL image")
        width, height = image.size
        if not 0 < width * height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
            limits = f"{MAX_PIXELS:,}, and {MAX_SIDE:,} on a side"
            raise refusal(f"has {width} by {height} pixels; the limit is {limits}")
        with _reading():
            # Asking a PNG would decode it, and the rare one that is turned says so at its start.
            is_known = image.format != "PNG" or "exif" in image.info or self._data is None
            turn = image.getexif().get(ExifTags.Base.Orientation) if is_known else None
        self._source, self._is_turned = image, turn in range(2, 9)
        self.size = (height, width) if turn in (5, 6, 7, 8) else (width, height)

    def digest(self) -> bytes:
        return hashlib.sha256(
            self._data or repr(self.size).encode() + self.rgb().tobytes()
        ).digest()

    def rgb(self) -> Image.Image:
        with _reading():
            # Opened anew, so that a request's images are not all held decoded at once.
            image = (
                Image.open(io.BytesIO(self._data), formats=FORMATS) if self._data else self._source
            )
            image = ImageOps.exif_transpose(image) if self._is_turned else image
            if image.mode.startswith("I"):  # 16 bits of grey, which converting would clip.
                image = image.convert("I").point(lambda level: level / 257).convert("L")
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise refusal(f"is broken, or is not one of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise refusal(f"has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Decoders raise many kinds.
        raise refusal(f"is broken: {first_line(error)}") from None
