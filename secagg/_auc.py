"""The area under the ROC curve of all sites' rows together, from histograms that can be summed.

Each site counts its rows in bins of log-odds, the members of a class apart from the other rows. The
sums of those counts give the AUC that the rows would have if all in one bin were tied.

Exact sums show the score of every row to within a bin, and whether it is a member. They do not show
which row that is, or at which site.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.float64]

# Log-odds up to 93 in steps of 0.2% of their size, and of 0.0001 near zero.
_MIDDLE = np.sinh(np.linspace(-8, 8, 8191)) / 16
# From there to a million in steps of 4%, for models that are very sure of themselves.
_TAIL = np.geomspace(_MIDDLE[-1], 1e6, 257)[1:]
FINE_EDGES = np.concatenate([-_TAIL[::-1], _MIDDLE, _TAIL])


def histograms(log_odds: NDArray[Any], is_member: NDArray[Any], edges: NDArray[Any]) -> Counts:
    """The other rows' counts, and under them the members'. Each row adds 1 to one count."""
    bins = np.searchsorted(edges, log_odds)
    sides = bins[~is_member], bins[is_member]
    return np.array([np.bincount(side, minlength=len(edges) + 1) for side in sides], np.float64)


def shares_below(counts: Counts) -> Counts:
    """For each bin, the share of the rows that are in lower ones, with half of its own."""
    return np.asarray((counts.cumsum() - counts / 2) / counts.sum())


def area(others: Counts, members: Counts, noise: float = 0.0) -> tuple[float, float] | None:
    """The chance that a member outranks another row, and its deviation under the counts' noise.

    None if a side is empty, or lost in the noise.
    """
    if min(others.sum(), members.sum()) <= 3 * noise * math.sqrt(len(others)):
        return None
    below, above = shares_below(others), shares_below(members)
    chance = float(members @ below / members.sum())
    slopes = np.concatenate([(below - chance) / members.sum(), (1 - above - chance) / others.sum()])
    return chance, noise * float(np.linalg.norm(slopes))


def most_error(others: Counts, members: Counts) -> float:
    """How far the bins can have moved `area`: a pair in one bin counts 1/2, and may be 0 or 1."""
    return float(others @ members / (others.sum() * members.sum()) / 2)
