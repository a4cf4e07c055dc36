"""Keeps an image's metadata from Pillow, which can turn kilobytes of it into gigabytes."""

import re
import struct
from contextlib import suppress

from sapwood.images.sources import refusal

MAX_SEGMENTS, MAX_SCANS = 1000, 256
ORIENTATION_TAG = 0x0112
EXIF_PREFIX = b"Exif\0\0"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xdf\xe0-\xef\xfe])(..)", re.DOTALL)
_SCAN, _EXIF, _PROGRESSIVE = 0xDA, 0xE1, (0xC2, 0xC6, 0xCA, 0xCE)
_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 stay: they name the colour space.


def strip_jpeg(data: bytes) -> tuple[bytes, bytes]:
    """Returns a JPEG without its metadata, and its EXIF."""
    kept, exif, end, is_progressive = [data[:2]], b"", 2, False
    for _ in range(MAX_SEGMENTS):
        if (match := _SEGMENT.search(data, end, end + (1 << 16))) is None:
            raise refusal("is broken: it has no pixels")
        kind, end = match[1][0], match.start(2) + max(2, int.from_bytes(match[2]))
        if kind == _SCAN:
            # Each scan, however short, is another pass over all of the pixels.
            if is_progressive and data.count(b"\xff\xda", match.start()) > MAX_SCANS:
                raise refusal(f"has over {MAX_SCANS} progressive scans")
            return b"".join([*kept, data[match.start() :]]), exif
        is_progressive |= kind in _PROGRESSIVE
        if kind not in _METADATA:
            kept.append(data[match.start() : end])
        elif kind == _EXIF and not exif and data.startswith(EXIF_PREFIX, match.end()):
            exif = data[match.end() : end]
    raise refusal(f"has over {MAX_SEGMENTS} segments before its pixels")


def read_orientation(exif: bytes) -> int:
    """EXIF's number for how an image is stored, which is 1 if it is upright."""
    exif = exif.removeprefix(EXIF_PREFIX)
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        [start] = struct.unpack_from(f"{order}I", exif, 4)
        for index in range(struct.unpack_from(f"{order}H", exif, start)[0]):
            tag, _, _, value = struct.unpack_from(f"{order}HHIH", exif, start + 2 + 12 * index)
            if tag == ORIENTATION_TAG:
                return int(value)
    return 1
