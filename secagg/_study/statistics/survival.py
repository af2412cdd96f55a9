"""A life table for each group, and the log-rank test within sites.

| sum       | reveals, for all sites together and for each group                               |
| --------- | -------------------------------------------------------------------------------- |
| the first | its rows and events                                                              |
| the next  | its events and censorings in each interval, however few                          |
|           | its observed less its expected events, and their covariance, over all exact times |

`min_cell` covers only a group's totals. An interval with one event shows that some patient of that
group had it then, as any published curve does.

An interval holds its start and not its end. A row that is censored in it counts as half at risk:
Kaplan-Meier on rounded times would count it whole, and overstate survival.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..._base.checks import real
from ..._base.errors import AnalysisError
from ..._tables.columns import Codes, Floats
from ..description import Description, check_keys
from .cells import check_events, pooled_counts
from .describe import ALL
from .newton import NORMAL_95
from .questions import Analysis, OwnRows, Question, Steps, both

MOST_INTERVALS = 1000
_MANY_ROWS = 20
_LEAST_VARIANCE = 1e-9  # in the log-rank test; any less is rounding


class Survival(Analysis):
    def __init__(self, settings: Mapping[str, Any], description: Description) -> None:
        check_keys(settings, required=["kind", "time", "event", "every"], optional=["by"])
        self.time = description.time(settings["time"])
        self.event = description.yes_or_no("event", settings["event"])
        self.by = description.category("by", settings["by"]) if "by" in settings else None
        self.every = real("every", settings["every"], 1e-100, 1e100)
        self._factors = () if self.by is None else (self.by,)
        self.groups = (ALL,) if self.by is None else self.by.levels
        self.needed, self.times = (self.time, self.event, *self._factors), (self.time,)
        self._min_cell = description.min_cell
        every = Fraction(str(self.every))  # so that three times 0.1 is the 0.3 of a table
        intervals = min(math.floor(Fraction(str(self.time.bounds[1])) / every) + 1, MOST_INTERVALS)
        self._ends = np.array([float(every * number) for number in range(1, intervals + 1)])

    def in_words(self) -> str:
        words = (
            f"a life table of {self.time.name} to {self.event.name}={self.event.levels[1]}, in "
            f"intervals of {self.every:g}, in which censored rows count as half at risk, with 95% "
            "log-log intervals from Greenwood's variance"
        )
        if self.by is None:
            return words
        return f"{words}; by {self.by.name}, with the log-rank test on exact times within sites"

    def reveals(self) -> str:
        return (
            "each interval's events and censorings, even a single one, since min_cell covers only "
            "each group's totals"
        )

    def counts(self) -> Steps[None]:
        of_groups = check_events(self._factors, self.event, self._min_cell)
        yield from both(of_groups, self._check_intervals())

    def values(self, counts: None, rows: int, sites: int) -> Steps[pd.DataFrame]:
        table, test = yield from both(self._life_tables(), self._log_rank())
        table.attrs.update({"events": int(table["events"].sum()), **test})
        # Half at risk is right for rows that leave all through an interval, and not all at once.
        is_abrupt = (table["censored"] > table["at_risk"] / 2) & (table["censored"] >= _MANY_ROWS)
        if (doubtful := table["time"][is_abrupt & (table["events"] > 0)]).size:
            table.attrs["cautions"] = [
                f"most rows at risk are censored in the interval that ends at {doubtful.min():g}. "
                "If follow-up ends there for all, the curve's drop may be up to twice too large"
            ]
        return table

    def _check_intervals(self) -> Steps[None]:
        (beyond,) = yield Question(1, lambda rows: (rows[self.time] >= self._ends[-1]).sum())
        if beyond:
            raise AnalysisError(
                f"some times lie beyond {MOST_INTERVALS:,} intervals of {self.every:g}; make every "
                "larger"
            )

    def _groups_of(self, rows: OwnRows) -> Codes:
        return np.zeros(rows.count, np.int64) if self.by is None else rows[self.by].astype(np.int64)

    def _life_tables(self) -> Steps[pd.DataFrame]:
        shape = len(self.groups), 2, len(self._ends)

        def cell_of(rows: OwnRows) -> Any:
            intervals = np.searchsorted(self._ends, rows[self.time], side="right")
            places = self._groups_of(rows), rows[self.event].astype(np.int64), intervals
            return np.ravel_multi_index(places, shape)

        totals = yield from pooled_counts(shape, cell_of)
        of_groups = zip(self.groups, totals, strict=True)
        tables = [_life_table(group, self._ends, *counts) for group, counts in of_groups]
        return pd.concat(tables, ignore_index=True)

    def _log_rank(self) -> Steps[dict[str, float]]:
        if self.by is None:
            return {}
        size = len(self.groups)
        totals = yield Question(size + size * size, self._log_rank_sums)
        excess, covariance = totals[:size], totals[size:].reshape(size, size)
        # Groups that never meet within a site cannot be compared, which costs a degree of freedom.
        variances, directions = np.linalg.eigh(covariance)
        is_real = variances > _LEAST_VARIANCE * max(variances.max(), 1)
        degrees = int(is_real.sum())
        statistic = float(((excess @ directions[:, is_real]) ** 2 / variances[is_real]).sum())
        return {
            "log_rank": statistic if degrees else math.nan,
            "log_rank_degrees": degrees,
            "log_rank_p_value": float(special.chdtrc(degrees, statistic)) if degrees else math.nan,
        }

    def _log_rank_sums(self, rows: OwnRows) -> Floats:
        times, groups, is_event = rows[self.time], self._groups_of(rows), rows[self.event] == 1
        event_times, events = np.unique(times[is_event], return_counts=True)
        at_risk = np.empty((len(self.groups), len(event_times)))
        for group, line in enumerate(at_risk):
            own = np.sort(times[groups == group])
            line[:] = len(own) - np.searchsorted(own, event_times)
        everyone = at_risk.sum(0)
        shares = at_risk / everyone
        excess = np.bincount(groups[is_event], minlength=len(self.groups)) - shares @ events
        spread = events * (everyone - events) / np.maximum(everyone - 1, 1)  # hypergeometric
        covariance = np.diag(shares @ spread) - (shares * spread) @ shares.T
        return np.concatenate([excess, covariance.ravel()])


def _life_table(group: str, ends: Floats, censored: Codes, events: Codes) -> pd.DataFrame:
    """It stops with the group's last row. An interval for a survival of 0 or 1 is undefined."""
    used = np.flatnonzero(censored + events)[-1] + 1
    censored, events = censored[:used], events[:used]
    at_risk = (censored + events)[::-1].cumsum()[::-1]
    exposed = at_risk - censored / 2
    survival = np.cumprod(1 - events / exposed)
    with np.errstate(divide="ignore", invalid="ignore"):
        greenwood = np.cumsum(events / (exposed * (exposed - events)))
        power = np.exp(NORMAL_95 * np.sqrt(greenwood) / -np.log(survival))
        is_defined = (survival > 0) & (survival < 1)
        lower, upper = (np.where(is_defined, survival**each, np.nan) for each in (power, 1 / power))
    return pd.DataFrame(
        {
            "group": group,
            "time": ends[:used],
            "at_risk": at_risk,
            "events": events,
            "censored": censored,
            "survival": survival,
            "lower": lower,
            "upper": upper,
        }
    )
