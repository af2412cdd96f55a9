"""All tensors of a round, and their places in its vector."""

import math
import numbers
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._base.checks import name_list, quoted, text, whole
from .._base.errors import UsageError
from .._base.limits import MAX_INTEGER, MAX_TENSOR_NAME_BYTES, MAX_TENSORS, MAX_VALUES
from .._codec import wire
from .._native.vectors import DTYPES, MAX_DIMENSIONS, Run
from .._schemes.scheme import HEAD
from . import encoding as _encoding
from .tensors import TensorInfo
from .tree import AUX_PREFIX


class Declared(NamedTuple):
    """What the aggregator says of a tensor. Its encoding follows from that."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    weighted: bool
    clip: float | None


class Layout:
    def __init__(self, tensors: list[Declared], max_weight: int | None, nodes: int) -> None:
        _check_sizes(tensors)
        self.nodes = nodes
        self.weight_limit = MAX_INTEGER // nodes
        if max_weight is not None:
            max_weight = whole("max_weight", max_weight, 1, self.weight_limit)
        self.max_weight = max_weight
        self.encodings = {
            name: _encoding.choose(
                name,
                dtype,
                shape,
                weighted=weighted,
                clip=_checked_clip(clip),
                max_weight=max_weight,
                nodes=nodes,
            )
            for name, dtype, shape, weighted, clip in tensors
        }
        if len(self.encodings) < len(tensors):
            raise UsageError(f"two tensors share a name; those of aux vars start with {AUX_PREFIX}")

        # Wide words come first, so that the vector is a few long runs.
        self.offsets: dict[str, int] = {}
        counts: dict[int, int] = {}
        self.size = HEAD.size
        for name in sorted(self.encodings, key=lambda name: -self.encodings[name].word_bits):
            run = self.encodings[name]._run
            self.offsets[name] = self.size
            self.size += run.size
            counts[run.word_bytes] = counts.get(run.word_bytes, 0) + run.count
        self.runs = (HEAD, *(Run(width, count) for width, count in counts.items() if count))

    @classmethod
    def plan(
        cls,
        values: Mapping[str, TensorInfo],
        aux: Mapping[str, TensorInfo],
        *,
        aux_weighted: bool | Iterable[str],
        clip: float | Mapping[str, float] | None,
        max_weight: int | None,
        nodes: int,
    ) -> "Layout":
        tensors = [*values.items(), *aux.items()]
        if clip is not None and max_weight is None:
            raise UsageError("clip needs max_weight, the greatest weight that a node may have")
        clips = clip if isinstance(clip, Mapping) else dict.fromkeys([*values, *aux], clip)
        if unknown := [name for name in clips if name not in values and name not in aux]:
            raise UsageError(f"clip names {quoted(unknown)}, but there is no such tensor")
        weighted = {*values, *_weighted_aux(aux, aux_weighted)}
        declared = [
            Declared(name, info.dtype, info.shape, name in weighted, clips.get(name))
            for name, info in tensors
        ]
        return cls(declared, max_weight, nodes)

    def shapes_field(self) -> bytes:
        entries = (
            wire.text(name)
            + bytes([DTYPES.index(tensor.dtype), len(tensor.shape)])
            + struct.pack(f"<{len(tensor.shape)}Q", *tensor.shape)
            for name, tensor in self.encodings.items()
        )
        return wire.uint(len(self.encodings), 4) + b"".join(entries)

    def encodings_field(self) -> bytes:
        entries = (
            struct.pack("<?BBd", each.weighted, each.word_bits, each.fraction_bits, each.clip or 0)
            for each in self.encodings.values()
        )
        return wire.uint(self.max_weight or 0, 8) + b"".join(entries)

    @classmethod
    def read(cls, reader: wire.Reader, nodes: int) -> "Layout":
        """Read both fields. The caller checks that the words are the ones that the rule gives."""
        shapes = []
        for _ in range(reader.uint(4, MAX_TENSORS, "the number of tensors")):
            name = reader.text(MAX_TENSOR_NAME_BYTES)
            dtype = DTYPES[reader.uint(1, len(DTYPES) - 1, "a dtype's code")]
            dimensions = reader.uint(1, MAX_DIMENSIONS, "a tensor's number of dimensions")
            shape = struct.unpack(f"<{dimensions}Q", reader.take(8 * dimensions))
            shapes.append(
                (text("a tensor's name", name, MAX_TENSOR_NAME_BYTES, in_bytes=True), dtype, shape)
            )
        max_weight = reader.uint(8) or None
        entries = struct.iter_unpack("<?BBd", reader.take(struct.calcsize("<?BBd") * len(shapes)))
        declared = [
            Declared(*tensor, weighted, clip or None)
            for tensor, (weighted, _, _, clip) in zip(shapes, entries, strict=True)
        ]
        return cls(declared, max_weight, nodes)


def _check_sizes(tensors: list[Declared]) -> None:
    if len(tensors) > MAX_TENSORS:
        raise UsageError(f"a round holds at most {MAX_TENSORS:,} tensors; join small ones")
    if any(len(tensor.shape) > MAX_DIMENSIONS for tensor in tensors):
        raise UsageError(f"a tensor has at most {MAX_DIMENSIONS} dimensions; reshape it")
    # An empty tensor's other dimensions must not be absurd either.
    widest = max((math.prod(filter(None, tensor.shape)) for tensor in tensors), default=0)
    if max(widest, sum(math.prod(tensor.shape) for tensor in tensors)) > MAX_VALUES:
        raise UsageError(f"a round holds at most {MAX_VALUES:,} values; split it with tag=")


def _checked_clip(clip: Any) -> float | None:
    if clip is None:
        return None
    if isinstance(clip, bool) or not isinstance(clip, numbers.Real) or not 0 < clip < 2**128:  # type: ignore[operator]
        raise UsageError(f"clip must be a positive, finite number, not {clip!r}")
    return float(clip)


def _weighted_aux(aux: Iterable[str], aux_weighted: bool | Iterable[str]) -> set[str]:
    if isinstance(aux_weighted, bool):
        return set(aux) if aux_weighted else set()
    weighted = set()
    for key in name_list("aux_weighted, unless it is True or False,", aux_weighted):
        matches = {name for name in aux if f"{name}/".startswith(f"{AUX_PREFIX}{key}/")}
        if not matches:
            raise UsageError(f"aux_weighted names {key!r}, but aux_like has no such entry")
        weighted |= matches
    return weighted
