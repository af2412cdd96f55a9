"""The tags of a message that passes by in parts."""

from .._native import gmac
from .._native.base import Buffer, allocate
from .._native.hashing import CHUNK_BYTES

# Chunk i takes the nonce XOR i. With a power of two, a block's chunks can count from 0 again.
_CHUNKS_PER_BLOCK = 16
BLOCK_BYTES = _CHUNKS_PER_BLOCK * CHUNK_BYTES


class Tagger:
    """Gives the same tags as `gmac.authenticate` does for the whole."""

    def __init__(self, key: bytes, nonce: bytes) -> None:
        self._key, self._nonce = key, nonce
        self._block, self._held = allocate(BLOCK_BYTES)[1], 0
        self._tags: list[bytearray] = []

    def update(self, part: Buffer) -> None:
        rest = memoryview(part)
        while rest:
            if self._held == BLOCK_BYTES:
                self._tag_block()
            size = min(len(rest), BLOCK_BYTES - self._held)
            self._block[self._held : self._held + size] = rest[:size]
            self._held, rest = self._held + size, rest[size:]

    def finish(self) -> bytes:
        self._tag_block()
        return b"".join(self._tags)

    def _tag_block(self) -> None:
        first = len(self._tags) * _CHUNKS_PER_BLOCK
        nonce = (int.from_bytes(self._nonce, "big") ^ first).to_bytes(len(self._nonce), "big")
        tags = bytearray(gmac.tags_size(self._held))
        gmac.authenticate(memoryview(tags), self._block[: self._held], self._key, nonce)
        self._tags.append(tags)
        self._held = 0
