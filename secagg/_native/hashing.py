"""Hashes of large buffers, a chunk at a time and on all threads."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import UsageError
from .base import Buffer, check, ffi, lib, options, pointer

CHUNK_BYTES: int = lib.SECAGG_CHUNK_BYTES


def chunk_digests(buffers: Iterable[Buffer | NDArray[Any]]) -> bytes:
    """Return the SHA-256 of each chunk of each buffer, end to end. An empty buffer has none."""
    arrays = [_bytes_of(buffer) for buffer in buffers]
    count = sum(-(-array.size // CHUNK_BYTES) for array in arrays)
    digests = bytearray(count * lib.SECAGG_DIGEST_BYTES)
    listed = [(ffi.cast("uint8_t *", array.ctypes.data), array.size) for array in arrays]
    output = pointer(digests, len(digests))
    check(lib.secagg_hash_chunks(options(), output, count, listed, len(listed)))
    return bytes(digests)


def _bytes_of(buffer: Buffer | NDArray[Any]) -> NDArray[np.uint8]:
    if not isinstance(buffer, np.ndarray):
        return np.frombuffer(buffer, np.uint8)
    if not buffer.flags.c_contiguous:
        raise UsageError("only a contiguous array can be hashed in place")
    return buffer.reshape(-1).view(np.uint8)
