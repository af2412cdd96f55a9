"""Logistic and linear regression, adjusted for site.

| sum       | reveals, for all sites together                                                  |
| --------- | -------------------------------------------------------------------------------- |
| the first | each level's rows and events, and the cross-table of every two terms' categories |
| the next  | the mean and deviation of each regressor, and of an outcome that is a number     |
| then      | the log-likelihood, its gradient and its Hessian, at each of Newton's steps      |

Each site fits its own intercept at the current coefficients, and keeps it. It then centres its
columns on their own means, under the working weights. That is exactly the fit with a dummy for each
site, but no sum has an entry for any one site.

The Hessian's entry for two terms is a sum over the rows that have both. With one such row it is
that patient's value, so a small cell in any cross-table refuses the model.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special

from ..._base.errors import AnalysisError, UsageError
from ..._tables.columns import Floats
from ..description import Description, check_keys
from .cells import check_cross_table, check_events, check_levels, cross_table
from .design import Design, Term
from .moments import Moments, moments
from .newton import Point, estimates, maximise
from .questions import Analysis, OwnRows, Steps, all_checks, both

_LEAST_RESIDUAL = 1e-16  # of the outcome's variance; any less is rounding
_LEAST_WEIGHT = 1e-300  # After a wild step, all of a site's weights could be zero.


class Glm(Analysis):
    def __init__(self, settings: Mapping[str, Any], description: Description) -> None:
        check_keys(settings, required=["kind", "family", "outcome", "terms"])
        if settings["family"] not in ("binomial", "gaussian"):
            raise UsageError('family must be "binomial" or "gaussian"')
        self.is_binomial = settings["family"] == "binomial"
        find = description.yes_or_no if self.is_binomial else description.number
        self.outcome = find(f"the outcome of a {settings['family']} model", settings["outcome"])
        self.design = Design(settings["terms"], description, [self.outcome])
        self.needed, self._min_cell = (self.outcome, *self.design.columns), description.min_cell
        self.groupings = self.design.groupings

    def in_words(self) -> str:
        outcome, kind = self.outcome.name, "linear"
        if self.is_binomial:
            outcome, kind = f"{outcome}={self.outcome.levels[1]}", "logistic"
        return (
            f"{kind} regression of {outcome} on {self.design.in_words()}, with an intercept for "
            f"each site and 95% {'Wald' if self.is_binomial else 't'} intervals"
        )

    def reveals(self) -> str:
        return (
            "the cross-tables of its categories, each term's mean and SD, and the likelihood with "
            "its gradient and Hessian at each step of the fit"
        )

    def counts(self) -> Steps[int | None]:
        """Return the events, if the outcome has any."""
        factors = self.design.factors
        crossed = dict.fromkeys(_union(*pair) for pair in itertools.combinations(factors, 2))
        of_levels = [self._check_levels(each) for each in [(), *factors]]
        of_cells = [check_cross_table(each, self._min_cell) for each in crossed]
        found = yield from all_checks([*of_levels, *of_cells])
        events: int | None = found[0]
        return events

    def values(self, counts: int | None, rows: int, sites: int) -> Steps[pd.DataFrame]:
        names, degrees = self.design.names, rows - sites - len(self.design.names)
        if degrees < 1:
            raise AnalysisError("it has as many coefficients as rows, with one for each site")
        of_outcome = self._standardise_outcome(rows)
        scaling, outcome = yield from both(self.design.standardise(rows), of_outcome)
        fit = yield from maximise(partial(self._point, scaling, outcome), names, rows)
        units = outcome.deviation / np.array([each.deviation for each in scaling])
        variances = np.diagonal(fit.covariance)
        if self.is_binomial:
            table = estimates(names, fit.coefficients * units, np.sqrt(variances) * units)
            table.attrs["events"] = counts
            return table
        residual_variance = -2 * fit.likelihood / degrees
        if residual_variance < _LEAST_RESIDUAL:
            raise AnalysisError(
                "the terms give the outcome exactly, so there is nothing to estimate"
            )
        errors = np.sqrt(variances * residual_variance)
        return estimates(names, fit.coefficients * units, errors * units, degrees)

    def _check_levels(self, factors: Term) -> Steps[int | None]:
        if not self.is_binomial:
            check_levels((yield from cross_table(factors)), factors, "rows", self._min_cell)
            return None
        counts = yield from check_events(factors, self.outcome, self._min_cell)
        # A sum over these rows is that over all rows, less that over the events.
        check_levels(counts[..., 0], factors, "rows without the event", self._min_cell)
        return int(counts[..., 1].sum())

    def _standardise_outcome(self, rows: int) -> Steps[Moments]:
        if self.is_binomial:
            return Moments(0.0, 1.0)
        found = yield from moments(lambda own: own[self.outcome], self.outcome.bounds, rows)
        if not found.deviation:
            raise AnalysisError(f"the outcome {self.outcome.name!r} is the same in every row")
        return found

    def _point(
        self, scaling: Sequence[Moments], outcome: Moments, coefficients: Floats, rows: OwnRows
    ) -> Point:
        y = (rows[self.outcome] - outcome.mean) / outcome.deviation
        # With one outcome only, the site's intercept is infinite and explains all of its rows.
        if not rows.count or (self.is_binomial and y.min() == y.max()):
            return Point.zero(len(coefficients))
        x = self.design.matrix(rows, scaling)
        own_fit = _logistic if self.is_binomial else _linear
        likelihood, residuals, weights = own_fit(y, coefficients @ x)
        x -= (x @ weights / weights.sum())[:, None]
        return Point(likelihood, x @ residuals, (x * weights) @ x.T)


def _union(first: Term, second: Term) -> Term:
    return tuple(dict.fromkeys([*first, *second]))


def _linear(y: Floats, offset: Floats) -> tuple[float, Floats, Floats]:
    """The log-likelihood at a variance of 1, the residuals and the weights."""
    residuals = y - offset
    residuals -= residuals.mean()
    return -float(residuals @ residuals) / 2, residuals, np.ones(len(y))


def _logistic(y: Floats, offset: Floats) -> tuple[float, Floats, Floats]:
    """As `_linear`. The intercept is the one that predicts as many events as the site has."""
    events, odds = y.sum(), special.logit(y.mean())
    intercept = optimize.brentq(
        lambda value: special.expit(value + offset).sum() - events,
        odds - offset.max() - 1,
        odds - offset.min() + 1,
        xtol=1e-14,
        maxiter=500,
    )
    signs = 2 * y - 1
    margins = signs * (intercept + offset)
    missed = special.expit(-margins)  # the chance of the outcome that the row did not have
    weights = np.maximum(missed * special.expit(margins), _LEAST_WEIGHT)
    return float(special.log_expit(margins).sum()), signs * missed, weights
