"""Tensors' blurred sizes, as words of `SIZE_BYTES`, and the scales that they stand for."""

from collections.abc import Sequence
from typing import NamedTuple

from .base import Buffer, check, ffi, lib, pointer, secret_buffer, seed_pointer
from .vectors import DTYPES, OutOfRange

SIZE_BYTES: int = lib.SECAGG_SIZE_BYTES
# Any float32 times any weight is under 2^193. With this bound, 2^17 sizes add up to under 2^248.
MAX_SIZE: float = 2.0**lib.SECAGG_MAX_SIZE_BITS


class Extent(NamedTuple):
    """What a tensor's size follows from; the header's `secagg_extent` explains the fields."""

    dtype: str
    largest: float
    peak: float
    weight: int

    def __repr__(self) -> str:
        return "Extent(...)"


def draw_sizes(extents: Sequence[Extent], *, seed: bytes | None = None) -> list[bytes]:
    """Return each tensor's blurred size. The seed is fresh unless it is given."""
    fields = [(DTYPES.index(dtype), *numbers) for dtype, *numbers in extents]
    array, bad = ffi.new("secagg_extent[]", fields), ffi.new("size_t *")
    with secret_buffer(SIZE_BYTES * len(extents)) as words:
        try:
            output = pointer(words, len(words))
            status = lib.secagg_draw_sizes(output, bad, array, len(array), seed_pointer(seed))
        finally:
            lib.secagg_wipe(array, ffi.sizeof(array))
        if status == lib.SECAGG_OUT_OF_RANGE:
            raise OutOfRange(bad[0])
        check(status)
        return [bytes(words[at : at + SIZE_BYTES]) for at in range(0, len(words), SIZE_BYTES)]


def decode_sizes(words: Buffer) -> list[float]:
    """Return each size as a float. It is rounded up, so the size is within a range of that."""
    scales = ffi.new("double[]", len(words) // SIZE_BYTES)
    check(lib.secagg_decode_sizes(scales, pointer(words, SIZE_BYTES * len(scales)), len(scales)))
    return list(scales)
