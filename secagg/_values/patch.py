"""A patch takes one model, its base, to the next. docs/reference/format.md gives the bytes.

It lists the tensors that change, and then holds their words. Applying it uses only arithmetic that
gives the same bits on every machine, so all parties that apply it hold the same model. Under a
handshake a round's patch ends with a proof, which only `Node.verify` reads.
"""

import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from .._base.errors import PeerError, RangeError, StorageError, UsageError
from .._base.limits import MAX_INTEGER, MAX_TENSOR_NAME_BYTES, MAX_TENSORS
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.streams import Writable, check_writable, flush, read_up_to, write_all
from .._codec.wire import DIGEST_BYTES
from .._native.base import Buffer
from .._native.vectors import FLOATS, MAX_FRACTION_BITS, STORAGE
from . import tensors, tree
from .base import Base, Snapshot
from .coding import Coding, Form, PatchEntry
from .shapes import read_shape, shape_field
from .tensors import TensorInfo
from .words import flat

TensorSink = Callable[[str, Any], object]
ArraysByName = Mapping[str, NDArray[Any]]

_CHANGE = struct.Struct("<Bd?")  # word bytes, factor, non-negative
_MEAN = struct.Struct("<BBQ")  # word bytes, fraction bits, divisor
_LIST_START = len(Kind.PATCH.prefix()) + 4
_WINDOW_BYTES = 2**22


def apply_patch(patch: Buffer | BinaryIO, *, base: Any, each: TensorSink | None = None) -> Any:
    """Return the model that a patch makes of `base`, with the same bits on every machine.

    Args:
        patch: from `Collector.patch` or `make_patch`, as bytes or as a binary file. A file is read
            a part at a time.
        base: the model that the patch starts from. It is left as it is, and the result has its
            containers and its array library. For a round that had no base, pass its `like`.
        each: called with the name and values of each tensor, in order. They are then not kept, and
            the call returns None.

    Raises:
        PeerError: the patch is damaged, or is for another base.
        UsageError: `patch` is neither bytes nor a binary file that can seek.
        StorageError: the file cannot be read.
    """
    opened = Patch(patch)
    opened.check_checksum()
    start = Base(base if opened.base_digest else None)
    leaves, outline = tree.flatten(base, by_field=True)
    if not opened.base_digest and not opened.listed.keys() <= leaves.keys():
        leaves, outline = tree.flatten(base)  # Fixed words name a named tuple's fields by position.
    infos = {name: tensors.describe(name, leaf) for name, leaf in leaves.items()}
    opened.check_fits(start, infos)
    firsts = {name: opened.first_name(name, start) for name in infos}
    tied = {first for name, first in firsts.items() if name != first}
    shared: dict[str, NDArray[Any]] = {}

    def patched(name: str) -> Any:
        first, info = firsts[name], infos[name]
        values = shared[first] if first in shared else opened.values(first, info, start)
        if first in tied:
            shared[first] = values
        return tensors.restore(values, info.dtype, info.library)

    if each is None:
        return tree.rebuild(outline, patched)
    for name in infos:
        each(name, patched(name))
    return None


def write_patch(
    base_digest: bytes,
    entries: Sequence[PatchEntry],
    into: Writable | None,
    proof: Sequence[Buffer] = (),
) -> bytes:
    """Return the patch, or write it `into` a file and return no bytes."""
    proof_size = sum(map(len, proof))
    start = Kind.PATCH.prefix() + wire.blob(_listing(base_digest, entries, proof_size))
    parts = _with_checksum(start, chain((entry.words() for entry in entries), proof))
    if into is None:
        words_size = sum(math.prod(each.shape) * each.coding.word_bytes for each in entries)
        return wire.joined(parts, len(start) + words_size + proof_size + DIGEST_BYTES)
    check_writable(into)
    try:
        for part in parts:
            write_all(into, part)
        flush(into)
    except OSError as error:
        raise StorageError(f"cannot write the patch: {error}; write it again") from error
    return b""


class Listed(NamedTuple):
    """What a patch says of a tensor, and where its words start."""

    dtype: str
    shape: tuple[int, ...]
    coding: Coding
    start: int


class Patch:
    """A patch whose list of tensors has been read. Bytes that do not fit raise `PeerError`.

    Attributes:
        base_digest: empty if it needs no base. The tensors that it does not list are then zero.
    """

    def __init__(self, patch: Buffer | BinaryIO) -> None:
        self._read, self._size = _source(patch)
        opening = wire.open_message(self._read(0, _LIST_START), Kind.PATCH)
        list_size = opening.uint(4)
        self._damaged = opening.damaged
        self._listing = self._read(_LIST_START, list_size)
        reader = wire.Reader(self._listing, Kind.PATCH)
        self.base_digest = reader.blob(DIGEST_BYTES)
        self.listed: dict[str, Listed] = {}
        start = _LIST_START + list_size
        with reader.validating():
            for _ in range(reader.uint(4, MAX_TENSORS, "the number of tensors")):
                name, dtype, shape = read_shape(reader)
                self._add(name, Listed(dtype, shape, _read_coding(reader, dtype), start))
                start += math.prod(shape) * self.listed[name].coding.word_bytes
        self._proof_start, self._proof_size = start, reader.uint(8)
        reader.end()
        if start + self._proof_size + DIGEST_BYTES != self._size:
            raise self._damaged("it is cut short, or has bytes left over")

    @property
    def has_proof(self) -> bool:
        return self._proof_size > 0

    def proof(self) -> Buffer:
        return self._read(self._proof_start, self._proof_size)

    def words(self, name: str) -> Buffer:
        _, shape, coding, start = self.listed[name]
        return self._read(start, math.prod(shape) * coding.word_bytes)

    def lists_exactly(self, base_digest: bytes, entries: Sequence[PatchEntry]) -> bool:
        """Whether it says of its base and its tensors, byte for byte, what `write_patch` would."""
        return self._listing == _listing(base_digest, entries, self._proof_size)

    def check_checksum(self) -> None:
        """Whoever checks the digest of the patched model can do without this."""
        state, end = blake3(), self._size - DIGEST_BYTES
        for start in range(0, end, _WINDOW_BYTES):
            state.update(self._read(start, min(_WINDOW_BYTES, end - start)))
        if state.digest() != self._read(end, DIGEST_BYTES):
            raise self._damaged("its checksum does not match")

    def check_fits(self, base: Base, infos: Mapping[str, TensorInfo]) -> None:
        if base.digest != self.base_digest:
            raise another_base()
        for name, listed in self.listed.items():
            if name not in infos or infos[name][:2] != listed[:2]:
                raise PeerError(
                    f"this patch holds {name!r} as {listed.dtype} of shape {listed.shape}, which "
                    "the base does not; pass the model that the patch was made for"
                )

    def first_name(self, name: str, base: Base) -> str:
        """The tensor whose values this one shares in the patched model. Often it is itself."""
        if name in self.listed:
            return self.listed[name].coding.tied_to or name
        first = base.first_names.get(name, name)
        return name if first in self.listed else first

    def values(self, name: str, info: TensorInfo, base: Base) -> NDArray[Any]:
        """A new array of a tensor that is not tied, in its `STORAGE` dtype."""
        old = base.get(name)
        if name not in self.listed:
            return np.zeros(info.shape, STORAGE[info.dtype]) if old is None else old.copy()
        dtype, shape, coding, start = self.listed[name]
        values = np.empty(math.prod(shape), STORAGE[dtype])
        width = coding.word_bytes
        for first in range(0, values.size, _WINDOW_BYTES // width):
            last = min(first + _WINDOW_BYTES // width, values.size)
            words = self._read(start + first * width, (last - first) * width)
            origin = None if old is None else flat(old, first, last)
            try:
                coding.decode(values[first:last], words, dtype, origin)
            except RangeError:
                raise self._damaged(f"the values of {name!r} do not fit their dtype") from None
        return values.reshape(shape)

    def whole(self) -> Snapshot:
        """The model of a patch that lists every tensor and needs no base, as NumPy arrays."""
        infos = {name: TensorInfo(*listed[:2], "numpy") for name, listed in self.listed.items()}
        return self._snapshot(infos, Base(None))

    def applied_to(self, base: Snapshot, decoded: ArraysByName | None = None) -> Snapshot:
        """`decoded` holds the `values` of the listed tensors, if the caller has them already."""
        self.check_fits(base, base.infos)
        return self._snapshot(base.infos, base, decoded)

    def _snapshot(
        self, infos: Mapping[str, TensorInfo], base: Base, decoded: ArraysByName | None = None
    ) -> Snapshot:
        """What has not changed keeps its memory and its digest."""
        firsts = {name: self.first_name(name, base) for name in infos}
        arrays, digests = {}, {}
        for name in dict.fromkeys(firsts.values()):
            if name in self.listed:
                arrays[name] = decoded[name] if decoded else self.values(name, infos[name], base)
            else:
                arrays[name], digests[name] = base.array(name), base.tensor_digest(name)
        return Snapshot(infos, {name: arrays[first] for name, first in firsts.items()}, digests)

    def _add(self, name: str, listed: Listed) -> None:
        if name in self.listed:
            raise self._damaged(f"it lists {name!r} twice")
        if listed.coding.form is Form.TIED:
            first = self.listed.get(listed.coding.tied_to)
            if first is None or first.coding.form is Form.TIED or first[:2] != listed[:2]:
                raise self._damaged(f"{name!r} is tied to no earlier tensor of its dtype and shape")
        self.listed[name] = listed


def another_base() -> PeerError:
    return PeerError(
        "this patch is for another base; apply it to the model that it was made from, unchanged "
        "by any training, or get the whole model"
    )


def _listing(base_digest: bytes, entries: Sequence[PatchEntry], proof_size: int) -> bytes:
    listed = wire.uint(len(entries), 4) + b"".join(map(_entry_fields, entries))
    return wire.blob(base_digest) + listed + wire.uint(proof_size, 8)


def _with_checksum(start: bytes, rest: Iterable[Buffer]) -> Iterator[Buffer]:
    state = blake3(start)
    yield start
    for part in rest:
        words = memoryview(part)
        for at in range(0, len(words), _WINDOW_BYTES):
            state.update(words[at : at + _WINDOW_BYTES])
            yield words[at : at + _WINDOW_BYTES]
    yield state.digest()


def _entry_fields(entry: PatchEntry) -> bytes:
    coding, fields = entry.coding, b""
    if coding.form is Form.CHANGE:
        fields = _CHANGE.pack(coding.word_bytes, coding.factor, coding.non_negative)
    elif coding.form is Form.MEAN:
        fields = _MEAN.pack(coding.word_bytes, coding.fraction_bits, coding.divisor)
    elif coding.form is Form.TIED:
        fields = wire.text(coding.tied_to)
    return shape_field(entry.name, entry.dtype, entry.shape) + bytes([coding.form]) + fields


def _read_coding(reader: wire.Reader, dtype: str) -> Coding:
    form = Form(reader.uint(1, max(Form), "a tensor's form"))
    if form is Form.VALUES:
        return Coding(form, STORAGE[dtype].itemsize)
    if form is Form.TIED:
        return Coding(form, tied_to=reader.text(MAX_TENSOR_NAME_BYTES))
    if form is Form.CHANGE:
        width, factor, non_negative = _CHANGE.unpack(reader.take(_CHANGE.size))
        if dtype in FLOATS and width in (1, 2, 4, 8, 16) and math.isfinite(factor):
            return Coding(form, width, factor, non_negative=non_negative)
    else:
        width, fraction_bits, divisor = _MEAN.unpack(reader.take(_MEAN.size))
        most_bits = MAX_FRACTION_BITS if dtype in FLOATS else 0
        if width in (4, 8, 16) and fraction_bits <= most_bits and 1 <= divisor <= MAX_INTEGER:
            return Coding(form, width, fraction_bits=fraction_bits, divisor=divisor)
    raise reader.damaged("a tensor has words that no secagg writes")


def _source(patch: Any) -> tuple[Callable[[int, int], Buffer], int]:
    """A function of (start, size) that reads the patch, and the patch's size."""
    if not hasattr(patch, "read"):
        view = wire.as_bytes(patch)
        return lambda start, size: view[start : start + size], len(view)
    try:
        begin = patch.tell()
        total = patch.seek(0, os.SEEK_END) - begin
    except (AttributeError, OSError, ValueError):
        raise UsageError('pass the patch as bytes, or as a file open as open(path, "rb")') from None

    def read(start: int, size: int) -> bytes:
        patch.seek(begin + start)
        return read_up_to(patch, max(min(size, total - start), 0))

    return read, total
