"""The secret noise that keeps a sum of 16-bit floats from splitting into its terms.

Such a float moves by a few whole units in its last place. Under distinct weights, nearly every
choice of those few units gives another sum, so an exact sum names each node's value. A node
therefore adds to each finite value a uniform number from -a to a, which fills the gaps between the
floats. `a` is the lesser of half the smaller gap to a neighbouring float, and the tensor's largest
change. So a value that no node changed still rounds back to itself, and a frozen tensor gets none.

libsecagg dithers narrow words. This module dithers exact ones, and bounds the effect on a mean.
"""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .tensors import PRECISION

HALF_FLOATS = ("float16", "bfloat16")
_EXACT_STEP = 2.0**-64
_MOST_CANCELLING = 4


def dithered(values: NDArray[np.float64], dtype: str, largest_change: float) -> NDArray[Any]:
    """The values of a 16-bit tensor, each plus its dither."""
    finite = np.isfinite(values)
    reach = np.minimum(_smaller_gaps(np.where(finite, values, 0), dtype) / 2, largest_change)
    draws = np.frombuffer(os.urandom(4 * values.size), np.int32)
    uniform = (draws + 0.5) / 2**31  # symmetric, and never -1 or 1
    # Cut towards zero, so that rounding to exact words cannot take it up to its reach.
    dither: NDArray[np.float64] = np.trunc(reach * uniform / _EXACT_STEP) * _EXACT_STEP
    return values + dither


def mean_dither_bound(dtype: str, peak: float, scale: float | None) -> float:
    """The most that the nodes' dithers add to a mean, whose greatest magnitude is `peak`.

    `scale` is the sum of the sizes over the total weight. Each size is at least twice its node's
    largest dither. A small tensor has none, and nothing tells how far its nodes' values cancel in
    the mean. Its bound holds if they are on average within `_MOST_CANCELLING` times the peak.
    """
    if scale is None:
        return most_half_gap(dtype, _MOST_CANCELLING * peak)
    return min(most_half_gap(dtype, peak + 2 * scale), scale / 2)


def most_half_gap(dtype: str, magnitude: float) -> float:
    """A bound on the dither of any value up to that magnitude."""
    digits, least_exponent = PRECISION[dtype]
    return math.ldexp(magnitude, -digits) + math.ldexp(1.0, least_exponent - 1)


def _smaller_gaps(values: NDArray[np.float64], dtype: str) -> NDArray[np.float64]:
    digits, least_exponent = PRECISION[dtype]
    # Below a power of two, the floats lie twice as close as above it.
    just_below = np.nextafter(np.abs(values), 0)
    exponents = np.where(values == 0, least_exponent, np.frexp(just_below)[1] - digits)
    gaps: NDArray[np.float64] = np.ldexp(1.0, np.maximum(exponents, least_exponent))
    return gaps
