"""What the aggregator learns from a round."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import PeerError, RangeError, UsageError
from .._base.limits import MAX_INTEGER
from .._native import vectors
from .._native.base import Buffer
from .._schemes.scheme import CHECK_WORDS, HEAD
from . import tensors as _tensors
from . import tree
from .layout import Layout

DIVISION_ERROR = 2.0**-51  # relative; see secagg_decode


@dataclass(frozen=True)
class Template:
    """What a result is poured into: the outlines of `like` and `aux_like`, and each library."""

    values: tree.Outline
    aux: tree.Outline | None
    libraries: Mapping[str, str]

    def fits(self, layout: Layout) -> bool:
        return self.libraries.keys() == layout.encodings.keys() and all(
            _tensors.can_restore(str(self.libraries[name]), encoding.shape)
            for name, encoding in layout.encodings.items()
        )


class Result:
    """The outcome of `Collector.finish` or `simulate`.

    Attributes:
        mean: the weighted mean, with the structure, shapes, dtypes and array library of `like`.
        aux: the means of the aux vars, shaped like `aux_like`, or None.
        total_weight: the sum of the weights.
        nodes: the names of the nodes whose uploads counted, in roster order.
        error_bounds: for each float tensor of `mean`, by name, how far it can be from the exact
            weighted mean before the cast to its dtype.
    """

    def __init__(
        self, layout: Layout, template: Template, words: Buffer, nodes: tuple[str, ...], /
    ) -> None:
        self._layout, self._template, self._words = layout, template, memoryview(words)
        self.nodes = nodes
        self.total_weight = int.from_bytes(words[CHECK_WORDS.size : HEAD.size], "little")
        if self.total_weight > MAX_INTEGER:
            raise PeerError("the weights add up to an impossible total: a node broke the protocol")
        if not self.total_weight and any(each.weighted for each in layout.encodings.values()):
            raise UsageError(
                "the weights add up to 0, so there is no mean; some node needs a weight above 0"
            )
        bounds: dict[str, float] = {}
        self.mean: Any = tree.rebuild(template.values, lambda name: self._mean(name, bounds))
        self.error_bounds = bounds
        self.aux: Any = template.aux and tree.rebuild(
            template.aux, lambda name: self._mean(name, {})
        )

    @property
    def error_bound(self) -> float:
        """The largest of `error_bounds`."""
        return max(self.error_bounds.values(), default=0.0)

    @cached_property
    def sum(self) -> Any:
        """The weighted sum, in float64 or int64; in Python integers where int64 is too narrow."""
        return tree.rebuild(self._template.values, self._sum)

    def __repr__(self) -> str:
        return f"Result(nodes={len(self.nodes)}, error_bound={self.error_bound:.3g})"

    def _mean(self, name: str, bounds: dict[str, float]) -> Any:
        encoding = self._layout.encodings[name]
        divisor = self.total_weight if encoding.weighted else len(self.nodes)
        try:
            values, peak = self._decode(name, encoding.dtype, divisor)
        except RangeError:
            raise PeerError(
                f"the mean of {name!r} does not fit its dtype: a node broke the protocol"
            ) from None
        if encoding.dtype in vectors.FLOATS:
            # Each node rounds once, by half a step at most.
            rounding = math.ldexp(len(self.nodes) / divisor, -encoding.fraction_bits - 1)
            bounds[name] = rounding * (1 + DIVISION_ERROR) + peak * DIVISION_ERROR
        return self._restore(name, values, encoding.dtype)

    def _sum(self, name: str) -> Any:
        encoding = self._layout.encodings[name]
        dtype = "float64" if encoding.dtype in vectors.FLOATS else "int64"
        try:
            values = self._decode(name, dtype, 1)[0]
        except RangeError:
            halves = np.frombuffer(self._words_of(name), [("low", "<u8"), ("high", "<i8")])
            values = halves["high"].astype(object) * 2**64 + halves["low"].astype(object)
        return self._restore(name, values, dtype)

    def _words_of(self, name: str) -> memoryview:
        start = self._layout.offsets[name]
        return self._words[start : start + self._layout.encodings[name]._run.size]

    def _decode(self, name: str, dtype: str, divisor: int) -> tuple[NDArray[Any], float]:
        encoding = self._layout.encodings[name]
        words = self._words_of(name)
        return vectors.decode(words, encoding._run, dtype, encoding.fraction_bits, divisor)

    def _restore(self, name: str, values: NDArray[Any], dtype: str) -> Any:
        shaped = values.reshape(self._layout.encodings[name].shape)
        return _tensors.restore(shaped, dtype, self._template.libraries[name])
