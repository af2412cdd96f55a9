"""A layout, as a request carries it. docs/reference/format.md gives the bytes."""

import struct

from .._base.limits import MAX_TENSORS
from .._codec import wire
from .._values import sizes
from .._values.layout import Changes, Declared, Layout
from .._values.noise import Noise
from .._values.shapes import Shape, read_shape, shape_field

_FIXED_WORDS = struct.Struct("<?BBd")  # weighted, word bits, fraction bits, clip
_CHANGE_WORDS = struct.Struct("<?Id")  # weighted, 1 + the index of the tensor it is tied to, range
_CHANGES = struct.Struct("<BIIddQ")  # bits, slack, honest nodes, multiplier, clip norm, max rows


def shapes_field(layout: Layout) -> bytes:
    entries = (shape_field(name, each.dtype, each.shape) for name, each in layout.encodings.items())
    return wire.uint(len(layout.encodings), 4) + b"".join(entries)


def words_field(layout: Layout, version: int) -> bytes:
    parts = [wire.uint(layout.max_weight or 0, 8)]
    if version >= 3:  # Each earlier version has one kind of words.
        parts.append(wire.uint(layout.changes is not None, 1))
    if layout.changes is None:
        parts += [
            _FIXED_WORDS.pack(each.weighted, each.word_bits, each.fraction_bits, each.clip or 0)
            for each in layout.encodings.values()
        ]
        return b"".join(parts)
    bits, noise, slack, honest, _ = layout.changes
    asked = (noise.multiplier, noise.clip_norm, noise.max_rows or 0) if noise else (0, 0, 0)
    numbers = {name: number for number, name in enumerate([None, *layout.declared])}
    parts.append(_CHANGES.pack(bits or 0, slack, honest, *asked))
    parts += [
        _CHANGE_WORDS.pack(each.weighted, numbers[each.tied_to], each.range or 0)
        for each in layout.declared.values()
    ]
    if version >= 3:
        exact = (index for index, each in enumerate(layout.declared.values()) if each.is_exact)
        parts.append(wire.blob(wire.bitmap(exact)))
    return b"".join(parts)


def read_layout(reader: wire.Reader, nodes: int) -> Layout:
    """Read both fields. The caller checks that writing them again gives the same bytes."""
    shapes = [
        read_shape(reader) for _ in range(reader.uint(4, MAX_TENSORS, "the number of tensors"))
    ]
    max_weight = reader.uint(8) or None
    has_changes = reader.uint(1) if reader.version >= 3 else reader.version == 2
    if not has_changes:
        entries = _FIXED_WORDS.iter_unpack(reader.take(_FIXED_WORDS.size * len(shapes)))
        declared = [
            Declared(*shape, weighted, clip or None)
            for shape, (weighted, _, _, clip) in zip(shapes, entries, strict=True)
        ]
        return Layout(declared, max_weight, nodes)
    changes = _read_changes(reader, nodes)
    declared = _read_ranges(reader, shapes)
    if reader.version >= 3:
        exact = set(wire.positions(reader.blob(MAX_TENSORS // 8)))
        declared = [each._replace(is_exact=index in exact) for index, each in enumerate(declared)]
    return Layout(declared, max_weight, nodes, changes)


def check_range(reader: wire.Reader, range_: float) -> float:
    if range_ and not sizes.MIN_RANGE <= range_ <= sizes.MAX_RANGE:
        raise reader.damaged("a tensor's range is neither 0 nor from 2^-256 to 2^250")
    return range_


def _read_changes(reader: wire.Reader, nodes: int) -> Changes:
    bits, slack, honest, multiplier, clip_norm, rows = _CHANGES.unpack(reader.take(_CHANGES.size))
    if bits in sizes.BITS:
        return Changes(bits, slack=slack, version=reader.version)
    if bits or not 1 <= honest <= nodes:
        raise reader.damaged("it asks neither for words of 8, 16 or 32 bits, nor for noise")
    return Changes(None, Noise(multiplier, clip_norm, rows or None), slack, honest, reader.version)


def _read_ranges(reader: wire.Reader, shapes: list[Shape]) -> list[Declared]:
    entries = _CHANGE_WORDS.iter_unpack(reader.take(_CHANGE_WORDS.size * len(shapes)))
    declared: list[Declared] = []
    for shape, (weighted, tie, range_) in zip(shapes, entries, strict=True):
        tensor = Declared(*shape, weighted, range=check_range(reader, range_))
        if tie:
            tensor = _tied(reader, tensor, declared, tie - 1)
        declared.append(tensor)
    return declared


def _tied(reader: wire.Reader, tensor: Declared, earlier: list[Declared], index: int) -> Declared:
    claim = f"tensor {tensor.name!r} is declared to share storage with"
    if index >= len(earlier):
        raise reader.damaged(f"{claim} a tensor that does not come before it")
    first = earlier[index]
    if first.tied_to is not None:
        raise reader.damaged(f"{claim} {first.name!r}, which is itself tied to another")
    if (first.shape, first.dtype, first.weighted) != (tensor.shape, tensor.dtype, tensor.weighted):
        raise reader.damaged(f"{claim} {first.name!r}, but their shapes, dtypes or weights differ")
    return tensor._replace(tied_to=first.name)
