"""The discrete Gaussian sampler, in plain numbers. It shares no code with libsecagg."""

from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import accumulate

import numpy as np
from change_model import stream

ONE, BATCH, LEVEL_BYTES = 2**112, 256, 113 * 32


def true_chances(variance, reach):
    """The chances of 0 to `reach`, to the context's precision."""
    twice = Decimal(2 * Fraction(variance).numerator) / Fraction(variance).denominator
    weights = [(-Decimal(x * x) / twice).exp() for x in range(reach + 1)]
    total = 2 * sum(weights) - 1
    return [weight / total for weight in weights]


def table(variance):
    """Entry i is the chance that |x| > i, in units of 2^-112."""
    with localcontext() as context:
        context.prec = 70
        chances = true_chances(variance, 500)
        return [round((1 + chances[0] - 2 * within) * ONE) for within in accumulate(chances[:256])]


def tables(variance):
    """The table of each draw that a sample takes, the top one first."""
    variance, levels = Fraction(variance), 0
    while variance >= 400:
        variance, levels = (variance - 80) / 16, levels + 1
    return [table(variance), *[table(80)] * levels]


def draws(seed, width, number):
    """The u and the sign of each sample, from one level's part of the stream."""
    planes = np.frombuffer(stream(seed, (width << 100) + number * LEVEL_BYTES, LEVEL_BYTES), "u1")
    bits = np.unpackbits(planes.reshape(113, 1, 32), axis=1, bitorder="little").reshape(113, BATCH)
    numbers = [int.from_bytes(np.packbits(each, bitorder="little"), "little") for each in bits.T]
    return [(number % ONE, -1 if number >= ONE else 1) for number in numbers]


def batch(tables, seed, width, number):
    """Samples 256 * number and on, for words of `width` bytes."""
    totals = [0] * BATCH
    for level, entries in enumerate(tables):
        for i, (u, sign) in enumerate(draws(seed, width, number * len(tables) + level)):
            totals[i] = 4 * totals[i] + sign * sum(u < entry for entry in entries)
    return totals
