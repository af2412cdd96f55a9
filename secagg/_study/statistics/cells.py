"""Counting rows by their levels, and the rules for a cell that holds too few.

A sum over one patient is that patient's value, however many sites add their zeros to it. So counts
come first, and the sites send values only for cells whose pooled count is at least `min_cell`. The
server does see the small counts themselves.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._base.errors import AnalysisError
from ..._tables.columns import Booleans, Codes, Floats
from ..description import Column
from .questions import OwnRows, Question, Steps

_MOST_NAMED = 6  # cells in one error


def pooled_counts(shape: Sequence[int], cell_of: Callable[[OwnRows], Any]) -> Steps[Codes]:
    """The pooled rows in each cell of an array. `cell_of` gives each row's flat index in it."""
    size = math.prod(shape)

    def count(rows: OwnRows) -> Codes:
        return np.bincount(cell_of(rows).astype(np.int64), minlength=size)

    totals = yield Question(size, count)
    return totals.astype(np.int64).reshape(shape)


def cross_table(columns: Sequence[Column]) -> Steps[Codes]:
    """The pooled rows with each combination of the categories' levels. No row may lack one."""

    def cell_of(rows: OwnRows) -> Floats:
        cells = np.zeros(rows.count)
        for column in columns:
            cells = cells * len(column.levels) + rows[column]
        return cells

    return pooled_counts([len(column.levels) for column in columns], cell_of)


def is_small(counts: Codes, min_cell: int) -> Booleans:
    return (counts > 0) & (counts < min_cell)


def check_levels(counts: Codes, columns: Sequence[Column], what: str, min_cell: int) -> None:
    """Refuse unless each combination of the columns' levels has `min_cell` of `what`."""
    if (counts >= min_cell).all():
        return
    where = f" where {_in_words(counts < min_cell, columns)}" if columns else ""
    raise AnalysisError(f"the sites together have fewer than {min_cell} {what}{where}")


def check_events(columns: Sequence[Column], event: Column, min_cell: int) -> Steps[Codes]:
    """Refuse a level with too few rows or events. Return the cross-table, with `event` last."""
    counts = yield from cross_table([*columns, event])
    check_levels(counts.sum(-1), columns, "rows", min_cell)
    check_levels(counts[..., 1], columns, "events", min_cell)
    return counts


def check_cross_table(columns: Sequence[Column], min_cell: int) -> Steps[None]:
    """Refuse a cell that has some rows, but too few."""
    if (small := is_small((yield from cross_table(columns)), min_cell)).any():
        raise AnalysisError(
            f"the sites together have 1 to {min_cell - 1} rows where {_in_words(small, columns)}"
        )


def check_unlike(first: Column, second: Column, min_cell: int) -> Steps[None]:
    """Refuse two levels of nearly the same rows, as one's sums less the other's show the rest.

    That is so for the arm that was assigned and the one that was given, with a single crossover.
    """
    counts = yield from cross_table([first, second])
    in_one_only = counts.sum(1, keepdims=True) + counts.sum(0, keepdims=True) - 2 * counts
    is_summed = (counts.sum(1, keepdims=True) >= min_cell) & (counts.sum(0) >= min_cell)
    if (is_small(in_one_only, min_cell) & is_summed).any():
        raise AnalysisError(
            f"a level of {first.name!r} and one of {second.name!r} differ in only 1 to "
            f"{min_cell - 1} rows, so their sums would give those away"
        )


def _in_words(is_chosen: Booleans, columns: Sequence[Column]) -> str:
    cells = [
        " and ".join(f"{c.name!r} is {c.levels[at]!r}" for c, at in zip(columns, cell, strict=True))
        for cell in np.argwhere(is_chosen)[:_MOST_NAMED]
    ]
    if is_chosen.sum() > _MOST_NAMED:
        cells.append("in further cells")
    return ", or ".join(cells)
