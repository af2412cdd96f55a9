"""Measuring, encoding and decoding the change of tensors from a base."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import UsageError
from .base import Buffer, check, ffi, lib, options, pointer, secret_buffer, seed_pointer
from .sum_tags import Hashing, hash_arguments
from .vectors import DTYPES, STORAGE, Mask, OutOfRange, Run, mask_array

EXACT_WORD_BYTES: int = lib.SECAGG_EXACT_WORD_BYTES


class Change(NamedTuple):
    """`values` less `base` (None for zeros); the header's `secagg_change` explains the rest."""

    values: NDArray[Any]
    base: NDArray[Any] | None
    dtype: str
    word_bytes: int = 0
    factor: float = 0.0
    random: bool = False
    dither: float = 0.0  # secret: the most that a 16-bit value's dither may be

    def __repr__(self) -> str:
        return "Change(...)"


def largest(changes: Sequence[Change]) -> list[float]:
    """Return each tensor's greatest change, or infinity where one is not finite."""
    return _measure(lib.secagg_largest_changes, changes)


def norms(changes: Sequence[Change]) -> list[float]:
    """Return a tight upper bound on each float tensor's L2 norm; infinity if it is not finite."""
    scaled = [change._replace(factor=_safe_factor(change)) for change in changes]
    bounds = []
    for change, total in zip(scaled, _measure(lib.secagg_sum_squared_changes, scaled), strict=True):
        margin = 1 + 2.0**-38 + change.values.size * 2.0**-68  # over the header's error
        bound = math.sqrt(total) * margin / change.factor
        if total > 0:
            bound += math.ulp(0.0)  # covers a quotient that is subnormal, and so rounds coarsely
        bounds.append(bound)
    return bounds


def encode(
    words: memoryview,
    changes: Sequence[Change],
    masks: Sequence[Mask] = (),
    *,
    accumulate: bool = False,
    offset: int = 0,
    seed: bytes | None = None,
    hashing: Hashing | None = None,
) -> None:
    """Write the masked words of `changes`, or with `accumulate` add them to what is there.

    A word is `factor * (change + dither)`, rounded at random. `words` is a window that starts
    `offset` bytes into the streams of the masks and of `seed`, which is fresh unless it is given.
    `hashing` takes the changes' plain words, without the masks or what was there.
    """
    output = pointer(words, sum(change.word_bytes * change.values.size for change in changes))
    base, key = output if accumulate else ffi.NULL, seed_pointer(seed)
    handle, spans = hash_arguments(hashing, len(changes))
    with _change_array(changes) as tensors, _caps(changes) as caps, mask_array(masks) as seeds:
        inputs = (base, tensors, caps, spans, len(tensors), seeds, len(seeds), offset, key)
        status = lib.secagg_encode_changes_and_hash(options(), output, handle, *inputs)
    check(status)


def exact_words(
    changes: Sequence[Change], weights: Sequence[int], nodes: int, *, seed: bytes | None = None
) -> list[bytes]:
    """Return the plain words of each change, times its weight, with room for a sum over `nodes`.

    16-bit values get a dither from `seed`, which is fresh unless it is given.
    """
    if len(weights) != len(changes):
        raise UsageError(f"expected a weight for each of {len(changes)} tensors")
    starts = [0, *accumulate(EXACT_WORD_BYTES * change.values.size for change in changes)]
    bad = ffi.new("size_t *")
    with secret_buffer(starts[-1]) as words, _change_array(changes) as tensors:
        inputs = (tensors, list(weights), len(tensors), nodes, seed_pointer(seed))
        output = pointer(words, len(words))
        status = lib.secagg_encode_exact_changes(options(), output, bad, *inputs)
        if status == lib.SECAGG_OUT_OF_RANGE:
            raise OutOfRange(bad[0])
        check(status)
        return [bytes(words[start:stop]) for start, stop in pairwise(starts)]


def decode(
    words: Buffer,
    run: Run,
    dtype: str,
    base: NDArray[Any] | None,
    factor: float,
    out: NDArray[Any] | None = None,
) -> tuple[NDArray[Any], float]:
    """Return `base + word * factor`, and the greatest finite magnitude before the cast."""
    values = np.empty(run.count, STORAGE[dtype]) if out is None else out
    output, peak = _address(values, dtype, run.count), ffi.new("double *")
    source = (pointer(words, run.size), [run], DTYPES.index(dtype))
    origin = _address(base, dtype, run.count)
    check(lib.secagg_decode_change(options(), output, peak, *source, origin, factor))
    return values, peak[0]


def _safe_factor(change: Change) -> float:
    """Return a power of two under which squares neither overflow nor vanish."""
    if change.dtype != "float64":
        return 1.0
    return math.ldexp(1.0, min(max(-math.frexp(largest([change])[0])[1], -1000), 1000))


def _measure(call: Any, changes: Sequence[Change]) -> list[float]:
    results = ffi.new("double[]", len(changes))
    with _change_array(changes) as tensors:
        check(call(options(), results, tensors, len(tensors)))
    return list(results)


def _address(array: NDArray[Any] | None, dtype: str, count: int) -> Any:
    if array is None:
        return ffi.NULL
    if array.dtype != STORAGE[dtype] or array.size != count or not array.flags.c_contiguous:
        raise UsageError(f"expected a contiguous array of {count} values of {dtype}")
    return ffi.cast("void *", array.ctypes.data)


@contextmanager
def _caps(changes: Sequence[Change]) -> Iterator[Any]:
    array = ffi.new("double[]", [change.dither for change in changes])
    try:
        yield array
    finally:
        lib.secagg_wipe(array, ffi.sizeof(array))


@contextmanager
def _change_array(changes: Sequence[Change]) -> Iterator[Any]:
    array = ffi.new("secagg_change[]", len(changes))
    try:
        for index, (values, base, dtype, word_bytes, factor, random, _) in enumerate(changes):
            arrays = _address(values, dtype, values.size), _address(base, dtype, values.size)
            run = (word_bytes, values.size)
            array[index] = (run, DTYPES.index(dtype), *arrays, factor, bool(random))
        yield array
    finally:
        lib.secagg_wipe(array, ffi.sizeof(array))
