"""A trained classifier on all sites' held-out rows: its calibration, and its AUC with an interval.

| sum       | reveals, for all sites together and for each ranked class                          |
| --------- | ---------------------------------------------------------------------------------- |
| the first | how many rows have it; and how many get each chance, in steps of 12.5% in the odds |
| the next  | for up to ten bins: how many rows have the class, and their mean chance            |

The first sum only places the bins, each with `min_cell` rows or more. Labels are summed over
nothing finer. Rows in one bin count as tied, and the table says how far that can move the AUC.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ... import _auc
from ..._base.errors import AnalysisError
from ..._tables.columns import Codes, Floats
from .newton import NORMAL_95
from .questions import OwnRows, Question, Steps, together

_LABELS = "labels"
_ABOVE_EVEN = np.full(100, 9 / 8).cumprod()  # up to 130,000, with the same bits everywhere
_ODDS = np.concatenate([1 / _ABOVE_EVEN[::-1], [1.0], _ABOVE_EVEN])
_EDGES = np.log(_ODDS)
_MOST_BINS = 10
MOST_TIE_ERROR = 0.1  # Beyond it the bins say too little of the AUC, as for nearly equal chances.


def held_out_rows(labels: Floats, log_odds: Floats) -> OwnRows:
    """`log_odds` has a column for each class."""
    return OwnRows({_LABELS: labels} | {str(index): each for index, each in enumerate(log_odds.T)})


def calibration(classes: Sequence[str], min_cell: int) -> Steps[pd.DataFrame]:
    """A line for each bin of the second class or, with more than two, of each against the rest."""
    ranked = [1] if len(classes) == 2 else range(len(classes))
    found = yield from together(_of_class(index, classes[index], min_cell) for index in ranked)
    if not (tables := [table for table in found if table is not None]):
        raise AnalysisError(f"no class has {min_cell} held-out rows with it, and as many without")
    return pd.concat(tables, ignore_index=True)


def _of_class(index: int, name: str, min_cell: int) -> Steps[pd.DataFrame | None]:
    """None if too few rows have the class, or too few lack it."""

    def count(rows: OwnRows) -> Any:
        log_odds, members = rows.columns[str(index)], (rows.columns[_LABELS] == index).sum()
        steps = np.bincount(np.searchsorted(_EDGES, log_odds), minlength=len(_EDGES) + 1)
        return [np.isnan(log_odds).sum(), members, *steps]

    totals = yield Question(len(_EDGES) + 3, count)
    undefined, all_members, counts = totals[0], totals[1], totals[2:].astype(np.int64)
    if undefined:
        raise AnalysisError("the model gives no number for some held-out rows")
    if min(all_members, counts.sum() - all_members) < min_cell:
        return None
    starts = _starts(counts, min_cell)
    edges, sizes = _EDGES[starts[1:] - 1], np.add.reduceat(counts, starts)

    def sums(rows: OwnRows) -> Any:
        log_odds = rows.columns[str(index)]
        bins, is_member = np.searchsorted(edges, log_odds), rows.columns[_LABELS] == index
        return [
            np.bincount(bins, each, len(sizes)) for each in (is_member, special.expit(log_odds))
        ]

    totals = yield Question(2 * len(sizes), sums, starts.tolist())
    members, chances = totals.reshape(2, -1)
    lower, upper = _wilson(members, sizes)
    auc, auc_lower, auc_upper = _auc_with_interval(sizes - members, members)
    tie_error = _auc.most_error(sizes - members, members)
    if tie_error > MOST_TIE_ERROR:
        auc = auc_lower = auc_upper = math.nan
    return pd.DataFrame(
        {
            "class": name,
            "rows": sizes,
            "predicted": chances / sizes,
            "observed": members / sizes,
            "lower": lower,
            "upper": upper,
            "auc": auc,
            "auc_lower": auc_lower,
            "auc_upper": auc_upper,
            "tie_error": tie_error,
        }
    )


def _starts(counts: Codes, min_cell: int) -> Codes:
    """The first step of each bin.

    Bins with equal numbers of rows would put all of a rare class into the last one. So the model's
    own chances say how many rows with the class, and without it, to expect up to each step. A bin
    ends where the mean of those two shares passes another tenth.
    """
    chances = np.append(_ODDS / (1 + _ODDS), 1.0)
    members, others = (counts * chances).cumsum(), (counts * (1 - chances)).cumsum()
    shares = (members / (members[-1] or 1) + others / (others[-1] or 1)) / 2
    total, starts, before = int(counts.sum()), [0], 0
    for step, so_far in enumerate(counts.cumsum()):
        is_due = len(starts) < _MOST_BINS and shares[step] * _MOST_BINS >= len(starts)
        if is_due and min(so_far - before, total - so_far) >= min_cell:
            starts.append(step + 1)
            before = so_far
    return np.array(starts)


def _wilson(members: Floats, sizes: Codes) -> tuple[Floats, Floats]:
    square = NORMAL_95**2
    centre = (members + square / 2) / (sizes + square)
    reach = NORMAL_95 * np.sqrt(members * (sizes - members) / sizes + square / 4) / (sizes + square)
    return centre - reach, centre + reach


def _auc_with_interval(others: Floats, members: Floats) -> tuple[float, float, float]:
    """DeLong's variance, with the interval taken on the log-odds scale. NaN where undefined."""
    if min(others.sum(), members.sum()) < 2:
        return math.nan, math.nan, math.nan
    # The share of the other side that a row in each bin is ranked above.
    of_member, of_other = _auc.shares_below(others), _auc.shares_below(members)
    auc = float(members @ of_member / members.sum())
    variance = sum(
        counts @ (shares - mean) ** 2 / (counts.sum() - 1) / counts.sum()
        for counts, shares, mean in ((members, of_member, auc), (others, of_other, 1 - auc))
    )
    if not 0 < auc < 1:
        return auc, math.nan, math.nan
    reach = NORMAL_95 * math.sqrt(variance) / (auc * (1 - auc))
    lower, upper = special.expit(special.logit(auc) + np.array([-reach, reach]))
    return auc, lower, upper
