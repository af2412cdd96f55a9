"""A trained classifier on all sites' held-out rows: its calibration, and its AUC with an interval.

| sum       | reveals, for all sites together and for each ranked class                     |
| --------- | ----------------------------------------------------------------------------- |
| the first | how many rows get each chance, in steps of 12.5% in the odds, without a label |
| the next  | for up to ten bins: how many rows have the class, and their mean chance       |

The first sum only places the bins, each with `min_cell` rows or more. Labels are summed over
nothing finer. Rows in one bin count as tied, which lowers an AUC a little.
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


def held_out_rows(labels: Floats, log_odds: Floats) -> OwnRows:
    """`log_odds` has a column for each class."""
    return OwnRows({_LABELS: labels} | {str(index): each for index, each in enumerate(log_odds.T)})


def calibration(classes: Sequence[str], min_cell: int) -> Steps[pd.DataFrame]:
    """A line for each bin of the second class or, with more than two, of each against the rest."""
    ranked = [1] if len(classes) == 2 else range(len(classes))
    tables = yield from together(_of_class(index, classes[index], min_cell) for index in ranked)
    return pd.concat(tables, ignore_index=True)


def _of_class(index: int, name: str, min_cell: int) -> Steps[pd.DataFrame]:
    def count(rows: OwnRows) -> Any:
        log_odds = rows.columns[str(index)]
        places = np.searchsorted(_EDGES, log_odds)
        return [np.isnan(log_odds).sum(), *np.bincount(places, minlength=len(_EDGES) + 1)]

    totals = yield Question(len(_EDGES) + 2, count)
    if totals[0]:
        raise AnalysisError("the model gives no number for some held-out rows")
    counts = totals[1:].astype(np.int64)
    if counts.sum() < 2 * min_cell:
        raise AnalysisError(f"the sites together hold out fewer than {2 * min_cell} rows")
    starts = _starts(counts, min_cell)
    edges, sizes = _EDGES[starts[1:] - 1], np.add.reduceat(counts, starts)

    def sums(rows: OwnRows) -> Any:
        log_odds = rows.columns[str(index)]
        bins, is_member = np.searchsorted(edges, log_odds), rows.columns[_LABELS] == index
        return [
            np.bincount(bins, each, len(sizes)) for each in (is_member, special.expit(log_odds))
        ]

    members, chances = (yield Question(2 * len(sizes), sums, starts.tolist())).reshape(2, -1)
    lower, upper = _wilson(members, sizes)
    auc, auc_lower, auc_upper = _auc_with_interval(sizes - members, members)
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
        }
    )


def _starts(counts: Codes, min_cell: int) -> Codes:
    """The first step of each bin.

    The bins hold equal shares of the expected rows with the class, and of those without, on
    average. With equal numbers of rows, a rare class would be all in one bin, and lose its ranks.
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
    if len(members) < 2 or min(others.sum(), members.sum()) < 2:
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
