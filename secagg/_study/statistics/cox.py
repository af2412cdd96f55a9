"""Cox regression, stratified by site, with Efron's rule for ties.

| sum       | reveals, for all sites together                                             |
| --------- | --------------------------------------------------------------------------- |
| the first | each level's rows and events                                                |
| the next  | the mean and deviation of each regressor, and of the times                  |
| then      | the log-likelihood, its gradient and its Hessian, at each of Newton's steps |
| the last  | the same gradient and Hessian, with each event weighted by its time         |

Each site's risk sets hold only its own rows, and no sum has a number for each time. A model with
one baseline for all sites would need sums over risk sets. Two neighbouring ones differ by a single
patient, so they would give that patient's covariates away.

The last sum gives the score test that a coefficient changes linearly with time. It is that of R's
`cox.zph(fit, transform = "identity", terms = FALSE)`.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from ..._tables.columns import Booleans, Floats
from ..description import Description, check_keys
from .cells import check_events
from .design import Design
from .moments import Moments, moments
from .newton import Maximum, Point, estimates, from_upper_half, maximise, upper_half
from .questions import Analysis, OwnRows, Question, Steps, all_checks, both

# Log hazards are clipped to this distance from their median, so that exp cannot overflow. A row so
# far out already outweighs all others in its risk sets, or weighs nothing, so no result changes.
_WIDEST_LOG_HAZARD = 300
_LEAST_INFORMATION = 1e-9  # as a share: with less, the events' times are too alike for the test


class Cox(Analysis):
    def __init__(self, settings: Mapping[str, Any], description: Description) -> None:
        check_keys(settings, required=["kind", "time", "event", "terms"])
        self.time = description.time(settings["time"])
        self.event = description.yes_or_no("event", settings["event"])
        self.design = Design(settings["terms"], description, [self.time, self.event])
        self.needed, self.times = (self.time, self.event, *self.design.columns), (self.time,)
        self.groupings, self._min_cell = self.design.groupings, description.min_cell

    def in_words(self) -> str:
        return (
            f"Cox regression of {self.time.name} to {self.event.name}={self.event.levels[1]} on "
            f"{self.design.in_words()}, stratified by site, with Efron's rule for ties, 95% Wald "
            "intervals, and a score test of each term's proportional hazards against linear time"
        )

    def reveals(self) -> str:
        return (
            "each level's rows and events, the mean and SD of each term and of the times, and the "
            "likelihood with its gradient and Hessian at each step of the fit and for the test"
        )

    def counts(self) -> Steps[int]:
        """Return the events."""
        found = yield from all_checks(
            check_events(factors, self.event, self._min_cell)
            for factors in [(), *self.design.factors]
        )
        return int(found[0][1])

    def values(self, counts: int, rows: int, sites: int) -> Steps[pd.DataFrame]:
        of_times = moments(lambda own: own[self.time], self.time.bounds, rows)
        scaling, times = yield from both(self.design.standardise(rows), of_times)
        fit = yield from maximise(partial(self._point, scaling), self.design.names, rows)
        deviations = np.array([each.deviation for each in scaling])
        errors = np.sqrt(np.diagonal(fit.covariance))
        table = estimates(self.design.names, fit.coefficients / deviations, errors / deviations)
        table["ph_p_value"] = yield from self._test_proportions(scaling, times, fit)
        table.attrs["events"] = counts
        return table

    def _risk_sets(
        self, scaling: Sequence[Moments], coefficients: Floats, rows: OwnRows
    ) -> "_RiskSets":
        order = np.argsort(rows[self.time], kind="stable")
        x = self.design.matrix(rows, scaling).take(order, axis=1)
        return _RiskSets(x, rows[self.time][order], rows[self.event][order] == 1, coefficients)

    def _point(self, scaling: Sequence[Moments], coefficients: Floats, rows: OwnRows) -> Point:
        if not rows[self.event].any():
            return Point.zero(len(coefficients))
        sets = self._risk_sets(scaling, coefficients, rows)
        evenly = np.ones(len(sets.event_times))
        return Point(sets.likelihood, sets.gradient(evenly), sets.information(evenly))

    def _test_proportions(
        self, scaling: Sequence[Moments], times: Moments, fit: Maximum
    ) -> Steps[Floats]:
        size = len(fit.coefficients)
        length = 2 * size + size * (size + 1) // 2

        def answer(rows: OwnRows) -> Floats:
            if not rows[self.event].any():
                return np.zeros(length)
            sets = self._risk_sets(scaling, fit.coefficients, rows)
            when = (sets.event_times - times.mean) / (times.deviation or 1.0)
            squared, linear = sets.information(when * when), sets.information(when)
            return np.concatenate([sets.gradient(when), np.diagonal(squared), upper_half(linear)])

        totals = yield Question(length, answer, [*fit.coefficients, *times])
        score, own, half = np.split(totals, [size, 2 * size])
        shared = from_upper_half(half, size)
        # What the fitted coefficients leave of the information on each one's change with time.
        left = own - np.diagonal(shared @ fit.covariance @ shared)
        left = np.where(left > _LEAST_INFORMATION * own, left, np.nan)
        return np.asarray(special.chdtrc(1, score * score / left))


class _RiskSets:
    """One site's rows, in order of time, with a line of `x` for each regressor.

    Efron's rule gives each event a risk set of its own. For the l-th of d events at one time,
    counted from 0, it lacks the share l / d of each of those d rows.
    """

    def __init__(self, x: Floats, times: Floats, is_event: Booleans, coefficients: Floats) -> None:
        self._x = x - x.mean(1, keepdims=True)  # This changes no result, and keeps the sums small.
        log_hazards = coefficients @ self._x
        log_hazards -= np.median(log_hazards)
        log_hazards = log_hazards.clip(-_WIDEST_LOG_HAZARD, _WIDEST_LOG_HAZARD)
        self._hazards, self._events = np.exp(log_hazards), np.flatnonzero(is_event)
        self.event_times = times[self._events]
        # For each time with events: its first event. For each event: the number of its time.
        _, self._firsts, self._ties, tied = np.unique(
            self.event_times, return_index=True, return_inverse=True, return_counts=True
        )
        self._shares = (np.arange(len(self._events)) - self._firsts[self._ties]) / tied[self._ties]
        self._starts = np.searchsorted(times, self.event_times)  # each event's first row at risk
        self._totals = self._over_sets(self._hazards)
        self._means = self._over_sets(self._x * self._hazards) / self._totals
        self.likelihood = float(log_hazards[self._events].sum() - np.log(self._totals).sum())

    def gradient(self, weights: Floats) -> Floats:
        """With a weight for each event."""
        return np.asarray((self._x.take(self._events, axis=1) - self._means) @ weights)

    def information(self, weights: Floats) -> Floats:
        """The weighted sum of each risk set's covariance.

        Their second moments are added up row by row, from each row's part in all its sets.
        """
        of_event = weights / self._totals
        of_row = np.bincount(self._starts, of_event, len(self._hazards)).cumsum()
        of_row[self._events] -= self._over_ties(of_event * self._shares)
        second_moments = (self._x * (of_row * self._hazards)) @ self._x.T
        return np.asarray(second_moments - (self._means * weights) @ self._means.T)

    def _over_sets(self, of_rows: Floats) -> Floats:
        """For each event, the sum over its risk set, along the last axis."""
        from_here_on = of_rows[..., ::-1].cumsum(-1)[..., ::-1]
        tied = self._over_ties(of_rows.take(self._events, axis=-1))
        return np.asarray(from_here_on[..., self._starts] - self._shares * tied)

    def _over_ties(self, of_events: Floats) -> Floats:
        """For each event, the sum over all events at its time."""
        return np.add.reduceat(of_events, self._firsts, axis=-1).take(self._ties, axis=-1)
