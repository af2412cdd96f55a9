"""All tensors of a message, their words, and their places in its vector."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .._base.checks import whole
from .._base.errors import UsageError
from .._base.limits import MAX_INTEGER, MAX_TENSORS, MAX_VALUES
from .._native.sizes import SIZE_BYTES
from .._native.vectors import FLOATS, MAX_DIMENSIONS, Run
from .._schemes.vector import HEAD, NARROW_ALIGNMENT, Vector
from . import sizes
from .encoding import WIDE_BITS, WIDE_FRACTION_BITS, TensorEncoding, choose, run_of
from .noise import Noise, NoisePlan
from .tree import AUX_PREFIX


class Declared(NamedTuple):
    """What the aggregator says of a tensor. Its encoding follows from that."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    weighted: bool
    clip: float | None = None
    range: float = 0.0
    tied_to: str | None = None
    is_exact: bool = False  # in a sized round of format 3: it gets exact words, whatever its size


class Changes(NamedTuple):
    """How a round sends changes from a base: in sized words of `bits` bits, or with `noise`."""

    bits: int | None = None
    noise: Noise | None = None
    slack: int = 0  # the scheme's, for this cohort
    honest: int = 0  # with noise: the fewest nodes that add theirs
    version: int = 2  # the request's format


class Layout:
    """Without `changes`, every tensor's values travel in fixed words.

    Attributes:
        sized: the tensors whose sizes follow the head, in that order. A second sum has none.
        offsets: where the words of each tensor that has any start, in the vector's order.
    """

    def __init__(
        self,
        declared: list[Declared],
        max_weight: int | None,
        nodes: int,
        changes: Changes | None = None,
        *,
        is_second_sum: bool = False,
    ) -> None:
        _check_sizes(declared)
        self.declared = {tensor.name: tensor for tensor in declared}
        if len(self.declared) < len(declared):
            raise UsageError(f"two tensors share a name; those of aux vars start with {AUX_PREFIX}")
        self.nodes, self.changes = nodes, changes
        self.bits, self.noise, self.slack, *_ = changes or Changes()
        self.version = 1 if changes is None else changes.version
        self.weight_limit = MAX_INTEGER // nodes
        if max_weight is not None:
            max_weight = whole("max_weight", max_weight, 1, self.weight_limit)
        self.max_weight = max_weight

        own = [tensor for tensor in declared if tensor.tied_to is None]
        self._levels = self.bits and sizes.levels(self.bits, nodes, self.slack)
        self.noise_plan = None
        if changes and self.noise:
            values = sum(math.prod(tensor.shape) for tensor in own if tensor.dtype in FLOATS)
            self.noise_plan = NoisePlan.of(
                self.noise, values=values, nodes=nodes, honest=changes.honest, slack=self.slack
            )
        self.encodings = {tensor.name: self._encoding(tensor) for tensor in declared}
        self.sized = [t.name for t in own if self._has_size(t) and not is_second_sum]
        self.offsets: dict[str, int] = {}
        self.vector = self._place()

    def second_sum(self, ranges: Mapping[str, float], nodes: int, slack: int) -> "Layout":
        """The layout in which `nodes` nodes send these tensors again."""
        again = [self.declared[name]._replace(range=range_) for name, range_ in ranges.items()]
        changes = Changes(self.bits, slack=slack, version=self.version)
        return Layout(again, self.max_weight, nodes, changes, is_second_sum=True)

    def run(self, name: str) -> Run:
        """A tensor's words in the vector, with their padding."""
        run = run_of(self.encodings[name])
        if not self.is_narrow(name):
            return run
        padding = -run.size % NARROW_ALIGNMENT
        return Run(run.word_bytes, run.count + padding // run.word_bytes)

    def is_narrow(self, name: str) -> bool:
        encoding = self.encodings[name]
        return encoding.step is not None and encoding.word_bits <= 8 * NARROW_ALIGNMENT

    def _has_size(self, tensor: Declared) -> bool:
        return bool(self.bits) and math.prod(tensor.shape) > sizes.UNSIZED_VALUES

    def _encoding(self, tensor: Declared) -> TensorEncoding:
        name, dtype, shape, weighted, clip, range_, tied_to, is_exact = tensor
        fixed = choose(
            name,
            dtype,
            shape,
            weighted=weighted,
            clip=_checked_clip(clip),
            max_weight=self.max_weight,
            nodes=self.nodes,
        )
        if self.changes is None:
            return fixed
        wordless = replace(fixed, word_bits=0, fraction_bits=0, tied_to=tied_to)
        if tied_to is not None:
            return wordless
        if plan := self.noise_plan:
            noisy = replace(wordless, word_bits=plan.word_bits, step=plan.step)
            return noisy if dtype in FLOATS else wordless
        if not (self.bits and self._levels and self._has_size(tensor)):
            return fixed
        if not range_:
            return wordless
        if dtype not in FLOATS:
            return fixed
        if is_exact:
            return replace(fixed, word_bits=WIDE_BITS, fraction_bits=WIDE_FRACTION_BITS)
        return replace(wordless, word_bits=self.bits, step=range_ / self._levels)

    def _place(self) -> Vector:
        """Wide words come first, so that the vector is a few long runs."""
        head = (HEAD, Run(SIZE_BYTES, len(self.sized))) if self.sized else (HEAD,)
        offset = sum(run.size for run in head)
        exact: dict[int, int] = {}
        narrow = []
        for name in sorted(self.encodings, key=lambda name: -self.encodings[name].word_bits):
            if not self.encodings[name].word_bits:
                break
            run, self.offsets[name] = self.run(name), offset
            offset += run.size
            if not run.count:
                continue
            if self.is_narrow(name):
                narrow.append(run)
            else:
                exact[run.word_bytes] = exact.get(run.word_bytes, 0) + run.count
        return Vector(head, tuple(Run(*each) for each in exact.items()), tuple(narrow))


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
