"""The centre and spread of features over all sites, from secure sums alone. NaN is a gap."""

import math
from collections.abc import Sequence

import numpy as np

from .columns import Booleans, Floats
from .sums import ExactSums, NoisySums

# The shares of the privacy that finding the columns' sizes takes, and each step after it.
_SIZE_SHARE, _STEP_SHARE, _STEPS = 0.12, 0.03, 6
_OCTAVES = np.arange(-40, 64)
_USUAL_OCTAVES = (_OCTAVES >= -2) & (_OCTAVES < 10)
_SIGNIFICANT = 4  # deviations of the noise
_REACH_IN_DEVIATIONS = 1.5  # where a normal column's clipped distances have a mean of one half


def secure_moments(rows: Sequence[Floats], sums: ExactSums) -> tuple[Floats, Floats]:
    """Return each column's mean and standard deviation (1 for a constant), given rows by site.

    Squares are summed second, centred and divided by the column's mean size: raw ones would
    overflow for timestamps, vanish for tiny units and cancel where the spread is small.
    """
    counts = [len(own) for own in rows]
    firsts = [np.stack([_mean(x), _mean(np.abs(x)), (~np.isnan(x)).mean(0)]) for x in rows]
    mean, size, present = sums.mean(firsts, counts)
    present = np.where(present > 0, present, 1)
    mean, size = mean / present, np.where(size > 0, size, 1)
    variance = sums.mean([_mean(np.square((x - mean) / size)) for x in rows], counts) / present
    return mean, np.where(variance > 0, np.sqrt(variance) * size, 1)


def _mean(values: Floats) -> Floats:
    return np.asarray(np.nansum(values, 0) / len(values))


def noisy_moments(rows: Sequence[Floats], sums: NoisySums) -> tuple[Floats, Floats, Booleans]:
    """Return each column's centre and spread, and whether the noise hid even its size.

    Nothing bounds a column beforehand. A histogram of its powers of two gives a first range, and
    each step clips the values to the range so far, and moves and resizes it.
    """
    width, count = rows[0].shape[1], sum(map(len, rows))
    counts, noise = sums.total([_by_octave(x) for x in rows], math.sqrt(width), _SIZE_SHARE)
    zeros, octaves = counts[:, 0], counts[:, 1:]
    pairs = octaves + np.pad(octaves[:, 1:], ((0, 0), (0, 1)))
    hidden = pairs.max(1) < _SIGNIFICANT * math.sqrt(2) * noise
    pairs[np.ix_(hidden, ~_USUAL_OCTAVES)] = -math.inf
    size = 2.0 ** _OCTAVES[pairs.argmax(1)]
    # Where many values are zero, the range would shrink around them and lose the others.
    least = np.where(zeros > count / 4, size / 2, 0)
    centre, reach = np.zeros(width), 2 * size
    for _ in range(_STEPS):
        per_site = [_offsets(x, centre, reach) for x in rows]
        totals, noise = sums.total(per_site, math.sqrt(2 * width), _STEP_SHARE)
        trust = 1 / (1 + (2 * noise / count) ** 2)
        shift, excess = (trust * totals / count).clip(-1, 1)
        centre = centre + reach * shift
        # A range that has moved far may have missed the values, so it must not shrink yet.
        factor = np.maximum(1 + excess - np.abs(shift) / 2, max(0.15, noise / count))
        reach = np.maximum(reach * np.minimum(factor, 2), least)
    return centre, reach / _REACH_IN_DEVIATIONS, hidden


def _by_octave(values: Floats) -> Floats:
    """A row adds 1 to one bin of each column. The first bin is for zero."""
    bins = len(_OCTAVES) + 1
    octave = np.frexp(np.nan_to_num(values))[1].clip(_OCTAVES[0], _OCTAVES[-1]) - _OCTAVES[0]
    places = np.where(values == 0, 0, octave + 1) + bins * np.arange(values.shape[1])
    counts = np.bincount(places[~np.isnan(values)], minlength=bins * values.shape[1])
    return counts.reshape(-1, bins).astype(np.float64)


def _offsets(values: Floats, centre: Floats, reach: Floats) -> Floats:
    """A row adds two numbers within [-1, 1] for each column."""
    with np.errstate(over="ignore"):
        offsets = ((values - centre) / reach).clip(-1, 1)
    return np.stack([np.nansum(offsets, 0), np.nansum(2 * np.abs(offsets) - 1, 0)])
