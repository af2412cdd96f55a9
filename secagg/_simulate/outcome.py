"""Fitting a round's tensors before it runs, and its result afterwards."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._values import tensors
from .._values.decoder import DIVISION_ERROR
from .._values.encoding import TensorEncoding
from .._values.result import Result
from .fitting import Fit, choose_fit, is_unchanged
from .inputs import Tree, held_tensor
from .weights import Weights

_WIDE_STEP = 2.0**-64  # of 128-bit words


class Fitting:
    """What was changed in a round's inputs, and so must be changed back in its result."""

    def __init__(self, like: Tree, weights: Weights) -> None:
        self.like, self.weights = like, weights
        self.libraries = {n: tensors.describe(n, leaf).library for n, leaf in like.leaves.items()}
        self.fits: dict[str, Fit] = {}
        self.unchanged: dict[str, tuple[NDArray[Any], float]] = {}  # and the words' rounding
        self.peaks: dict[str, float] = {}
        self.base: dict[str, Any] = {}  # its leaves before any was fitted

    def fit(
        self,
        encodings: Mapping[str, TensorEncoding],
        updates: Mapping[str, Tree],
        base: Tree,
        nodes: int,
    ) -> None:
        """Put fitted tensors into `like` and the updates, with a base of zeros."""
        self.base = dict(base.leaves)
        for name, own in encodings.items():
            first = own.tied_to or name
            if first in self.fits:  # and the tie holds
                self.fits[name] = self.fits[first]
                self.peaks[name] = self.peaks.get(first, 0.0)
                for each in (self.like, base, *updates.values()):
                    each.replace(name, each.leaves.get(first))
                continue
            encoding = encodings[first]
            weights = [self.weights.sent[node] if own.weighted else 1 for node in updates]
            held = held_tensor(name, self.like, updates, weights)
            if held is None:
                continue
            is_float = held.dtype in tensors.PRECISION
            if own.weighted and is_float and self.weights.factor != 1:
                self.peaks[name] = max(tensors.largest_finite(a, held.dtype) for a in held.arrays)
            is_fixed = encoding.step is None and bool(encoding.word_bits)
            if is_float and not is_fixed and name in base.leaves:
                continue  # a change from the base is sized, and is 0 where both are infinite
            if fit := choose_fit(held, encoding, nodes):
                self.fits[name] = fit
                for update, array, weight in zip(
                    updates.values(), held.arrays, weights, strict=True
                ):
                    sent = tensors.restore(fit.sent(array, weight), fit.sent_dtype, "numpy")
                    update.replace(name, sent)
                self.like.replace(name, sent)
                base.replace(name, np.zeros_like(sent))
            elif is_float and is_fixed and not encoding.clip and is_unchanged(held):
                self.unchanged[name] = held.arrays[0], nodes * 2.0**-encoding.fraction_bits

    def undo(self, result: Result) -> Result:
        """The result in the caller's terms, which is `result` itself if they are the same."""
        means, bounds = Tree(result.mean, result.aux, self.like.by_field), dict(result.error_bounds)
        changed = self.weights.factor != 1 or bool(self.fits)
        for name, leaf in list(means.leaves.items()):
            info = tensors.describe(name, leaf)
            if fit := self.fits.get(name):
                values, dtype = fit.mean(tensors.as_array(name, leaf, info)), fit.dtype
                if fit.exponents is not None:
                    # A round of fixed words gives no bounds for its aux vars.
                    peak = tensors.largest_finite(np.asarray(leaf), info.dtype)
                    own = len(result.nodes) * _WIDE_STEP + peak * DIVISION_ERROR
                    bounds[name] = fit.bound(bounds.get(name, own))
            elif name in self.unchanged and _is_rounded(
                tensors.as_array(name, leaf, info), *self.unchanged[name], info.dtype
            ):
                values, dtype, changed = self.unchanged[name][0].copy(), info.dtype, True
            else:
                continue
            means.replace(name, tensors.restore(values, dtype, self.libraries[name]))
        share_error = self.weights.share_error(result.nodes)
        for name in bounds.keys() & self.peaks.keys():
            bounds[name] += share_error * self.peaks[name]
        return FittedResult(result, means, bounds, self) if changed else result


def _is_rounded(mean: NDArray[Any], value: NDArray[Any], rounding: float, dtype: str) -> bool:
    """Whether `mean` is `value` but for the words' rounding. Nothing else may be covered up."""
    differs = mean != value
    got, wanted = (tensors.as_float64(each[differs], dtype) for each in (mean, value))
    most = rounding + 2 * DIVISION_ERROR * np.abs(wanted)
    return bool(got.size) and bool((np.abs(got - wanted) <= most).all())


class FittedResult(Result):
    """A `Result` whose round ran on fitted tensors or weights."""

    def __init__(
        self, inner: Result, means: Tree, bounds: dict[str, float], fitting: Fitting, /
    ) -> None:
        self._inner, self._fits, self._libraries = inner, fitting.fits, fitting.libraries
        self._base, self.metrics = fitting.base, inner.metrics
        self._factor, self._by_field = fitting.weights.factor, means.by_field
        self.nodes, self.skipped, self.upload_bytes = inner.nodes, inner.skipped, inner.upload_bytes
        self.round, self.tag, self.digest = inner.round, inner.tag, inner.digest
        self.scales = {name: scale / float(self._factor) for name, scale in inner.scales.items()}
        self.mean, self.aux, self.error_bounds = means.values, means.aux, bounds
        total = sum(fitting.weights.given[node] for node in inner.nodes)
        self.total_weight = int(total) if total == int(total) else float(total)  # type: ignore[assignment]

    @cached_property
    def change(self) -> Any:
        changes = Tree(self._inner.change, None, self._by_field)
        for name in changes.leaves.keys() & self._fits.keys():
            fit, leaf = self._fits[name], changes.leaves[name]
            # A fitted tensor's base was zero, so this is the mean of what was sent.
            mean = tensors.as_array(name, leaf, tensors.describe(name, leaf))
            change = fit.sum(mean.astype(np.float64), 1)
            if name in self._base:
                old = tensors.as_array(
                    name, self._base[name], tensors.describe(name, self._base[name])
                )
                old = tensors.as_float64(old, fit.dtype)
                change = np.subtract(change, old, out=np.zeros(old.shape), where=change != old)
            wide = tensors.wide_dtype(fit.dtype)
            changes.replace(
                name, tensors.restore(np.asarray(change, wide), wide, self._libraries[name])
            )
        return changes.values

    @cached_property
    def sum(self) -> Any:
        sums = Tree(self._inner.sum, None, self._by_field)
        for name, leaf in list(sums.leaves.items()):
            if name in self._fits or self._factor != 1:
                is_exact = isinstance(leaf, np.ndarray) and leaf.dtype == object
                is_plain = is_exact or isinstance(leaf, int | float)
                values = (
                    np.asarray(leaf)
                    if is_plain
                    else tensors.as_array(name, leaf, tensors.describe(name, leaf))
                )
                if fit := self._fits.get(name):
                    values = fit.sum(values, self._inner.total_weight)
                if self._factor != 1:
                    values = np.asarray(values.astype(np.float64) / float(self._factor))
                sums.replace(
                    name, tensors.restore(values, values.dtype.name, self._libraries[name])
                )
        return sums.values
