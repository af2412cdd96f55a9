"""Quartiles, by bisection on pooled counts.

A quartile lies between two neighbouring values in sorted order, and is interpolated as in R and
pandas. Each of those is found to one step of a grid. A sum reveals how many values of all sites are
at most one point of the grid, for up to six points. No histogram, minimum or maximum is summed.
"""

import math
from fractions import Fraction
from functools import partial

import numpy as np

from .moments import Moments, Values
from .questions import OwnRows, Question, Steps

_MOST_STEPS = 10_000
# By Cantelli's inequality, the values around a quartile are within 1.74 deviations of the mean.
_REACH = 2


def grid_step(declared: tuple[float, float] | None, found: Moments) -> Fraction:
    """The least power of ten that gives at most 10,000 steps over the range.

    Without a declared range, it is the one in which the quartiles must lie.
    """
    if declared is not None:
        width = Fraction(str(declared[1])) - Fraction(str(declared[0]))
    else:
        width = Fraction(2 * _REACH * found.deviation or abs(found.mean) or 1)
    step = Fraction(1)
    while step * _MOST_STEPS < width:
        step *= 10
    while step / 10 * _MOST_STEPS >= width:
        step /= 10
    return step


def quartiles(values: Values, count: int, found: Moments, step: Fraction) -> Steps[list[float]]:
    places = [(count - 1) * quarters / 4 for quarters in (1, 2, 3)]
    ranks = sorted({rounded(place) for place in places for rounded in (math.floor, math.ceil)})
    # The value of each rank is above the point `low` of the grid, and at most the point `high`.
    mean, reach = Fraction(found.mean), Fraction(_REACH * found.deviation)
    low = dict.fromkeys(ranks, math.floor((mean - reach) / step) - 1)
    high = dict.fromkeys(ranks, math.ceil((mean + reach) / step) + 1)
    while middles := {r: (low[r] + high[r]) // 2 for r in ranks if high[r] - low[r] > 1}:
        points = [float(middle * step) for middle in middles.values()]
        at_most = yield Question(len(points), partial(_count_up_to, values, points), points)
        for (rank, middle), counted in zip(middles.items(), at_most, strict=True):
            if counted > rank:
                high[rank] = middle
            else:
                low[rank] = middle
    sorted_values = [float(high[rank] * step) for rank in ranks]
    return [float(each) for each in np.interp(places, ranks, sorted_values)]


def _count_up_to(values: Values, points: list[float], rows: OwnRows) -> list[int]:
    own = values(rows)
    return [int(np.count_nonzero(own <= point)) for point in points]
