"""A node's plain vector. Any stretch of it is made on demand, so it need not be held whole."""

import math
import secrets
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from numpy.typing import NDArray

from .._native import changes, noise, vectors
from .._native.base import allocate, secret_buffer
from .._native.changes import Change
from .._native.sum_tags import Hashing, Span, TagHash
from .._native.vectors import Mask, OutOfRange, Run, Source
from .._schemes.vector import WINDOW_BYTES
from .layout import Layout
from .parts import HEAD_PART, SPOIL_WORD, parts_of
from .tensors import widened
from .update import range_error


class Encoded(NamedTuple):
    """A few words that are made already."""

    words: bytes
    word_bytes: int
    random: bool = False  # secret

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
        self._tagging: _Tagging | None = None

    def tag_under(self, tag_hash: TagHash, position: int) -> None:
        """From here on, hash the words as they are written. Each must be written once."""
        self._tagging = _Tagging(self._layout, self._pieces, tag_hash, position)

    def write(
        self, out: memoryview, start: int, masks: Sequence[Mask] = (), *, accumulate: bool = False
    ) -> None:
        self._write(out, start, masks, accumulate, self._tagging)

    def sum_tags(self) -> bytes:
        assert self._tagging is not None
        return self._tagging.finish()

    def check_ranges(self) -> None:
        """Raise now whatever `write` would. Only fixed words can fail this late."""
        scratch = None
        for start, (_, piece) in zip(self._starts, self._pieces, strict=False):
            if isinstance(piece, Source):
                scratch = scratch or allocate(WINDOW_BYTES)[1]
                for done in range(0, _size(piece), WINDOW_BYTES):
                    self._write(scratch[: _size(piece) - done], start + done, (), False, None)

    def _write(
        self,
        out: memoryview,
        start: int,
        masks: Sequence[Mask],
        add: bool,
        tagging: "_Tagging | None",
    ) -> None:
        for _, alike in groupby(self._within(start, len(out)), key=lambda cut: type(cut.piece)):
            cuts = list(alike)
            pieces = [cut.piece for cut in cuts]
            size = sum(map(_size, pieces))
            hashing = None if tagging is None else tagging.hashing(cuts)
            try:
                self._write_alike(out[:size], start, pieces, masks, add, hashing)
            except OutOfRange as error:
                name, source = self._pieces[cuts[error.index].number][0], pieces[error.index]
                assert isinstance(source, Source)
                raise range_error(self._layout, name, source) from None
            out, start = out[size:], start + size

    def _write_alike(
        self,
        out: memoryview,
        start: int,
        pieces: Sequence[Any],
        masks: Sequence[Mask],
        add: bool,
        hashing: Hashing | None,
    ) -> None:
        if isinstance(pieces[0], Source):
            vectors.encode(out, pieces, masks, accumulate=add, offset=start, hashing=hashing)
        elif isinstance(pieces[0], Encoded):
            words = b"".join(each.words for each in pieces)
            _hash_and_mask(out, start, words, pieces, masks, add, hashing)
        elif self._variance is None:
            changes.encode(out, pieces, masks, accumulate=add, offset=start, hashing=hashing)
        elif hashing is None:
            changes.encode(out, pieces, masks, accumulate=add, offset=start)
            self._add_noise(out, pieces[0].word_bytes)
        else:  # A tag covers the noise too, so here the masks must wait for it.
            with secret_buffer(len(out)) as plain:
                changes.encode(plain, pieces, offset=start)
                self._add_noise(plain, pieces[0].word_bytes)
                _hash_and_mask(out, start, plain, pieces, masks, add, hashing)

    def _add_noise(self, words: memoryview, width: int) -> None:
        assert self._variance is not None
        noise.add_noise(words, Run(width, len(words) // width), self._variance)

    def _within(self, start: int, size: int) -> Iterator["_Cut"]:
        for index in range(bisect_right(self._starts, start) - 1, len(self._pieces)):
            if (begins := self._starts[index]) >= start + size:
                return
            piece = self._pieces[index][1]
            width = piece.word_bytes
            first, last = max(start - begins, 0), min(start + size - begins, _size(piece))
            yield _Cut(index, first // width, _cut(piece, first // width, last // width))


class _Cut(NamedTuple):
    """Some words of the piece with that `number`, from its word `first` on."""

    number: int
    first: int
    piece: Piece


class _Tagging:
    """The sum tags of a vector, while its pieces are being written."""

    def __init__(
        self, layout: Layout, pieces: list[tuple[str, Piece]], tag_hash: TagHash, position: int
    ) -> None:
        self._hash, self._position, self._nodes = tag_hash, position, layout.nodes
        self._parts, self._unhashed = parts_of(layout), layout.vector.size
        part_of = {name: part.number for part in self._parts for name in part.tensors}
        counts, self._random = [0] * len(self._parts), [False] * len(self._parts)
        self._spans = []
        for name, piece in pieces:
            part = part_of[name] if name else HEAD_PART
            self._spans.append(Span(part, counts[part]))
            counts[part] += _run(piece).count
            if not isinstance(piece, Source):
                self._random[part] |= piece.random

    def hashing(self, cuts: Sequence[_Cut]) -> Hashing:
        spans = []
        for cut in cuts:
            part, first = self._spans[cut.number]
            spans.append(Span(part, first + cut.first))
            self._unhashed -= _size(cut.piece)
        return Hashing(self._hash, spans)

    def finish(self) -> bytes:
        """A part with random words gets a random tag: its true one would tell of the others'."""
        assert self._unhashed == 0
        is_spoiled = any(self._random[part.number] for part in self._parts if not part.is_narrow)
        spoil_word = secrets.token_bytes(SPOIL_WORD.size) if is_spoiled else bytes(SPOIL_WORD.size)
        return self._hash.tags(self._position, self._nodes, self._random) + spoil_word


def _hash_and_mask(
    out: memoryview,
    start: int,
    words: bytes | memoryview,
    pieces: Sequence[Piece],
    masks: Sequence[Mask],
    add: bool,
    hashing: Hashing | None,
) -> None:
    """For plain `words` that are made already."""
    runs = list(map(_run, pieces))
    if hashing is not None:
        rest = memoryview(words)
        for span, run in zip(hashing.spans, runs, strict=True):
            hashing.hash.add(span, rest[: run.size], run)
            rest = rest[run.size :]
    if add:
        vectors.add(out, words, runs)
    vectors.apply_masks(out, out if add else words, runs, masks, offset=start)


def _run(piece: Piece) -> Run:
    return Run(piece.word_bytes, _size(piece) // piece.word_bytes)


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
