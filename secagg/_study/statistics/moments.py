"""The mean and the deviation of some values over all sites. Its sums reveal just those two.

A sum has a fixed range and a fixed last place, and the values can be of any size. So they are first
measured in units of their declared range. If their spread is then too small to be precise, as under
a very loose range, they are measured again from the mean and in the deviation found so far.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..._tables.columns import Floats
from .questions import OwnRows, Question, Steps

Values = Callable[[OwnRows], Floats]  # without gaps

_UNITS = 2.0**16  # in a range. Squares stay under 2^32, so sums fit while rows times sites < 2^31.
_MOST_PASSES = 4  # A constant takes them all.
# A variance is good to 11 digits if it passes both of these. Otherwise there is another pass.
_LEAST_OF_SQUARE = 1e-4  # times the mean square, from which it is a difference
_LEAST_OF_UNIT = 1e-7  # in squared units
SIZES = 1e-30, 1e18  # The passes suffice for a range whose larger end is between these.


class Moments(NamedTuple):
    mean: float
    deviation: float  # a sample's, with n - 1


def moments(values: Values, bounds: tuple[float, float], count: int) -> Steps[Moments]:
    """`count` is the number of values at all sites, and at least 1."""
    low, high = bounds
    centre = min(max(0.0, low), high)  # Values tend to lie at the small end of a loose range.
    unit = max(high - centre, centre - low) / _UNITS
    for _ in range(_MOST_PASSES):
        totals = yield Question(2, partial(_sums, values, centre, unit), (centre, unit))
        mean, square = float(totals[0]) / count, float(totals[1]) / count
        variance = max(square - mean * mean, 0.0)
        centre += mean * unit
        deviation = math.sqrt(variance * count / max(count - 1, 1)) * unit
        if variance > max(_LEAST_OF_SQUARE * square, _LEAST_OF_UNIT):
            break
        # Three roundings may each have hidden some spread, and the next pass must not overflow.
        in_the_sum = unit * 2.0**-28  # its last place is 2^-64
        in_the_variance = unit * math.sqrt(square) * 2.0**-20  # a difference of two near numbers
        in_the_centre = abs(centre) * 2.0**-50
        unit = max(deviation, in_the_sum, in_the_variance, in_the_centre)
    return Moments(centre, deviation)


def _sums(values: Values, centre: float, unit: float, rows: OwnRows) -> tuple[float, float]:
    measured = (values(rows) - centre) / unit
    return measured.sum(), (measured * measured).sum()
