"""The mean and spread of features over all sites, from secure sums alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import simulate

Floats = NDArray[np.float64]


def secure_moments(rows: Mapping[str, Floats], **options: Any) -> tuple[Floats, Floats]:
    """Return each column's mean and standard deviation (1 for a constant), given rows by site.

    Squares are summed second, centred and divided by the column's mean size: raw ones would
    overflow for timestamps, vanish for tiny units and cancel where the spread is small.
    """
    counts = [len(own) for own in rows.values()]

    def average(per_site: list[Floats]) -> Floats:
        updates = dict(zip(rows, per_site, strict=True))
        return np.asarray(simulate(updates, counts, **options).mean)

    mean, size = average([np.stack([x.mean(0), np.abs(x).mean(0)]) for x in rows.values()])
    size = np.where(size > 0, size, 1)
    variance = average([np.square((x - mean) / size).mean(0) for x in rows.values()])
    return mean, np.where(variance > 0, np.sqrt(variance) * size, 1)
