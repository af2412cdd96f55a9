"""The tensors that rounding could break: variances, and the statistics of normalisation layers.

A layer divides by the root of its variance. So a variance that rounding takes below zero gives NaN,
and where a channel is nearly dead, even one step of error changes the model's outputs.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native.vectors import FLOATS
from .tensors import PRECISION, TensorInfo, as_float64, sample

# Names as PyTorch, Keras, Flax, Haiku and their optimizers have them, with "." for "/".
_WRAPPED = r"(_ema)?(:0|\.value|\.average|\.hidden)?$"
_STATISTIC = re.compile(rf"(^|[._])(mean|var|variance){_WRAPPED}")
_VARIANCE = re.compile(
    rf"(^|\.|running_|moving_)var(iance)?{_WRAPPED}|(exp_avg_sq|square_avg)$|(^|\.)nu\."
)
_MOST_CHANNELS = 2**16  # A larger tensor is no layer's statistic, whatever its name.
_CLEARLY_POSITIVE_SHARE = 0.1
_FIRST_VALUES = 1024


def normalisation_statistics(
    infos: Mapping[str, TensorInfo], base_of: Callable[[str], NDArray[Any] | None]
) -> set[str]:
    """The running means and variances of a model's normalisation layers.

    A list of arrays has no names to go by. There a variance is taken to be any vector whose base
    is all positive, and its mean to be the vector of the same shape before it.
    """
    found, previous = set(), None
    for name, info in infos.items():
        if info.dtype not in FLOATS or math.prod(info.shape) > _MOST_CHANNELS:
            previous = None
            continue
        if _STATISTIC.search(_dotted(name)):
            found.add(name)
        elif _is_nameless_variance(name, info.shape, base_of(name)):
            found.add(name)
            if previous is not None and infos[previous].shape == info.shape:
                found.add(previous)
        previous = name
    return found


def is_named_variance(name: str) -> bool:
    return _VARIANCE.search(_dotted(name)) is not None


def is_surely_variance(name: str, shape: tuple[int, ...], base: NDArray[Any] | None) -> bool:
    """By its name and its base alone."""
    if is_named_variance(name):
        return base is None or not has_negative(base)
    return _is_nameless_variance(name, shape, base)


def rounded_below_zero(
    name: str, dtype: str, mean: NDArray[Any], base: NDArray[Any] | None, bound: float
) -> float:
    """How far rounding took a mean below zero, if it is a variance or a second moment; else 0.

    Second moments go by many names, or by none. So any tensor counts as one that has no negative
    value beyond the error `bound`, and shows that it is meant to be positive: by its name, by its
    base, or by many values that clearly are.
    """
    if base is not None and has_negative(base):
        return 0.0
    # The cast to the dtype rounds too.
    bound = bound * (1 + 2.0**-7) + 2.0 ** PRECISION[dtype][1]
    some = as_float64(sample(mean), dtype)
    if (some < -bound).any():  # This settles nearly every other tensor, without a pass over it.
        return 0.0
    depth = -float(as_float64(mean[_signed(mean) < 0], dtype).min(initial=0))
    if not 0 < depth <= bound:
        return 0.0
    is_positive = (
        is_named_variance(name)
        or (base is not None and bool(base.any()))
        or np.mean(some > bound) >= _CLEARLY_POSITIVE_SHARE
    )
    return depth if is_positive else 0.0


def has_negative(values: NDArray[Any]) -> bool:
    """For flat floats in their `STORAGE` dtype. Minus zero is not negative."""
    bits = _signed(values)
    minus_zero = np.iinfo(bits.dtype).min
    parts = [bits[:_FIRST_VALUES]]  # Most tensors have one here, so the rest is never fetched.
    if bits.size > _FIRST_VALUES:
        parts += [sample(bits), bits]
    return any(((part < 0) & (part != minus_zero)).any() for part in parts)


def raise_to_zero(values: NDArray[Any]) -> None:
    """In place, for floats in their `STORAGE` dtype."""
    np.maximum(_signed(values), 0, out=_signed(values))


def _signed(values: NDArray[Any]) -> NDArray[Any]:
    """A float's bits, as an integer that has the float's sign."""
    return values.view(f"i{values.itemsize}")


def _is_nameless_variance(name: str, shape: tuple[int, ...], base: NDArray[Any] | None) -> bool:
    is_nameless = _dotted(name).rpartition(".")[2].removeprefix("arr_").isdigit()
    if not is_nameless or len(shape) != 1 or base is None:
        return False
    return bool(base.any()) and not has_negative(base)


def _dotted(name: str) -> str:
    return name.replace("/", ".")
