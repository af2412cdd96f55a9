"""Words that fit, for the tensors that a round's own words would refuse or round away.

Real parties cannot choose so, as none sees all values. Such a tensor travels in 128-bit words, each
entry times its own power of two, and without the entries that are the same on every node.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._native.vectors import STORAGE
from .._values import tensors
from .._values.encoding import TensorEncoding

_SAMPLE = 4096  # entries that tell how large a tensor's values usually are
_WIDE_PRODUCT_BITS = 62  # all nodes' weighted values together, in 128-bit words
_NO_EXPONENT = -10_000
# The most that rounding may cost a usual value: under a few of its dtype's own steps.
_TOLERANCE = {"float16": 2.0**-14, "bfloat16": 2.0**-11, "float32": 2.0**-21, "float64": 2.0**-44}
_SMALL_SHARE, _SMALL_TOLERANCE = 0.01, 2.0**-10  # and the same for the smallest hundredth


class HeldTensor(NamedTuple):
    """One tensor as each node holds it, in its `STORAGE` dtype, with the nodes' whole weights."""

    arrays: Sequence[NDArray[Any]]
    weights: Sequence[int]
    dtype: str

    def counted(self) -> list[tuple[NDArray[Any], int]]:
        return [pair for pair in zip(self.arrays, self.weights, strict=True) if pair[1]]

    def peak(self) -> float:
        return max((_peak(array, self.dtype) for array, _ in self.counted()), default=0.0)


@dataclass(frozen=True, repr=False)
class Fit:
    """How one tensor travels in place of its values, and the way back from their mean."""

    dtype: str
    sent_dtype: str
    shared: NDArray[np.bool_] | None = None
    """The entries that are the same on every node, and travel as zeros."""
    first: NDArray[Any] | None = None
    exponents: NDArray[np.int32] | None = None

    def sent(self, array: NDArray[Any], weight: int) -> NDArray[Any]:
        if self.shared is None:
            return array.astype(STORAGE[self.sent_dtype])
        if self.exponents is None:
            return np.where(self.shared, array.dtype.type(0), array)
        values = tensors.as_float64(array, self.dtype)
        # The values of a node without weight were not measured. Only their faults matter.
        silent = self.shared if weight else self.shared | np.isfinite(values)
        return np.asarray(np.ldexp(np.where(silent, 0.0, values), self.exponents))

    def mean(self, sent: NDArray[Any]) -> NDArray[Any]:
        if self.shared is None or self.first is None:
            return sent.astype(STORAGE[self.dtype])
        if self.exponents is not None:
            sent = tensors.cast(np.asarray(np.ldexp(sent, -self.exponents)), "float64", self.dtype)
        return np.where(self.shared, self.first, sent)

    def sum(self, sent: NDArray[Any], total_weight: int) -> NDArray[Any]:
        if self.shared is None or self.first is None:
            return sent
        with np.errstate(over="ignore", invalid="ignore"):
            own = sent if self.exponents is None else np.ldexp(sent, -self.exponents)
            return np.where(
                self.shared, tensors.as_float64(self.first, self.dtype) * total_weight, own
            )

    def bound(self, sent: float) -> float:
        if self.shared is None or self.exponents is None:
            return sent
        measured = self.exponents[~self.shared]
        return math.ldexp(sent, -int(measured.min())) + math.ulp(0.0) if measured.size else 0.0


def choose_fit(held: HeldTensor, encoding: TensorEncoding, nodes: int) -> Fit | None:
    """None if the round's own words serve, or if the caller chose them with `clip`."""
    dtype, first = held.dtype, held.arrays[0]
    if encoding.clip or not first.size or not held.counted():
        return None
    if dtype not in tensors.PRECISION:
        wraps = first.itemsize < 8 and _largest_product(held) * nodes >= 2**63
        return Fit(dtype, "int64") if wraps else None
    is_finite = tensors.is_finite(first, dtype)
    if encoding.step is not None or not encoding.word_bits:  # sized words fit what is finite
        if is_finite:
            return None
        infinite = ~np.isfinite(tensors.as_float64(first, dtype))
        return Fit(dtype, dtype, np.asarray(infinite & _shared(held)), first.copy())
    room = encoding.word_bits - 1 - encoding.fraction_bits - (nodes - 1).bit_length()
    if is_finite and _largest_product(held) < 2**room and _is_fine(held, encoding):
        return None
    shared = _shared(held)
    largest = np.full(first.shape, _NO_EXPONENT, np.int32)
    for array, weight in held.counted():
        values = tensors.as_float64(array, dtype)
        exponents = np.frexp(np.where(np.isfinite(values), values, 1.0))[1] + weight.bit_length()
        largest = np.maximum(largest, np.where(values == 0, _NO_EXPONENT, exponents))
    powers = np.asarray(_WIDE_PRODUCT_BITS - nodes.bit_length() - largest, np.int32)
    return Fit(dtype, "float64", shared, first.copy(), powers)


def is_unchanged(held: HeldTensor) -> bool:
    first = held.arrays[0]
    for array in held.arrays[1:]:
        if array is not first and not (
            np.array_equal(array.flat[:8], first.flat[:8]) and np.array_equal(array, first)
        ):
            return False
    return True


def _peak(array: NDArray[Any], dtype: str) -> float:
    if dtype in tensors.PRECISION:
        return tensors.largest_finite(array, dtype)
    return max(int(array.max(initial=0)), -int(array.min(initial=0)))


def _largest_product(held: HeldTensor) -> float:
    return max(_peak(array, held.dtype) * weight for array, weight in held.counted())


def _is_fine(held: HeldTensor, encoding: TensorEncoding) -> bool:
    """Whether rounding to the words is small beside nearly all entries that are not zero."""
    size, total = held.arrays[0].size, sum(held.weights)
    # Steps of the golden ratio fall on every row and column of any shape.
    places = (np.arange(min(size, _SAMPLE)) * 0.6180339887498949 % 1 * size).astype(np.intp)
    places = np.arange(size) if size <= _SAMPLE else places
    usual = _magnitudes(held, places, total)
    if not usual.size:  # nearly all entries are zero
        nonzero = [np.flatnonzero(array)[:_SAMPLE] for array, _ in held.counted()]
        usual = _magnitudes(held, np.unique(np.concatenate(nonzero)), total)
    if not usual.size:
        return True
    rounding = math.ldexp(len(held.arrays) / total, -encoding.fraction_bits - 1)
    small, middle = np.sort(usual)[[int(usual.size * _SMALL_SHARE), usual.size // 2]]
    return bool(rounding <= min(small * _SMALL_TOLERANCE, middle * _TOLERANCE[held.dtype]))


def _magnitudes(held: HeldTensor, places: NDArray[np.intp], total: int) -> NDArray[np.float64]:
    """The weighted mean of the magnitudes at these places, where it is finite and above zero."""
    means = np.zeros(places.size)
    for array, weight in held.counted():
        means += np.abs(tensors.as_float64(array.flat[places], held.dtype)) * (weight / total)
    return means[(means > 0) & np.isfinite(means)]


def _shared(held: HeldTensor) -> NDArray[np.bool_]:
    """NaN is never the same: it stays an error."""
    first = tensors.as_float64(held.arrays[0], held.dtype)
    shared = np.asarray(first == first)
    for array in held.arrays[1:]:
        shared &= tensors.as_float64(array, held.dtype) == first
    return shared
