"""Newton's method on a likelihood that is a sum over sites, and the table of its estimates.

Each sum reveals the pooled log-likelihood, its gradient and its information matrix (the negative
Hessian), at one set of coefficients. The server cannot choose those: they start at zero, and each
follows from the last checked sum.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from ..._base.errors import AnalysisError
from ..._tables.columns import Floats
from .questions import OwnRows, Question, Steps

MOST_STEPS = 25
TOLERANCE = 1e-6  # for the coefficients of standardised columns
NORMAL_95 = float(special.ndtri(0.975))

_ROUNDING = 1e-12  # the share of a sum that may be rounding
_LEAST_PIVOT = 1e-9  # the share of a term's information that earlier terms must leave to it
_WILDEST_STEP = 1e6  # Beyond it, a site's likelihood could overflow the sum.


class Point(NamedTuple):
    likelihood: float
    gradient: Floats
    information: Floats

    @classmethod
    def zero(cls, size: int) -> "Point":
        """That of a site whose rows say nothing about the coefficients."""
        return cls(0.0, np.zeros(size), np.zeros((size, size)))


class Maximum(NamedTuple):
    coefficients: Floats
    covariance: Floats
    likelihood: float


PointAt = Callable[[Floats, OwnRows], Point]  # one site's part, at those coefficients


class _SingularError(Exception):
    def __init__(self, index: int) -> None:
        self.index = index


def maximise(point_at: PointAt, names: Sequence[str], rows: int) -> Steps[Maximum]:
    """Raises `AnalysisError`, with the term's name, if the likelihood has no single maximum."""
    coefficients = np.zeros(len(names))
    best = yield from _pooled(point_at, coefficients)
    _check_terms(best.information, names, rows)
    step, is_halved = _step_from(best), False
    for _ in range(MOST_STEPS):
        if np.abs(step).max() > _WILDEST_STEP:
            break
        point = yield from _pooled(point_at, coefficients + step)
        # A step that is small only through halving shows nothing.
        is_last = not is_halved and np.abs(step).max() < TOLERANCE
        is_halved = point.likelihood < best.likelihood - _ROUNDING * abs(best.likelihood)
        if is_halved and not is_last:
            step = step / 2
            continue
        coefficients, best = coefficients + step, point
        try:
            if is_last:
                return Maximum(coefficients, _inverse(best.information), best.likelihood)
            step = _step_from(best)
        except _SingularError:
            break
    name = names[int(np.abs(step).argmax())]
    raise AnalysisError(
        f"the fit did not settle within {MOST_STEPS} steps, and {name!r} moved most. It may "
        "predict the outcome perfectly in some rows; leave it out or, for a category, merge levels"
    )


def estimates(
    names: Sequence[str], values: Floats, errors: Floats, degrees: int | None = None
) -> pd.DataFrame:
    """With 95% Wald intervals: by Student's t if there are `degrees` of freedom, else normal."""
    below = -np.abs(values / errors)
    if degrees is None:
        reach, tail = NORMAL_95, special.ndtr(below)
    else:
        reach, tail = special.stdtrit(degrees, 0.975), special.stdtr(degrees, below)
    return pd.DataFrame(
        {
            "term": names,
            "estimate": values,
            "std_error": errors,
            "lower": values - reach * errors,
            "upper": values + reach * errors,
            "p_value": 2 * tail,
        }
    )


def upper_half(matrix: Floats) -> Floats:
    return matrix[np.triu_indices(len(matrix))]


def from_upper_half(half: Floats, size: int) -> Floats:
    matrix, (lines, columns) = np.empty((size, size)), np.triu_indices(size)
    matrix[lines, columns] = matrix[columns, lines] = half
    return matrix


def _pooled(point_at: PointAt, coefficients: Floats) -> Steps[Point]:
    size = len(coefficients)
    answer = partial(_packed, point_at, coefficients)
    totals = yield Question(1 + size + size * (size + 1) // 2, answer, coefficients.tolist())
    return Point(float(totals[0]), totals[1 : 1 + size], from_upper_half(totals[1 + size :], size))


def _packed(point_at: PointAt, coefficients: Floats, rows: OwnRows) -> Floats:
    likelihood, gradient, information = point_at(coefficients, rows)
    return np.concatenate([[likelihood], gradient, upper_half(information)])


def _check_terms(information: Floats, names: Sequence[str], rows: int) -> None:
    for name, own in zip(names, np.diagonal(information), strict=True):
        if own <= _ROUNDING * rows:
            raise AnalysisError(
                f"the term {name!r} is constant within every site that adds to the fit, so its "
                "effect cannot be told from the sites'; leave it out"
            )
    try:
        _inverse(information)
    except _SingularError as error:
        raise AnalysisError(
            f"within the sites, the term {names[error.index]!r} follows from the terms before it; "
            "leave one of them out"
        ) from None


def _step_from(point: Point) -> Floats:
    return _solve(point.information, point.gradient[:, None])[:, 0]


def _inverse(matrix: Floats) -> Floats:
    return _solve(matrix, np.eye(len(matrix)))


def _solve(matrix: Floats, right: Floats) -> Floats:
    """Gauss-Jordan elimination. LAPACK's would give other last bits on other machines."""
    work = np.hstack([matrix, right])
    for index, at_first in enumerate(np.diagonal(matrix)):
        if work[index, index] <= _LEAST_PIVOT * abs(at_first):
            raise _SingularError(index)
        line = work[index] / work[index, index]
        work -= work[:, index, None] * line
        work[index] = line
    return work[:, len(matrix) :]
