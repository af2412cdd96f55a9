"""Table 1: each column's counts, and each number's mean, deviation and quartiles, by group.

| sum       | reveals, for all sites together and for each group           |
| --------- | ------------------------------------------------------------ |
| the first | each level's count, and how many rows lack each column       |
| the next  | a number's `moments`, in a cell of `min_cell` rows or more   |
| then      | the search for its `quartiles`, in a cell of twice that many |

The table has a column's total beside its groups, and so would give a hidden cell away by a
subtraction. Two rules prevent that. If one of a column's counts is small, all of them are hidden.
And the cells whose values stay at the sites hold no row at all, or `min_cell` rows together.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..._base.checks import quoted
from ..._base.errors import UsageError
from ..._tables.columns import Booleans, Codes, Floats
from ..description import Column, Description, check_keys
from .cells import is_small, pooled_counts
from .moments import Moments, Values, moments
from .quartiles import grid_step, quartiles
from .questions import Analysis, OwnRows, Steps, together

ALL = "(all)"  # in place of a group
_WITHOUT_DIFFERENCE = None, 0  # all rows, and the first group, from which the others differ
_FIGURES = ("count", "missing", "share", "mean", "sd", "q1", "median", "q3", "smd")

Line = dict[str, Any]  # of the table
Summary = dict[str, float]  # of a number, in one cell


class Describe(Analysis):
    def __init__(self, settings: Mapping[str, Any], description: Description) -> None:
        check_keys(settings, required=["kind"], optional=["by"])
        self.by = description.category("by", settings["by"]) if "by" in settings else None
        if self.by is not None and ALL in self.by.levels:
            raise UsageError(f"the table calls all rows {ALL!r}, so no level of by can be that")
        # A row in no group would be the total less all the groups.
        self.needed = self.groupings = () if self.by is None else (self.by,)
        self.groups = () if self.by is None else self.by.levels
        self.columns, self._min_cell = description.columns, description.min_cell

    def in_words(self) -> str:
        words = "counts and shares of each category, and each number's mean, SD and quartiles"
        if self.by is None:
            return words
        return f"{words}, by {self.by.name}, with standardised differences from {self.groups[0]}"

    def reveals(self) -> str:
        return (
            "all of those counts, small ones too, and how many values are below each point that "
            "the search for a quartile tries"
        )

    def counts(self) -> Steps[list[Codes]]:
        return together(map(self._counts_of, self.columns))

    def values(self, counts: list[Codes], rows: int, sites: int) -> Steps[pd.DataFrame]:
        of_column = dict(zip(self.columns, counts, strict=True))
        numbers = [column for column in self.columns if not column.levels]
        found = yield from together(self._number(each, of_column[each][:, 0]) for each in numbers)
        summaries = dict(zip(numbers, found, strict=True))
        lines = []
        for column, its_counts in of_column.items():
            if column.levels:
                lines += self._category_lines(column, its_counts)
            else:
                lines += self._number_lines(column, its_counts, summaries[column])
        table = pd.DataFrame(lines, columns=["column", "level", "group", *_FIGURES])
        table.attrs["quartile_steps"] = {
            column.name: each[None]["step"] for column, each in summaries.items() if each
        }
        if coarse := [column.name for column, each in summaries.items() if _is_coarse(each)]:
            table.attrs["cautions"] = [
                f"the quartiles of {quoted(coarse)} are only upper bounds, as their grid is coarse "
                "beside them. Give the column a tighter range, or have the sites give its log"
            ]
        return table.astype(dict.fromkeys(_FIGURES, float))

    def _counts_of(self, column: Column) -> Steps[Codes]:
        """A line for each group. It has each level's rows, or a number's, and last the gaps."""
        shape = len(self.groups) or 1, (len(column.levels) or 1) + 1

        def cell_of(rows: OwnRows) -> Floats:
            values = rows[column]
            cells = np.where(np.isnan(values), shape[1] - 1, values if column.levels else 0)
            return cells if self.by is None else cells + rows[self.by] * shape[1]

        return pooled_counts(shape, cell_of)

    def _number(self, column: Column, present: Codes) -> Steps[dict[int | None, Summary]]:
        """By group, and under None for all rows, for the cells whose values may leave the sites."""
        sizes: dict[int | None, int] = {None: int(present.sum())}
        if sizes[None] < self._min_cell:
            return {}
        if self.by is not None:
            for group in np.flatnonzero(_may_show(present, self._min_cell)):
                sizes[int(group)] = int(present[group])
        cells = [(partial(self._values_in, column, group), size) for group, size in sizes.items()]
        found = yield from together(moments(cell, column.bounds, size) for cell, size in cells)
        step = grid_step(column.range, found[0])
        quarters = yield from together(
            self._quartiles(cell, size, each, step)
            for (cell, size), each in zip(cells, found, strict=True)
        )
        return {
            group: _summary(sizes[group], each, its_quarters, step)
            for group, each, its_quarters in zip(sizes, found, quarters, strict=True)
        }

    def _quartiles(
        self, cell: Values, size: int, found: Moments, step: Fraction
    ) -> Steps[list[float]]:
        """With the mean and the deviation, the quartiles of five rows would give all five."""
        if size < 2 * self._min_cell:
            return [math.nan] * 3
        return (yield from quartiles(cell, size, found, step))

    def _values_in(self, column: Column, group: int | None, rows: OwnRows) -> Floats:
        is_in = ~np.isnan(rows[column])
        if self.by is not None and group is not None:
            is_in &= rows[self.by] == group
        return np.compress(is_in, rows[column])

    def _shown(self, column: Column, counts: Codes) -> dict[int | None, Floats]:
        """The counts of all rows, and of each group. If one is small, all are NaN."""
        shown = counts.astype(float)
        if is_small(counts, self._min_cell).any():
            shown[:] = np.nan
        groups = range(0 if column is self.by else len(self.groups))
        return {None: shown.sum(0), **{group: shown[group] for group in groups}}

    def _line(self, column: Column, level: str, group: int | None, **figures: float) -> Line:
        name = ALL if group is None else self.groups[group]
        return {"column": column.name, "level": level, "group": name, **figures}

    def _number_lines(
        self, column: Column, counts: Codes, summaries: Mapping[int | None, Summary]
    ) -> list[Line]:
        lines = []
        for group, (present, gaps) in self._shown(column, counts).items():
            own, first = summaries.get(group, {}), summaries.get(0)
            line = self._line(column, "", group, count=present, missing=gaps, **own)
            if group not in _WITHOUT_DIFFERENCE and own and first:
                spread = math.hypot(own["sd"], first["sd"]) / math.sqrt(2)
                line["smd"] = _ratio(own["mean"] - first["mean"], spread)
            lines.append(line)
        return lines

    def _category_lines(self, column: Column, counts: Codes) -> list[Line]:
        shown, lines = self._shown(column, counts), []
        for index, level in enumerate(column.levels):
            shares = {group: _ratio(each[index], each[:-1].sum()) for group, each in shown.items()}
            for group, each in shown.items():
                share = shares[group]
                line = self._line(column, level, group, count=each[index], missing=each[-1])
                line["share"] = share
                if group not in _WITHOUT_DIFFERENCE:
                    spread = math.sqrt((share * (1 - share) + shares[0] * (1 - shares[0])) / 2)
                    line["smd"] = _ratio(share - shares[0], spread)
                lines.append(line)
        return lines


def _may_show(present: Codes, min_cell: int) -> Booleans:
    """The groups that are large enough. Another joins the small ones, if they are too few rows."""
    shown = present >= min_cell
    if 0 < present[~shown].sum() < min_cell:
        shown[min(np.flatnonzero(shown), key=lambda group: present[group])] = False
    return shown


def _summary(count: int, found: Moments, quarters: list[float], step: Fraction) -> Summary:
    q1, median, q3 = quarters
    sd = found.deviation if count > 1 else math.nan
    return {"mean": found.mean, "sd": sd, "q1": q1, "median": median, "q3": q3, "step": float(step)}


def _is_coarse(summaries: Mapping[int | None, Summary]) -> bool:
    """Whether the grid's step is over 1% of the median, and 5% of the interquartile range."""
    if not summaries:
        return False
    whole = summaries[None]
    size = max(abs(whole["median"]), 5 * (whole["q3"] - whole["q1"]))
    if size == 0:  # Most values are zero or just below it, so only the deviation gives a scale.
        return whole["step"] > whole["sd"] / 10 > 0
    return whole["step"] > size / 100


def _ratio(above: float, below: float) -> float:
    return above / below if below else math.nan
