"""A table's columns, as texts or as numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .._base.errors import UsageError
from .cells import Number, column_key, is_missing, parse_number, quoted


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """Columns are found by name, whatever its letter case, spaces and underscores."""

    source: str
    names: Sequence[str]
    columns: Sequence[Sequence[str]]
    lines: Sequence[int]  # where each row starts in the file, from 1
    separator: str
    decimal: str | None
    notes: Sequence[str]  # what was skipped or guessed, for the user to see
    _parsed: dict[int, dict[str, Number | None]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self._indices

    def texts(self, name: str) -> list[str | None]:
        """Return a column's cells, with None for the missing."""
        return [None if is_missing(cell) else cell for cell in self.columns[self._index(name)]]

    def cells(self, name: str) -> Sequence[str]:
        """Return a column's cells as they are written."""
        return self.columns[self._index(name)]

    def has_numbers(self, name: str) -> bool:
        return any(self._distinct(self._index(name)).values())

    def unit(self, name: str) -> str | None:
        """Return the sign, such as % or $, that a column's numbers have. None without numbers."""
        return next((n.unit for n in self._distinct(self._index(name)).values() if n), None)

    def is_numeric(self, name: str) -> bool:
        """Tell whether a column is meant as numbers: most of the cells that it has are."""
        return self._is_numeric(self._index(name))

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Return a column's numbers, with NaN for the missing. Any other text is an error."""
        index = self._index(name)
        parsed: dict[str, Number] = {}
        first = None
        for cell, number in self._distinct(index).items():
            if number is None or math.isinf(number.with_point or number.with_comma or 0):
                raise self._bad(index, cell, "is not a number; correct it, or leave the cell empty")
            parsed[cell], first = number, first or cell
            if parsed[first].unit != number.unit:
                raise self._bad(index, cell, f"is not in the unit of {quoted(first)}; use one unit")
        mark = self._decimal_mark(index, parsed)
        values = {cell: number.value(mark) for cell, number in parsed.items()}
        return np.array([values.get(cell, math.nan) for cell in self.columns[index]], np.float64)

    def error(self, row: int, name: str, problem: str) -> UsageError:
        """Return an error that points at a cell. `row` counts data rows from 0."""
        column = self.names[self._index(name)]
        return UsageError(
            f"{self.source}, line {self.lines[row]}, column {quoted(column)}: {problem}"
        )

    def _bad(self, index: int, cell: str, problem: str) -> UsageError:
        row = self.columns[index].index(cell)
        return self.error(row, self.names[index], f"{quoted(cell)} {problem}")

    @cached_property
    def _indices(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(column_key(name), []).append(index)
        return indices

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the numbers of any column show beyond doubt."""
        return {
            number.only_mark
            for index in range(len(self.names))
            if self._is_numeric(index)
            for number in self._distinct(index).values()
            if number and number.only_mark
        }

    def _index(self, name: str) -> int:
        found = self._indices.get(column_key(name), [])
        if len(found) > 1:
            raise UsageError(f"{self.source} has {len(found)} columns {quoted(name)}; rename one")
        if not found:
            raise no_such_column(self.source, name, self.names)
        return found[0]

    def _distinct(self, index: int) -> dict[str, Number | None]:
        if index not in self._parsed:
            self._parsed.clear()  # one column's take several times the memory of its cells
            self._parsed[index] = {
                cell: parse_number(cell)
                for cell in dict.fromkeys(self.columns[index])
                if not is_missing(cell, among_numbers=True)
            }
        return self._parsed[index]

    def _is_numeric(self, index: int) -> bool:
        parsed = self._distinct(index)
        present = [parsed[cell] is not None for cell in self.columns[index] if cell in parsed]
        return 2 * sum(present) > len(present)

    def _decimal_mark(self, index: int, parsed: dict[str, Number]) -> str:
        mark, reason = self.decimal, "the one asked for"
        for cell, number in parsed.items():
            if mark is None and number.only_mark:
                mark, reason = number.only_mark, f"as in {quoted(cell)}"
            if mark is not None and number.value(mark) is None:
                raise self._bad(index, cell, f"does not have the decimal mark {mark!r} ({reason})")
        if mark is not None:
            return mark
        unclear = [
            cell for cell, number in parsed.items() if number.with_point != number.with_comma
        ]
        if not unclear or (self.separator == "," and all("," not in cell for cell in unclear)):
            return "."
        if len(self._marks) == 1:
            return min(self._marks)
        small, large = sorted((parsed[unclear[0]].value(mark) or 0 for mark in ".,"), key=abs)
        raise self._bad(
            index, unclear[0], f"may be {small:g} or {large:g}; name the decimal mark (--decimal)"
        )


def no_such_column(source: str, name: str, names: Sequence[str]) -> UsageError:
    shown = ", ".join(map(quoted, names[:30])) + (", ..." if len(names) > 30 else "")
    return UsageError(f"{source} has no column {quoted(name)}; its columns are {shown}")
