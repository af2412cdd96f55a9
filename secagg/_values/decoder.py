"""From sums of words back to one tensor at a time.

This runs on the aggregator, once the masks are off, and sees only what the protocol means it to
learn. A tensor's mean comes from the first sum, or from the second if it outgrew its range: its
words in the first may then be random or have wrapped, and are never read. Each mean comes with a
bound on its error. A total that honest nodes could not have sent is an error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import PeerError, RangeError
from .._base.limits import MAX_INTEGER
from .._native import changes, vectors
from .._native.base import Buffer
from .._native.vectors import FLOATS, STORAGE
from .._schemes.vector import CHECK_WORDS, HEAD
from . import sizes
from .base import Base
from .encoding import TensorEncoding, run_of
from .layout import Layout
from .tensors import as_float64

DIVISION_ERROR = 2.0**-51  # relative; see secagg_decode
# What PyTorch, Keras, Flax and Adam call a variance, which noise must not take below zero.
_VARIANCES = ("running_var", "moving_variance", "variance", "var", "exp_avg_sq")


class WordSums:
    """The opened sum of one message's plain vectors. `read` takes a start and a size.

    Attributes:
        weight: the total weight.
        scales: the sum of the nodes' sizes, for each tensor that has one.
        outgrown: the scales of those tensors that must be summed again.
    """

    def __init__(self, layout: Layout, read: Callable[[int, int], Buffer]) -> None:
        self.layout, self._read = layout, read
        head = bytes(read(0, layout.vector.head_size))
        self.weight = int.from_bytes(head[CHECK_WORDS.size : HEAD.size], "little")
        if self.weight > MAX_INTEGER:
            raise PeerError("the weights add up to an impossible total: a node broke the protocol")
        starts = range(HEAD.size, len(head), sizes.SIZE_BYTES)
        summed = (int.from_bytes(head[at : at + sizes.SIZE_BYTES], "little") for at in starts)
        self.scales = dict(zip(layout.sized, map(sizes.as_scale, summed), strict=True))
        if max(self.scales.values(), default=0) > sizes.MAX_RANGE:
            raise PeerError("the sizes add up to an impossible total: a node broke the protocol")
        self.outgrown = {
            name: scale for name, scale in self.scales.items() if self._is_outgrown(name, scale)
        }

    def _is_outgrown(self, name: str, scale: float) -> bool:
        encoding = self.layout.encodings[name]
        if encoding.word_bits and not encoding.step:
            return False  # An integer tensor's words, if it has any, are exact at every scale.
        return scale > self.layout.declared[name].range

    def words(self, name: str) -> Buffer:
        padded = self._read(self.layout.offsets[name], self.layout.run(name).size)
        return memoryview(padded)[: run_of(self.layout.encodings[name]).size]


class Decoded(NamedTuple):
    values: NDArray[Any]
    bound: float  # on the error, before the cast
    peak: float  # the greatest magnitude


class Decoder:
    """`sums` are the round's first and, if it was completed, its second."""

    def __init__(self, sums: Sequence[WordSums], base: Base, nodes: int) -> None:
        self._sums, self._base, self._nodes = sums, base, nodes
        self.layout, self.weight = sums[0].layout, sums[0].weight
        self.scales = sums[0].scales
        has_second_sum = len(sums) > 1
        self.skipped = () if has_second_sum else tuple(sums[0].outgrown)
        if sums[-1].weight != self.weight:
            raise PeerError("the second sum has another total weight: a node broke the protocol")

    def mean(self, name: str) -> Decoded:
        """Flat, in the tensor's `STORAGE` dtype."""
        sums, encoding = self._source(name)
        base = self._flat_base(name)
        if sums is None:
            count, dtype = math.prod(encoding.shape), STORAGE[encoding.dtype]
            unchanged = np.zeros(count, dtype) if base is None else base.copy()
            return Decoded(unchanged, math.inf if name in self.skipped else 0.0, 0.0)
        if self._is_change(encoding):
            decoded = self._mean_from_changes(sums, name, base)
        else:
            decoded = self._mean_from_values(sums, name)
        if self.layout.noise and _is_variance(name, encoding.dtype, base):
            negative = as_float64(decoded.values, encoding.dtype) < 0
            decoded.values[negative] = 0
        return decoded

    def sum(self, name: str) -> tuple[NDArray[Any], str]:
        """Flat, and its dtype: float64 or int64; in Python integers where int64 is too narrow."""
        sums, encoding = self._source(name)
        base, divisor = self._flat_base(name), self._divisor(encoding)
        count = math.prod(encoding.shape)
        if encoding.dtype not in FLOATS:
            return self._integer_sum(sums, name, base, count, divisor), "int64"
        total = np.zeros(count)
        if sums is not None and self._is_change(encoding):
            words, step = sums.words(name), _step_of(encoding)
            total = changes.decode(words, run_of(encoding), "float64", None, step)[0]
        elif sums is not None:
            words, bits = sums.words(name), encoding.fraction_bits
            total = vectors.decode(words, run_of(encoding), "float64", bits, 1)[0]
        if base is not None:
            with np.errstate(over="ignore"):
                total += divisor * as_float64(base, encoding.dtype)
        return total, "float64"

    def check_base(self) -> None:
        self._base.check_unchanged("the round was opened")

    def _mean_from_changes(self, sums: WordSums, name: str, base: NDArray[Any] | None) -> Decoded:
        encoding = sums.layout.encodings[name]
        step, divisor = _step_of(encoding), self._divisor(encoding)
        values, peak = changes.decode(
            sums.words(name), run_of(encoding), encoding.dtype, base, step / divisor
        )
        # Each node is off by under a step. In narrow words, the scheme may add its slack.
        steps_off = self._nodes
        if encoding.step is not None:
            steps_off += sums.layout.slack
        bound = steps_off * step / divisor
        # The doubles round too, in proportion to the largest numbers that they hold.
        bound += 4 * DIVISION_ERROR * (bound + peak + self._largest_change(sums, name, base))
        return Decoded(values, bound, peak)

    def _mean_from_values(self, sums: WordSums, name: str) -> Decoded:
        encoding = sums.layout.encodings[name]
        words, divisor = sums.words(name), self._divisor(encoding)
        try:
            values, peak = vectors.decode(
                words, run_of(encoding), encoding.dtype, encoding.fraction_bits, divisor
            )
        except RangeError:
            raise PeerError(
                f"the mean of {name!r} does not fit its dtype: a node broke the protocol"
            ) from None
        # Each node rounds once, by half a step at most.
        rounding = math.ldexp(self._nodes / divisor, -encoding.fraction_bits - 1)
        return Decoded(values, rounding * (1 + DIVISION_ERROR) + peak * DIVISION_ERROR, peak)

    def _integer_sum(
        self, sums: WordSums | None, name: str, base: NDArray[Any] | None, count: int, divisor: int
    ) -> NDArray[Any]:
        if sums is None:
            exact = np.zeros(count, object) if base is None else base.astype(object) * divisor
            fits = exact.min(initial=0) >= -MAX_INTEGER - 1 and exact.max(initial=0) <= MAX_INTEGER
            return exact.astype(np.int64) if fits else exact
        words = sums.words(name)
        try:
            return vectors.decode(words, run_of(sums.layout.encodings[name]), "int64", 0, 1)[0]
        except RangeError:
            halves = np.frombuffer(words, [("low", "<u8"), ("high", "<i8")])
            high, low = (halves[half].astype(object) for half in ("high", "low"))
            wide: NDArray[Any] = high * 2**64 + low
            return wide

    def _source(self, name: str) -> tuple[WordSums | None, TensorEncoding]:
        """The sum that holds a tensor's words, if any does, and their encoding."""
        first, last = self._sums[0], self._sums[-1]
        sums = last if name in first.outgrown else first
        encoding = sums.layout.encodings[name]
        unchanged = self.scales.get(name) == 0  # exactly, whatever the scheme's slack
        if encoding.word_bits == 0 or unchanged or name in self.skipped:
            return None, encoding
        return sums, encoding

    def _is_change(self, encoding: TensorEncoding) -> bool:
        return self.layout.changes is not None and encoding.dtype in FLOATS

    def _divisor(self, encoding: TensorEncoding) -> int:
        return self.weight if encoding.weighted else self._nodes

    def _flat_base(self, name: str) -> NDArray[Any] | None:
        base = self._base.get(name)
        return None if base is None else base.ravel()

    def _largest_change(self, sums: WordSums, name: str, base: NDArray[Any] | None) -> float:
        """A bound on the mean of the nodes' changes, or on the part that the base may cancel."""
        encoding = sums.layout.encodings[name]
        if plan := self.layout.noise_plan:
            return plan.max_norm
        if encoding.step is not None:
            return sums.layout.declared[name].range / self._divisor(encoding)
        if base is None:
            return 0.0
        # Words without a step have 128 bits. One that is not zero marks a value that moved.
        moved = np.frombuffer(sums.words(name), "<u8").reshape(-1, 2).any(axis=1)
        return float(np.abs(as_float64(base, encoding.dtype)[moved]).max(initial=0))


def _step_of(encoding: TensorEncoding) -> float:
    """What one unit of a word stands for."""
    return encoding.step or math.ldexp(1.0, -encoding.fraction_bits)


def _is_variance(name: str, dtype: str, base: NDArray[Any] | None) -> bool:
    """Whether it is named like a variance, and its base has no negative value to say otherwise."""
    last_part = name.replace("/", ".").rpartition(".")[2]
    if last_part not in _VARIANCES:
        return False
    return base is None or not (as_float64(base, dtype) < 0).any()
