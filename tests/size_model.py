"""A slow, plain model of sizes and of exact changes. The C code must give the same bytes."""

import math
from fractions import Fraction

import change_model
import numpy as np
from change_model import stream

SIZE_UNITS = 2**256  # in a size of 1
EXACT_UNITS = 2**64  # in a change of 1
DRAW_BYTES = 80


def allowance(dtype, largest, peak):
    """The `A` of a size: room for the largest dither."""
    peak = peak or math.inf
    if dtype == "float16":
        return min(largest, peak * 2.0**-11 + 2.0**-25)
    if dtype == "bfloat16":
        return min(largest, peak * 2.0**-8 + 2.0**-134)
    return 0.0


def least_size(dtype, largest, peak, weight):
    return math.ceil(weight * Fraction(largest + allowance(dtype, largest, peak)) * SIZE_UNITS)


def blurred(least, seed, index):
    draw = int.from_bytes(stream(seed, (64 << 68) + index * DRAW_BYTES, DRAW_BYTES), "little")
    return least + draw * math.ceil(Fraction(least, 8)) // 256**DRAW_BYTES


def scale_of(size):
    """The least double that is not below the size."""
    nearest = size / SIZE_UNITS
    is_below = Fraction(nearest) * SIZE_UNITS < size
    return math.nextafter(nearest, math.inf) if is_below else nearest


def exact_dithers(change, seed, first):
    """`first` counts the exact changes that come before this tensor's."""
    count = change.values.size
    if change.values.itemsize != 2:
        return [0.0] * count
    draws = np.frombuffer(stream(seed, (32 << 68) + 4 * first, 4 * count), "<i4").tolist()
    ranges = change_model.dither_ranges(change._replace(dither=change_model.largest(change)))
    return [
        math.trunc(Fraction(a * ((2 * draw + 1) / 2**32)) * EXACT_UNITS) / EXACT_UNITS
        for a, draw in zip(ranges, draws, strict=True)
    ]


def two_doubles(change, seed, first=0):
    """Each value's change as a double, and what that double lacks."""
    values = change_model.numbers(change.values, change.dtype)
    origins = change_model.numbers(change_model.origins(change), change.dtype)
    columns = values, origins, exact_dithers(change, seed, first), change_model.same_bits(change)
    pairs = []
    for value, origin, dither, unchanged in zip(*columns, strict=True):
        if unchanged and not math.isfinite(value):
            pairs.append((0.0, 0.0))
        else:
            exact = Fraction(value + dither) - Fraction(origin)
            pairs.append((float(exact), float(exact - Fraction(float(exact)))))
    return pairs


def exact_words(change, weight, seed, first=0):
    return [
        sum(round(weight * Fraction(term) * EXACT_UNITS) for term in pair)
        for pair in two_doubles(change, seed, first)
    ]
