"""How a page is named and written outside the device. docs/cache.md gives the format."""

import hashlib
import json
import struct
from collections.abc import Hashable, Sequence

VERSION = 1
MAGIC = b"SAPWOODK"
HEADER = struct.Struct("<8sI4x32s32s16s")  # magic, version, fingerprint, key, checksum


class Records:
    """Makes pages' keys, and packs pages into records that carry a fingerprint and a checksum."""

    def __init__(self, fingerprint: bytes, page_bytes: int) -> None:
        from xxhash import xxh3_128_digest

        self.record_bytes = HEADER.size + page_bytes
        self._fingerprint, self._checksum = fingerprint, xxh3_128_digest

    def root_key(self, partition: Hashable) -> bytes:
        return hashlib.sha256(self._fingerprint + json.dumps(partition).encode()).digest()

    @staticmethod
    def next_key(previous: bytes, tokens: Sequence[int]) -> bytes:
        if max(tokens, default=0) >> 32:  # Some stand for an image.
            return hashlib.sha256(previous + json.dumps([None, *tokens]).encode()).digest()
        return hashlib.sha256(previous + struct.pack(f"<{len(tokens)}I", *tokens)).digest()

    def extend(self, chain: list[bytes], tokens: Sequence[int], page_tokens: int) -> list[bytes]:
        """Adds the keys of the remaining whole pages to a root's key and its first pages' keys."""
        for end in range(len(chain) * page_tokens, len(tokens) + 1, page_tokens):
            chain.append(self.next_key(chain[-1], tokens[end - page_tokens : end]))
        return chain

    def write(self, key: bytes, page: memoryview) -> bytes:
        return b"".join((self._header(key, page), page))

    def read(self, key: bytes, record: bytes | None) -> memoryview | None:
        """The page in a record. None unless the record is whole, and is this page of this model."""
        if record is None or len(record) != self.record_bytes:
            return None
        page = memoryview(record)[HEADER.size :]
        return page if record.startswith(self._header(key, page)) else None

    def _header(self, key: bytes, page: memoryview) -> bytes:
        return HEADER.pack(MAGIC, VERSION, self._fingerprint, key, self._checksum(page))
