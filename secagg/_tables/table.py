"""A table's columns, as texts or as numbers."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from .._base.errors import UsageError
from .cells import Number, clean, is_missing, missing_code_option, parse_number, quoted
from .names import ColumnNames

_LEADING_ZERO = re.compile(r"[+-]?0\d")


class CellError(UsageError):
    """A cell that cannot be read as asked. `row` counts the table's data rows from 0."""

    table: "Table"
    row: int


class NotANumberError(CellError):
    """A text in a column that is read as numbers."""


def has_leading_zero(cell: str) -> bool:
    return bool(_LEADING_ZERO.match(cell))


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """A column is found by its exact name, or else whatever the case, spaces and underscores."""

    source: str
    names: Sequence[str]
    columns: Sequence[Sequence[str]]
    lines: Sequence[int]  # where each row starts in the file, from 1
    separator: str | None  # None unless the file is delimited text
    decimal: str | None
    notes: Sequence[str]  # what was skipped or guessed, for the user to see
    column_notes: Sequence[tuple[str, str]] = ()  # a column, and what to say if it is used
    # For each column, by index, whose cells are value labels: the values that they stand for.
    labelled_values: Mapping[int, Sequence[str]] = field(default_factory=dict)
    _parsed: dict[int, dict[str, Number | None]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return bool(self.column_names.alike(name))

    @cached_property
    def column_names(self) -> ColumnNames:
        return ColumnNames(self.source, self.names)

    def notes_for(self, used: Iterable[str]) -> list[str]:
        """Return the notes on the file, and those on the columns that are used."""
        names = {self.column_names.find(name) for name in used}
        return [*self.notes, *(note for name, note in self.column_notes if name in names)]

    def with_missing(self, codes: Mapping[str, Collection[str]]) -> "Table":
        """Return the table with the cells emptied that hold one of their column's `codes`.

        Letter case is ignored. A number also matches as 999.0 or 999,0, but not as 0999, which is
        another code. A labelled value matches by its label and by itself. Raises UsageError if a
        column is not there.
        """
        columns = list(self.columns)
        for name, own in codes.items():
            if own:
                index = self._index(name)
                matches = self._cells_that_hold(index, own)
                if index in self.labelled_values:
                    values = self._without_labels(index)._cells_that_hold(index, own)
                    pairs = zip(columns[index], self.labelled_values[index], strict=True)
                    matches |= {label for label, value in pairs if value in values}
                columns[index] = ["" if cell in matches else cell for cell in columns[index]]
        return replace(self, columns=columns, _parsed={})

    def texts(self, name: str) -> list[str | None]:
        """Return a column's cells, with None for the missing."""
        cells = self.columns[self._index(name)]
        missing = set(filter(is_missing, set(cells)))
        return [None if cell in missing else cell for cell in cells]

    def cells(self, name: str) -> Sequence[str]:
        """Return a column's cells as they are written."""
        return self.columns[self._index(name)]

    def has_numbers(self, name: str) -> bool:
        index = self._index(name)
        return index not in self.labelled_values and any(self._distinct(index).values())

    def unit(self, name: str) -> str | None:
        """Return the sign, such as % or $, that a column's numbers have. None without numbers."""
        return next((n.unit for n in self._distinct(self._index(name)).values() if n), None)

    def is_numeric(self, name: str) -> bool:
        """Tell whether a column is meant as numbers: most of the cells that it has are."""
        return self._is_numeric(self._index(name))

    def numbers(self, name: str) -> NDArray[np.float64]:
        """Return a column's numbers, with NaN for the missing. Any other text is an error.

        Value labels give the values that they stand for.
        """
        index = self._index(name)
        if index in self.labelled_values:
            return self._without_labels(index).numbers(name)
        parsed: dict[str, Number] = {}
        first = None
        for cell, number in self._distinct(index).items():
            if number is None or math.isinf(number.with_point or number.with_comma or 0):
                raise self._not_a_number(index, cell)
            parsed[cell], first = number, first or cell
            if parsed[first].unit != number.unit:
                raise self._bad(index, cell, f"is not in the unit of {quoted(first)}; use one unit")
        mark = self._decimal_mark(index, parsed)
        values = {cell: number.value(mark) for cell, number in parsed.items()}
        return np.fromiter(map(values.get, self.columns[index], repeat(math.nan)), np.float64)

    def error(
        self, row: int, name: str, problem: str, kind: type[CellError] = CellError
    ) -> CellError:
        """Return an error that points at a cell. `row` counts data rows from 0."""
        column = self.column_names.find(name)
        error = kind(f"{self.source}, line {self.lines[row]}, column {quoted(column)}: {problem}")
        error.table, error.row = self, row
        return error

    def _bad(
        self, index: int, cell: str, problem: str, kind: type[CellError] = CellError
    ) -> CellError:
        row = self.columns[index].index(cell)
        return self.error(row, self.names[index], f"{quoted(cell)} {problem}", kind)

    def _not_a_number(self, index: int, cell: str) -> CellError:
        texts = [each for each, number in self._distinct(index).items() if number is None]
        short = [each for each in dict.fromkeys([cell, *texts]) if len(each) <= 40]
        option = missing_code_option(self.names[index], short[:4]) or "--missing-code"
        problem = f"is not a number; correct it, or if it means missing, pass {option}"
        return self._bad(index, cell, problem, NotANumberError)

    def _without_labels(self, index: int) -> "Table":
        columns = list(self.columns)
        pairs = zip(columns[index], self.labelled_values[index], strict=True)
        columns[index] = ["" if is_missing(label) else value for label, value in pairs]
        return replace(self, columns=columns, labelled_values={}, _parsed={})

    def _cells_that_hold(self, index: int, codes: Collection[str]) -> set[str]:
        texts = {clean(code).casefold() for code in codes}
        matches = {cell for cell in set(self.columns[index]) if cell.casefold() in texts}
        declared = [parse_number(text) for text in texts if not has_leading_zero(text)]
        values = {number.value(number.only_mark or ".") for number in declared if number}
        numbers = {
            cell: number
            for cell, number in self._distinct(index).items()
            if number and cell not in matches
        }
        for cell, number in numbers.items():
            readings = {number.with_point, number.with_comma} - {None}
            if has_leading_zero(cell) or not readings & values:
                continue
            # 9.999 is the code 9999 only where the decimal mark is a comma.
            if readings <= values or number.value(self._decimal_mark(index, numbers)) in values:
                matches.add(cell)
        return matches

    @cached_property
    def _indices(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(name, []).append(index)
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
        found = self._indices[self.column_names.find(name)]
        if len(found) > 1:
            raise UsageError(
                f"{self.source} has {len(found)} columns {quoted(name)}; rename one, or leave "
                "them out of training with --ignore"
            )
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
        if index in self.labelled_values:
            return False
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
        if not unclear:
            return "."
        if self.separator == "," and all("," not in cell for cell in unclear):
            # Such a file has decimal points as a rule. A quoted "1,5" elsewhere casts doubt on
            # that, but may as well be a list.
            if self._marks != {","}:
                return "."
        elif len(self._marks) == 1:
            return min(self._marks)
        small, large = sorted((parsed[unclear[0]].value(mark) or 0 for mark in ".,"), key=abs)
        raise self._bad(
            index, unclear[0], f"may be {small:g} or {large:g}; name the decimal mark (--decimal)"
        )
