"""A site's table, read against a study's declared columns. Nothing is guessed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..._base.checks import quoted as quoted_names
from ..._base.errors import UsageError
from ..._tables.cells import quoted
from ..._tables.columns import Booleans, Floats, TableColumn, category_key
from ..._tables.reader import FileOptions, read_table
from ..._tables.table import NotANumberError, Table
from ..description import Column

_IF_MISSING = "if it means missing, empty the cell, or have the study list it under missing"


@dataclass(frozen=True, repr=False, eq=False)
class Extract:
    """The declared columns, by name. A category's values are indices into its levels."""

    columns: dict[str, TableColumn]
    notes: list[str]

    @property
    def count(self) -> int:
        return len(next(iter(self.columns.values())).values)

    def only(self, rows: Booleans) -> "Extract":
        columns = {name: replace(c, values=c.values[rows]) for name, c in self.columns.items()}
        return Extract(columns, self.notes)

    def in_words(self) -> list[str]:
        """Each column's median or counts, by which an operator can see a wrong unit or code."""
        return [f"{name}: {_summary(column)}" for name, column in self.columns.items()]


def read_extract(path: Path, declared: Sequence[Column], options: FileOptions) -> Extract:
    """Raises `UsageError` that names the line, for the first cell that the study does not allow."""
    names = [column.name for column in declared]
    table = read_table(path, expect=names, **options)
    table = table.with_missing({column.name: column.missing for column in declared})
    columns = {}
    for column in declared:
        values = _levels(table, column) if column.levels else _numbers(table, column)
        levels = column.levels or None
        columns[column.name] = TableColumn(column.name, values, levels, column.as_written)
    return Extract(columns, table.notes_for(names))


def labelled_rows(extract: Extract, label: str, source: Path) -> Extract:
    """Without the rows that lack the label."""
    has_label = ~extract.columns[label].gaps
    if not has_label.any():
        raise UsageError(f"{source} has no row with a value for the label {quoted(label)}")
    if has_label.all():
        return extract
    note = f"{(~has_label).sum()} rows lack the label {quoted(label)}, and are left out"
    return replace(extract.only(has_label), notes=[*extract.notes, note])


def _numbers(table: Table, column: Column) -> Floats:
    try:
        values = table.numbers(column.name)
    except NotANumberError as error:  # Its own advice is a flag that a study does not have.
        cell = quoted(table.cells(column.name)[error.row])
        raise table.error(error.row, column.name, f"{cell} is no number; {_IF_MISSING}") from None
    low, high = column.bounds
    outside = np.flatnonzero((values < low) | (values > high))
    if outside.size:
        row, advice = int(outside[0]), "Check the unit" if column.range else "It needs a range"
        problem = (
            f"{values[row]:.10g} is not {column.in_words()} ({outside.size} of {len(values)} rows "
            f"are not). {advice}; {_IF_MISSING}"
        )
        raise table.error(row, column.name, problem)
    return values


def _levels(table: Table, column: Column) -> Floats:
    as_written, texts = column.as_written, table.texts(column.name)
    index_of = {category_key(level, as_written): at for at, level in enumerate(column.levels)}
    values: dict[str | None, float] = {None: np.nan}
    for cell in filter(None, dict.fromkeys(texts)):
        if (index := index_of.get(category_key(cell, as_written))) is None:
            problem = (
                f"{quoted(cell)} is none of the study's levels, {quoted_names(column.levels)}. "
                f"Recode it; {_IF_MISSING}"
            )
            raise table.error(texts.index(cell), column.name, problem)
        values[cell] = index
    return np.fromiter(map(values.get, texts), np.float64)


def _summary(column: TableColumn) -> str:
    present = column.values[~column.gaps]
    if not present.size:
        return "missing in every row"
    if column.categories is None:
        found = f"median {np.median(present):.6g}"
    else:
        counts = zip(column.holders(), column.categories, strict=True)
        found = ", ".join(f"{count} {quoted(level)}" for count, level in counts)
    gaps = int(column.gaps.sum())
    return f"{found}; {gaps} missing" if gaps else found
