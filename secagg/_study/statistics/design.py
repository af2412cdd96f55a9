"""A model's terms, and the columns of its design. Terms are names, so nothing is evaluated."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._base.checks import quoted
from ..._base.errors import AnalysisError, UsageError
from ..._tables.columns import Floats
from ..description import Column, Description
from .moments import Moments, moments
from .questions import OwnRows, Steps, together

Term = tuple[Column, ...]

MOST_REGRESSORS = 200
_LARGEST_BOUND = 1e300


class Regressor(NamedTuple):
    """A product of numbers, and of indicators that a category has one of its levels."""

    columns: Term
    levels: tuple[int | None, ...]

    @property
    def name(self) -> str:
        return ":".join(
            column.name if level is None else f"{column.name}={column.levels[level]}"
            for column, level in zip(self.columns, self.levels, strict=True)
        )

    @property
    def bounds(self) -> tuple[float, float]:
        largest = [max(map(abs, column.bounds)) for column in self.columns if not column.levels]
        bound = min(math.prod(largest), _LARGEST_BOUND)
        return -bound, bound

    def values(self, rows: OwnRows) -> Floats:
        product = np.ones(rows.count)
        for column, level in zip(self.columns, self.levels, strict=True):
            product *= rows[column] if level is None else rows[column] == level
        return product


class Design:
    """A category's first level is the reference. There is no intercept, as each site has its own.

    Attributes:
        columns: all that the terms name.
        factors: each term's categories, for those terms that have any.
        groupings: the categories that share a term with a number.
    """

    def __init__(
        self, written: object, description: Description, outcomes: Sequence[Column]
    ) -> None:
        self._terms = _terms(written, description)
        self.columns = tuple(dict.fromkeys(column for term in self._terms for column in term))
        if both := [column.name for column in outcomes if column in self.columns]:
            raise UsageError(f"{quoted(both)} is what the model explains, so it cannot be a term")
        if sum(math.prod(map(len, _levels(term))) for term in self._terms) > MOST_REGRESSORS:
            raise UsageError(f"a model has at most {MOST_REGRESSORS} coefficients; use fewer terms")
        self.regressors = [
            Regressor(term, levels)
            for term in self._terms
            for levels in itertools.product(*_levels(term))
        ]
        self.names = [regressor.name for regressor in self.regressors]
        factors = (tuple(column for column in term if column.levels) for term in self._terms)
        self.factors = list(dict.fromkeys(filter(None, factors)))
        with_numbers = [term for term in self._terms if not all(column.levels for column in term)]
        self.groupings = tuple(column for term in with_numbers for column in term if column.levels)

    def in_words(self) -> str:
        return ", ".join(":".join(column.name for column in term) for term in self._terms)

    def standardise(self, rows: int) -> Steps[list[Moments]]:
        """Its sums reveal each regressor's mean and deviation."""
        found = yield from together(
            moments(regressor.values, regressor.bounds, rows) for regressor in self.regressors
        )
        for name, each in zip(self.names, found, strict=True):
            if not each.deviation:
                raise AnalysisError(f"the term {name!r} is the same in every row; leave it out")
        return found

    def matrix(self, rows: OwnRows, scaling: Sequence[Moments]) -> Floats:
        """A line for each regressor, in its pooled deviations from its pooled mean."""
        lines = np.empty((len(self.regressors), rows.count))
        for line, regressor, (mean, deviation) in zip(lines, self.regressors, scaling, strict=True):
            line[:] = (regressor.values(rows) - mean) / deviation
        return lines


def _levels(term: Term) -> list[Sequence[int | None]]:
    return [range(1, len(column.levels)) if column.levels else [None] for column in term]


def _terms(written: object, description: Description) -> list[Term]:
    if not (isinstance(written, list) and written and all(isinstance(t, str) for t in written)):
        raise UsageError('terms must list columns, as in ["age", "sex", "age:sex"]')
    terms: dict[frozenset[Column], Term] = {}
    for text in written:
        names = [text] if description.has_column(text) else text.split(":")
        term = tuple(description.column("a term", name) for name in names)
        if len(set(term)) < len(term):
            raise UsageError(
                f"the term {text!r} repeats a column; give a square a column of its own"
            )
        if frozenset(term) in terms:
            raise UsageError(f"the term {text!r} is there twice")
        terms[frozenset(term)] = term
    for term in terms.values():
        for part in itertools.combinations(term, len(term) - 1):
            if part and frozenset(part) not in terms:
                whole, lacking = (":".join(column.name for column in t) for t in (term, part))
                raise UsageError(f"the term {whole!r} needs the term {lacking!r} too")
    return list(terms.values())
