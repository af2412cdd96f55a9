"""Counting rows by their levels, and the rules for a cell that holds too few.

A sum over one patient is that patient's value, however many sites add their zeros to it. So counts
come first, and the sites send values only for cells whose pooled count is at least `min_cell`. The
server does see the small counts themselves.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ..._base.checks import quoted
from ..._base.errors import AnalysisError
from ..._tables.columns import Booleans, Codes
from ..description import Column
from .questions import OwnRows, Question, Steps


def cross_table(columns: Sequence[Column]) -> Steps[Codes]:
    """The pooled rows with each combination of the categories' levels. No row may lack one."""
    shape = [len(column.levels) for column in columns]
    totals = yield Question(math.prod(shape), partial(_count, columns))
    return totals.astype(np.int64).reshape(shape)


def is_small(counts: Codes, min_cell: int) -> Booleans:
    return (counts > 0) & (counts < min_cell)


def check_levels(counts: Codes, columns: Sequence[Column], what: str, min_cell: int) -> None:
    """Refuse unless each combination of the columns' levels has `min_cell` of `what`."""
    if (counts >= min_cell).all():
        return
    if not columns:
        raise AnalysisError(f"the sites together have fewer than {min_cell} {what}")
    cell = np.argwhere(counts < min_cell)[0]
    levels = (f"{c.name!r} is {c.levels[level]!r}" for c, level in zip(columns, cell, strict=True))
    raise AnalysisError(
        f"the sites together have fewer than {min_cell} {what} where {' and '.join(levels)}; merge "
        "that level with another, or do without the column"
    )


def check_events(columns: Sequence[Column], event: Column, min_cell: int) -> Steps[Codes]:
    """Refuse a level with too few rows or events. Return the cross-table, with `event` last."""
    counts = yield from cross_table([*columns, event])
    check_levels(counts.sum(-1), columns, "rows", min_cell)
    check_levels(counts[..., 1], columns, "events", min_cell)
    return counts


def check_cross_table(counts: Codes, columns: Sequence[Column], min_cell: int) -> None:
    if is_small(counts, min_cell).any():
        raise AnalysisError(
            f"the cross-table of {quoted(column.name for column in columns)} has a cell of 1 to "
            f"{min_cell - 1} rows, whose values the model's sums could show; merge some levels, or "
            "leave one of these columns out"
        )


def _count(columns: Sequence[Column], rows: OwnRows) -> Codes:
    cells, size = np.zeros(rows.count), 1
    for column in columns:
        cells = cells * len(column.levels) + rows[column]
        size *= len(column.levels)
    return np.bincount(cells.astype(np.int64), minlength=size)
