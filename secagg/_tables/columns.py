"""One column over all tables, as numbers or as categories."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .table import Table

Floats = NDArray[np.float64]
Booleans = NDArray[np.bool_]
Codes = NDArray[np.int64]

_DECIMAL = re.compile(r"(-?\d+)[.,](\d+)")


@dataclass(frozen=True, repr=False, eq=False)
class TableColumn:
    name: str
    values: Floats  # numbers, or indices into `categories`; NaN where missing
    categories: Sequence[str] | None = None
    as_written: bool = False  # 250.0 and 250.00 are different categories

    @property
    def gaps(self) -> Booleans:
        return np.isnan(self.values)

    def only(self, rows: Booleans) -> "TableColumn":
        """Return the column for some rows, with just the categories that they have."""
        values = self.values[rows]
        if self.categories is None:
            return TableColumn(self.name, values)
        used = np.unique(values[~np.isnan(values)]).astype(int)
        codes = np.where(np.isnan(values), np.nan, np.searchsorted(used, values))
        return replace(self, values=codes, categories=[self.categories[index] for index in used])

    def holders(self, groups: Codes | None = None) -> Codes:
        """For each category, how many rows have it, or how many groups of rows."""
        present = ~self.gaps
        codes, count = self.values[present].astype(np.int64), len(self.categories or ())
        if groups is not None:
            codes = np.unique(groups[present] * count + codes) % max(count, 1)
        return np.bincount(codes, minlength=count)


def as_numbers(tables: Sequence[Table], name: str) -> TableColumn:
    return TableColumn(name, np.concatenate([table.numbers(name) for table in tables]))


def texts_of(tables: Sequence[Table], name: str) -> list[str | None]:
    return [text for table in tables for text in table.texts(name)]


def as_categories(tables: Sequence[Table], name: str) -> TableColumn:
    as_written = any(tells_zeros_apart(set(table.cells(name))) for table in tables)
    return coded(name, texts_of(tables, name), as_written=as_written)


def tells_zeros_apart(cells: Collection[str]) -> bool:
    """Whether one file has a number with more and with fewer zeros at its end, as ICD-9 does.

    1 beside 1.0 is not enough where all are whole: programs write a whole number either way.
    """
    decimals = [found for cell in cells if (found := _DECIMAL.fullmatch(cell))]
    numbers = {(found[1], found[2].rstrip("0")) for found in decimals}
    if len(numbers) < len({found.groups() for found in decimals}):
        return True
    has_fractions = any(fraction for _, fraction in numbers)
    return has_fractions and any(not fraction and whole in cells for whole, fraction in numbers)


def coded(name: str, texts: Sequence[str | None], *, as_written: bool = False) -> TableColumn:
    """Number the texts in sorted order."""
    spellings: dict[str, str] = {}
    keys: dict[str | None, str] = {}
    for text in filter(None, dict.fromkeys(texts)):
        keys[text] = category_key(text, as_written)
        spellings.setdefault(keys[text], text if as_written else _spelling(text))
    codes = {key: code for code, key in enumerate(sorted(spellings))}
    values = np.array([codes[keys[text]] if text else np.nan for text in texts], np.float64)
    return TableColumn(name, values, [spellings[key] for key in codes], as_written)


def category_key(text: str, as_written: bool) -> str:
    """What tells categories apart: "Yes" is "yes", and unless `as_written`, "1.0" is "1"."""
    return (text if as_written else _spelling(text)).casefold()


def _spelling(text: str) -> str:
    return re.sub(r"^(-?\d+)[.,](?!000$)0+$", r"\1", text)


def counted(counts: Iterable[tuple[str, int]]) -> str:
    """For a note, as in: 3 in 'age', 1 in 'sex'."""
    return ", ".join(f"{count} in {name!r}" for name, count in counts if count)
