"""Encoding, masking, adding and decoding vectors of words."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import RangeError, UsageError
from .base import Buffer, check, ffi, lib, options, pointer
from .base import Run as Run
from .sum_tags import Hashing, hash_arguments

# A dtype's position is its code, in libsecagg and on the wire.
DTYPES = (
    *("float16", "bfloat16", "float32", "float64", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)
FLOATS = DTYPES[:4]
# How NumPy holds each dtype. It has no bfloat16 of its own, so that travels as its bits.
STORAGE = {name: np.dtype("uint16" if name == "bfloat16" else name) for name in DTYPES}
MAX_DIMENSIONS: int = lib.SECAGG_MAX_DIMENSIONS
MAX_FRACTION_BITS: int = lib.SECAGG_MAX_FRACTION_BITS
SEED_BYTES: int = lib.SECAGG_KEY_BYTES


class Mask(NamedTuple):
    seed: bytes
    subtract: bool

    def __repr__(self) -> str:
        return "Mask(...)"


class Source(NamedTuple):
    """One tensor to encode; the header's `secagg_tensor` explains the fields."""

    values: NDArray[Any]
    dtype: str
    word_bytes: int
    fraction_bits: int
    weight: int
    summands: int
    clip: float = 0.0

    def __repr__(self) -> str:
        return "Source(...)"


class OutOfRange(RangeError):
    """The source at `index` cannot be encoded. The caller knows its name and the way out."""

    def __init__(self, index: int) -> None:
        super().__init__(f"tensor {index} holds a value that is NaN, infinite or too large")
        self.index = index


def size_of(runs: Sequence[Run]) -> int:
    return sum(run.size for run in runs)


def encode(
    words: memoryview,
    sources: Sequence[Source],
    masks: Sequence[Mask] = (),
    *,
    accumulate: bool = False,
    offset: int = 0,
    hashing: Hashing | None = None,
) -> None:
    """Write the masked words of `sources`, or with `accumulate` add them to what is there.

    `words` is a window that starts `offset` bytes into the masks' streams. `hashing` takes the
    sources' plain words, without the masks or what was there.
    """
    borrowed: list[Any] = []
    tensors = ffi.new("secagg_tensor[]", [_tensor(source, borrowed) for source in sources])
    output = pointer(words, sum(source.word_bytes * source.values.size for source in sources))
    base = output if accumulate else ffi.NULL
    bad = ffi.new("size_t *")
    handle, spans = hash_arguments(hashing, len(sources))
    with mask_array(masks) as seeds:
        inputs = (base, tensors, spans, len(tensors), seeds, len(seeds), offset)
        status = lib.secagg_encode_and_hash(options(), output, bad, handle, *inputs)
    if status == lib.SECAGG_OUT_OF_RANGE:
        raise OutOfRange(bad[0])
    check(status)


def apply_masks(
    words: memoryview,
    base: Buffer | None,
    runs: Sequence[Run],
    masks: Sequence[Mask],
    offset: int = 0,
) -> None:
    """Set `words` to `base` (may be `words`; None for zeros) plus the masks from `offset` on."""
    size = size_of(runs)
    output, start = pointer(words, size), ffi.NULL if base is None else pointer(base, size)
    with mask_array(masks) as seeds:
        status = lib.secagg_apply_masks_at(
            options(), output, start, list(runs), len(runs), seeds, len(seeds), offset
        )
    check(status)


def add(total: memoryview, words: Buffer, runs: Sequence[Run]) -> None:
    size = size_of(runs)
    check(
        lib.secagg_add(options(), pointer(total, size), pointer(words, size), list(runs), len(runs))
    )


def decode(
    words: Buffer, run: Run, dtype: str, fraction_bits: int, divisor: int
) -> tuple[NDArray[Any], float]:
    """Return the values, and the greatest magnitude that a float had before its cast."""
    values = np.empty(run.count, STORAGE[dtype])
    encoding = ffi.new("secagg_encoding *", (run, DTYPES.index(dtype), fraction_bits))
    peak = ffi.new("double *")
    status = lib.secagg_decode(
        options(), ffi.from_buffer(values), peak, pointer(words, run.size), encoding, divisor
    )
    if status == lib.SECAGG_OUT_OF_RANGE:
        raise RangeError(f"a mean does not fit in {dtype}")
    check(status)
    return values, peak[0]


def _tensor(source: Source, borrowed: list[Any]) -> tuple[Any, ...]:
    values = source.values
    if values.dtype != STORAGE[source.dtype]:
        raise UsageError(f"an array of {values.dtype} cannot be read as {source.dtype}")
    walk = (0, ffi.NULL, ffi.NULL)
    if not values.flags.c_contiguous:
        shape, strides = ffi.new("size_t[]", values.shape), ffi.new("ptrdiff_t[]", values.strides)
        walk = (values.ndim, shape, strides)
        borrowed.append(walk)
    encoding = ((source.word_bytes, values.size), DTYPES.index(source.dtype), source.fraction_bits)
    address = ffi.cast("void *", values.ctypes.data)
    return (encoding, address, *walk, source.weight, source.summands, source.clip)


@contextmanager
def mask_array(masks: Sequence[Mask]) -> Iterator[Any]:
    if any(len(mask.seed) != SEED_BYTES for mask in masks):
        raise UsageError(f"a seed has {SEED_BYTES} bytes")
    array = ffi.new("secagg_mask[]", list(masks))
    try:
        yield array
    finally:
        lib.secagg_wipe(array, ffi.sizeof(array))
