"""A node's plain vector. Any stretch of it is made on demand, so it need not be held whole."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._native import changes, noise, vectors
from .._native.base import allocate
from .._native.changes import Change
from .._native.vectors import Mask, OutOfRange, Run, Source
from .._schemes.vector import WINDOW_BYTES
from .layout import Layout
from .tensors import widened
from .update import range_error


class Encoded(NamedTuple):
    """A few words that are made already."""

    words: bytes
    word_bytes: int

    def __repr__(self) -> str:
        return "Encoded(...)"


Piece = Encoded | Source | Change


class PlainWords:
    """`pieces` lie end to end, each with its tensor's name. Changes get noise of `variance`."""

    def __init__(
        self, layout: Layout, pieces: list[tuple[str, Piece]], variance: Fraction | None = None
    ) -> None:
        self._layout, self._variance = layout, variance
        self._pieces = [(name, piece) for name, piece in pieces if _size(piece)]
        self._starts = list(accumulate((_size(piece) for _, piece in self._pieces), initial=0))
        # A narrow tensor has two pieces, its words and its padding, but only one flag.
        is_random = {}
        for start, (name, piece) in zip(self._starts, self._pieces, strict=False):
            if start >= layout.vector.narrow_start:
                is_random[name] = isinstance(piece, Change) and piece.random
        self.random = list(is_random.values())

    def write(
        self, out: memoryview, start: int, masks: Sequence[Mask] = (), *, accumulate: bool = False
    ) -> None:
        for _, alike in groupby(self._within(start, len(out)), key=lambda each: type(each[1])):
            names, pieces = zip(*alike, strict=True)
            size = sum(map(_size, pieces))
            try:
                self._write_alike(out[:size], start, pieces, masks, accumulate)
            except OutOfRange as error:
                raise range_error(self._layout, names[error.index], pieces[error.index]) from None
            out, start = out[size:], start + size

    def check_ranges(self) -> None:
        """Raise now whatever `write` would. Only fixed words can fail this late."""
        scratch = None
        for start, (_, piece) in zip(self._starts, self._pieces, strict=False):
            if isinstance(piece, Source):
                scratch = scratch or allocate(WINDOW_BYTES)[1]
                for done in range(0, _size(piece), WINDOW_BYTES):
                    self.write(scratch[: _size(piece) - done], start + done)

    def _write_alike(
        self, out: memoryview, start: int, pieces: Sequence[Any], masks: Sequence[Mask], add: bool
    ) -> None:
        if isinstance(pieces[0], Source):
            vectors.encode(out, pieces, masks, accumulate=add, offset=start)
        elif isinstance(pieces[0], Change):
            changes.encode(out, pieces, masks, accumulate=add, offset=start)
            if self._variance is not None:
                width = pieces[0].word_bytes
                noise.add_noise(out, Run(width, len(out) // width), self._variance)
        else:
            runs = [Run(each.word_bytes, _size(each) // each.word_bytes) for each in pieces]
            words = b"".join(each.words for each in pieces)
            if add:
                vectors.add(out, words, runs)
            vectors.apply_masks(out, out if add else words, runs, masks, offset=start)

    def _within(self, start: int, size: int) -> Iterator[tuple[str, Piece]]:
        for index in range(bisect_right(self._starts, start) - 1, len(self._pieces)):
            if (begins := self._starts[index]) >= start + size:
                return
            name, piece = self._pieces[index]
            first, last = max(start - begins, 0), min(start + size - begins, _size(piece))
            yield name, _cut(piece, first // piece.word_bytes, last // piece.word_bytes)


def _size(piece: Piece) -> int:
    return len(piece.words) if isinstance(piece, Encoded) else piece.word_bytes * piece.values.size


def _cut(piece: Piece, first: int, last: int) -> Piece:
    if isinstance(piece, Encoded):
        return piece._replace(words=piece.words[first * piece.word_bytes : last * piece.word_bytes])
    if isinstance(piece, Change):
        base = None if piece.base is None else widened(flat(piece.base, first, last), piece.values)
        return piece._replace(values=flat(piece.values, first, last), base=base)
    if last - first == piece.values.size:
        return piece  # libsecagg reads a whole one in place, whatever its strides
    return piece._replace(values=flat(piece.values, first, last))


def flat(array: NDArray[Any], first: int, last: int) -> NDArray[Any]:
    """Values `first` to `last` in row-major order. Only strided rows among them are copied."""
    if array.flags.c_contiguous:
        return array.reshape(-1)[first:last]
    row = math.prod(array.shape[1:])
    skipped = first // row * row
    return array[first // row : -(-last // row)].ravel()[first - skipped : last - skipped]
