"""Tensors' sizes in a sized round, and the ranges and steps that follow from their sums.

A node's size for a tensor is its weight times its largest change. Sizes travel masked, so the
aggregator learns only their sum, the tensor's scale. No sum of changes exceeds the scale, so it
gives a range in which narrow words cannot wrap. Each node first blurs its size by a secret factor,
from 1 to under 1.125, so that the scale cannot be split into its terms. The factor fills every
lower bit. Otherwise an exact sum of a large and a small size could still be split.

A size is a whole number of units of 2^-256, so that sizes add and compare exactly. libsecagg draws
sizes, and turns them into scales.
"""

import math
from fractions import Fraction
from typing import Any

from .._base.errors import UsageError

BITS = (8, 16, 32)
UNSIZED_VALUES = 256  # the size of a tensor this small would tell too much about its values
_UNITS = 1 << 256  # in a size of 1
MIN_RANGE, MAX_RANGE = 1 / _UNITS, 2.0**250
MARGIN = 2  # a tensor's scale may grow this much from one round to the next without a second sum
_FADING = 0.98  # the share of a large scale that is still remembered one round later
# The memory never stands for more than so many times the latest scale, as that costs precision.
_MOST_REMEMBERED = {8: 2, 16: 6, 32: 6}
_STALE = 32  # a range that is so many times its scale is worth summing again, if it is also coarse
_STEPS_A_NODE = 32  # with fewer in a scale, rounding is over a twentieth of a typical mean change


def checked_bits(bits: Any) -> int:
    if not hasattr(bits, "__index__") or bits not in BITS:
        raise UsageError(f"bits must be 8, 16 or 32, not {bits!r}")
    return int(bits)


def room_in(size: bytes, largest: float, weight: int) -> float:
    """How much may be added to a change of `largest`, without passing its size. Rounded down."""
    if not weight:
        return 0.0
    room = Fraction(int.from_bytes(size, "little"), _UNITS * weight) - Fraction(largest)
    return float(room) if float(room) <= room else math.nextafter(float(room), 0)


def range_for(scale: float) -> float:
    """The range for a tensor that had this scale. One that did not move gets none, so no words."""
    if scale == 0:
        return 0.0
    return min(max(MARGIN * scale, MIN_RANGE), MAX_RANGE)


def scale_for(range_: float) -> float:
    """Undoes `range_for`."""
    return range_ / MARGIN


def next_scale(measured: float, range_: float, bits: int) -> float:
    """What the next round is to expect of a tensor. It follows from the request and the sum.

    Under SGD the largest change has a heavy tail, so a large scale is remembered for a while.
    """
    remembered = min(_FADING * scale_for(range_), _MOST_REMEMBERED[bits] * measured)
    return max(measured, remembered)


def is_stale(scale: float, range_: float, step: float, nodes: int) -> bool:
    """Whether a range was so much too large that the sum is mostly rounding."""
    return 0 < scale < min(range_ / _STALE, _STEPS_A_NODE * nodes * step)


def levels(bits: int, nodes: int, slack: int) -> int:
    """The steps in a range. Each node's rounding may add one, and the scheme `slack` more."""
    count: int = 2 ** (bits - 1) - 1 - nodes - slack
    if count < 1:
        raise UsageError(
            f"a sum over {nodes:,} nodes needs more room than words of {bits} bits have; use "
            f"bits={2 * bits}, or a smaller cohort"
        )
    return count
