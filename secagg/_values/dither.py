"""The secret noise that keeps a sum of 16-bit floats from splitting into its terms.

Such a float moves by a few whole units in its last place. Under distinct weights, nearly every
choice of those few units gives another sum, so an exact sum names each node's value. A node
therefore adds to each finite value a uniform number from -a to a, which fills the gaps between the
floats. `a` is the lesser of half the smaller gap to a neighbouring float, and the tensor's largest
change. So a value that no node changed still rounds back to itself, and a frozen tensor gets none.

libsecagg adds the dither, and leaves room for it in a size. This module bounds its part in a mean.
"""

import math

from .tensors import PRECISION

HALF_FLOATS = ("float16", "bfloat16")
_MOST_CANCELLING = 4


def mean_dither_bound(dtype: str, peak: float, scale: float | None) -> float:
    """The most that the nodes' dithers add to a mean, whose greatest magnitude is `peak`.

    `scale` is the sum of the sizes over the total weight. Each size is at least twice its node's
    largest dither. A small tensor has none, and nothing tells how far its nodes' values cancel in
    the mean. Its bound holds if they are on average within `_MOST_CANCELLING` times the peak.
    """
    if scale is None:
        return _most_half_gap(dtype, _MOST_CANCELLING * peak)
    return min(_most_half_gap(dtype, peak + 2 * scale), scale / 2)


def _most_half_gap(dtype: str, magnitude: float) -> float:
    """A bound on the dither of any value up to that magnitude."""
    digits, least_exponent = PRECISION[dtype]
    return math.ldexp(magnitude, -digits) + math.ldexp(1.0, least_exponent - 1)
