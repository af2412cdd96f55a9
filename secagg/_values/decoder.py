"""From sums of words back to one tensor at a time.

This runs on the aggregator, once the masks are off, and sees only what the protocol means it to
learn. A tensor's mean comes from the first sum, or from the second if its range was wrong: its
words in the first may then be random or have wrapped, and are never read. Each mean comes with a
bound on its error. A total that honest nodes could not have sent is an error.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base.errors import PeerError, RangeError
from .._base.limits import MAX_INTEGER
from .._native import vectors
from .._native.base import Buffer
from .._native.sizes import decode_sizes
from .._native.vectors import FLOATS, STORAGE
from .._schemes.scheme import Opened
from .._schemes.vector import CHECK_WORDS, HEAD
from . import sizes
from .base import Base
from .coding import Coding, Form, PatchEntry, tied_entry
from .dither import HALF_FLOATS, mean_dither_bound
from .encoding import TensorEncoding, run_of
from .layout import Layout
from .parts import SPOIL_WORD, parts_of, reduced
from .statistics import is_named_variance, is_surely_variance, raise_to_zero, rounded_below_zero
from .tensors import as_float64, cast, largest_finite, wide_dtype

DIVISION_ERROR = 2.0**-51  # relative; see secagg_decode


class WordSums:
    """The sum of one message's plain vectors.

    Attributes:
        head: its words, with the sizes.
        words: returns a tensor's, without their padding.
        tags: at the aggregator, under a handshake, the sum tag of each part.
        is_aux_spoiled: there, whether some node sent random words for its aux vars.
        weight: the total weight.
        scales: the sum of the nodes' sizes, for each tensor that has one.
        to_sum_again: the scales of those tensors that outgrew their range or, from format 3, whose
            range was far too large.
    """

    def __init__(self, layout: Layout, head: bytes, words: Callable[[str], Buffer]) -> None:
        self.layout, self.head, self.words = layout, head, words
        self.tags: list[bytes] = []
        self.is_aux_spoiled = False
        self.weight = int.from_bytes(head[CHECK_WORDS.size : HEAD.size], "little")
        if self.weight > MAX_INTEGER:
            raise PeerError("the weights add up to an impossible total: a node broke the protocol")
        self.scales = dict(zip(layout.sized, decode_sizes(head[HEAD.size :]), strict=True))
        if max(self.scales.values(), default=0) > sizes.MAX_RANGE:
            raise PeerError("the sizes add up to an impossible total: a node broke the protocol")
        self.to_sum_again = {
            name: scale
            for name, scale in self.scales.items()
            if self._is_outgrown(name, scale) or (layout.version >= 3 and self.is_stale(name))
        }

    @classmethod
    def opened(cls, layout: Layout, read: Opened, *, has_tags: bool) -> "WordSums":
        """From a scheme's sum."""

        def words(name: str) -> Buffer:
            padded = read(layout.offsets[name], layout.run(name).size)
            return memoryview(padded)[: run_of(layout.encodings[name]).size]

        sums = cls(layout, bytes(read(0, layout.vector.head_size)), words)
        if has_tags:
            start = layout.vector.size
            for part in parts_of(layout):
                sums.tags.append(reduced(read(start, part.tag_bytes)))
                start += part.tag_bytes
            sums.is_aux_spoiled = any(read(start, SPOIL_WORD.size))
        return sums

    def is_stale(self, name: str) -> bool:
        step, range_ = self.layout.encodings[name].step, self.layout.declared[name].range
        if step is None or name not in self.scales:
            return False
        return sizes.is_stale(self.scales[name], range_, step, self.layout.nodes)

    def _is_outgrown(self, name: str, scale: float) -> bool:
        encoding = self.layout.encodings[name]
        if encoding.word_bits and not encoding.step:
            return False  # Exact words, if the tensor has any, hold it at every scale.
        return scale > self.layout.declared[name].range


class Decoded(NamedTuple):
    """A tensor's mean, flat and in its `STORAGE` dtype. One that stays at its base has no words."""

    values: NDArray[Any]
    bound: float  # on the error of rounding, before the cast
    peak: float = 0.0  # the greatest magnitude
    dither: float = 0.0  # a bound on what the nodes' dithers add
    coding: Coding | None = None
    words: Buffer = b""


class Decoder:
    """`sums` are the round's first and, if it was completed, its second.

    Call `mean` for a tensor before any other method: it finds out whether that is a variance.

    Attributes:
        measured: the sum of the nodes' sizes, for each tensor that has one.
    """

    def __init__(self, sums: Sequence[WordSums], base: Base, nodes: int) -> None:
        self.sums, self._base, self.nodes = sums, base, nodes
        self.layout, self.weight = sums[0].layout, sums[0].weight
        self.measured = sums[0].scales
        self._non_negative: set[str] = set()
        has_second_sum = len(sums) > 1
        self.skipped = () if has_second_sum else tuple(sums[0].to_sum_again)
        if sums[-1].weight != self.weight:
            raise PeerError("the second sum has another total weight: a node broke the protocol")

    def next_scales(self) -> dict[str, float]:
        layout = self.layout
        return {
            name: sizes.next_scale(scale, layout.declared[name].range, layout.bits or 0)
            for name, scale in self.measured.items()
        }

    def mean(self, name: str) -> Decoded:
        sums, encoding = self._source(name)
        base, dtype = self.flat_base(name), encoding.dtype
        count = math.prod(encoding.shape)
        if sums is None:
            unchanged = np.zeros(count, STORAGE[dtype]) if base is None else base.copy()
            return Decoded(unchanged, math.inf if name in self.skipped else 0.0)
        values, words = np.empty(count, STORAGE[dtype]), sums.words(name)
        coding = self._coding(encoding)
        try:
            peak = coding.decode(values, words, dtype, base)
        except RangeError:
            raise PeerError(
                f"the mean of {name!r} does not fit its dtype: a node broke the protocol"
            ) from None
        if coding.form is Form.MEAN:
            # Each node rounds once, by half a step at most.
            rounding = math.ldexp(self.nodes / coding.divisor, -coding.fraction_bits - 1)
            bound = rounding * (1 + DIVISION_ERROR) + peak * DIVISION_ERROR
            return Decoded(values, bound, peak, 0.0, coding, words)
        bound, dither = self._change_bound(sums, name, peak), self._dither_bound(name, words, peak)
        if self.layout.noise:  # Noise has no bound, so the mean cannot tell a variance.
            if is_surely_variance(name, encoding.shape, base):
                self._non_negative.add(name)
        elif depth := rounded_below_zero(name, dtype, values, base, bound + dither):
            self._non_negative.add(name)
            bound += depth  # in case that it is no variance after all
        if name in self._non_negative:
            raise_to_zero(values)
        return Decoded(values, bound, peak, dither, coding, words)

    def entry(self, name: str) -> PatchEntry | None:
        """What a patch needs to give `mean`'s values. None if the tensor stays at its base."""
        encoding = self.layout.encodings[name]
        sums, source = self._source(encoding.tied_to or name)
        if sums is None:
            return None
        if encoding.tied_to is not None:
            return tied_entry(name, encoding.dtype, encoding.shape, encoding.tied_to)
        coding = replace(self._coding(source), non_negative=name in self._non_negative)
        return PatchEntry(name, encoding.dtype, encoding.shape, coding, partial(sums.words, name))

    def change(self, name: str, origin: NDArray[Any] | None = None) -> tuple[NDArray[Any], str]:
        """The mean less the base or `origin`, flat, and its dtype."""
        sums, encoding = self._source(name)
        wide, count = wide_dtype(encoding.dtype), math.prod(encoding.shape)
        base = self.flat_base(name) if origin is None else origin
        if sums is None:
            return np.zeros(count, wide), wide
        coding = self._coding(encoding)
        # Where the words hold the values, the base is taken off before anything is rounded.
        dtype = "float64" if coding.form is Form.MEAN else wide
        change = np.empty(count, dtype)
        coding.decode(change, sums.words(name), dtype, None)
        if coding.form is Form.MEAN and base is not None:
            change -= as_float64(base, encoding.dtype)
        if name in self._non_negative:
            lowest = 0 if base is None else -cast(base, encoding.dtype, wide)
            np.fmax(change, lowest, out=change)
        return change.astype(wide, copy=False), wide

    def sum(self, name: str) -> tuple[NDArray[Any], str]:
        """Flat, and its dtype: float64 or int64; in Python integers where int64 is too narrow."""
        sums, encoding = self._source(name)
        base, divisor = self.flat_base(name), self._divisor(encoding)
        count = math.prod(encoding.shape)
        if encoding.dtype not in FLOATS:
            return self._integer_sum(sums, name, base, count, divisor), "int64"
        total = np.zeros(count)
        if sums is not None:
            self._coding(encoding, divisor=1).decode(total, sums.words(name), "float64", None)
        if base is not None:
            with np.errstate(over="ignore"):
                total += divisor * as_float64(base, encoding.dtype)
        if name in self._non_negative:
            raise_to_zero(total)
        return total, "float64"

    def is_stale(self, name: str) -> bool:
        """Whether the mean comes from words whose range was far too large."""
        first = self.sums[0]
        return name not in first.to_sum_again and first.is_stale(name)

    def is_second_moment(self, name: str) -> bool:
        return name in self._non_negative or is_named_variance(name)

    def flat_base(self, name: str) -> NDArray[Any] | None:
        base = self._base.get(name)
        return None if base is None else base.ravel()

    def check_base(self) -> None:
        self._base.check_unchanged("the round was opened")

    def _coding(self, encoding: TensorEncoding, divisor: int | None = None) -> Coding:
        divisor, width = divisor or self._divisor(encoding), encoding.word_bits // 8
        if self.layout.changes is not None and encoding.dtype in FLOATS:
            return Coding(Form.CHANGE, width, _step_of(encoding) / divisor)
        return Coding(Form.MEAN, width, fraction_bits=encoding.fraction_bits, divisor=divisor)

    def _change_bound(self, sums: WordSums, name: str, peak: float) -> float:
        encoding = sums.layout.encodings[name]
        # Each node is off by under a step. In narrow words, the scheme may add its slack.
        steps_off = self.nodes
        if encoding.step is not None:
            steps_off += sums.layout.slack
        bound = steps_off * _step_of(encoding) / self._divisor(encoding)
        # The doubles round too, in proportion to the largest numbers that they hold.
        return bound + 4 * DIVISION_ERROR * (bound + peak + self._largest_change(sums, name))

    def _dither_bound(self, name: str, words: Buffer, peak: float) -> float:
        encoding, base = self.layout.encodings[name], self.flat_base(name)
        if not self.layout.bits or encoding.dtype not in HALF_FLOATS:
            return 0.0
        if name in self.measured:
            scale = self.measured[name] / self._divisor(encoding)
            return mean_dither_bound(encoding.dtype, peak, scale)
        if not any(words):  # No node moved it, so none dithered it.
            return 0.0
        old_peak = 0.0 if base is None else largest_finite(base, encoding.dtype)
        return mean_dither_bound(encoding.dtype, max(peak, old_peak), None)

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
        first, last = self.sums[0], self.sums[-1]
        sums = last if name in first.to_sum_again else first
        encoding = sums.layout.encodings[name]
        unchanged = self.measured.get(name) == 0  # exactly, whatever the scheme's slack
        if encoding.word_bits == 0 or unchanged or name in self.skipped:
            return None, encoding
        return sums, encoding

    def _divisor(self, encoding: TensorEncoding) -> int:
        return self.weight if encoding.weighted else self.nodes

    def _largest_change(self, sums: WordSums, name: str) -> float:
        """A bound on the mean of the nodes' changes, or on the part that the base may cancel."""
        encoding, base = sums.layout.encodings[name], self.flat_base(name)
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
