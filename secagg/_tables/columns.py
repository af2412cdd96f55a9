"""One column over all tables, as numbers or as categories."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .table import Table

Floats = NDArray[np.float64]
Booleans = NDArray[np.bool_]
Codes = NDArray[np.int64]


@dataclass(frozen=True, repr=False, eq=False)
class TableColumn:
    name: str
    values: Floats  # numbers, or indices into `categories`; NaN where missing
    categories: Sequence[str] | None = None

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
        return TableColumn(self.name, codes, [self.categories[index] for index in used])

    def holders(self, groups: Codes | None = None) -> Codes:
        """For each category, how many rows have it, or how many groups of rows."""
        present = ~self.gaps
        codes, count = self.values[present].astype(np.int64), len(self.categories or ())
        if groups is not None:
            codes = np.unique(groups[present] * count + codes) % max(count, 1)
        return np.bincount(codes, minlength=count)


def as_numbers(tables: Sequence[Table], name: str) -> TableColumn:
    return TableColumn(name, np.concatenate([table.numbers(name) for table in tables]))


def as_categories(tables: Sequence[Table], name: str) -> TableColumn:
    return coded(name, [text for table in tables for text in table.texts(name)])


def coded(name: str, texts: Sequence[str | None]) -> TableColumn:
    """Number the texts in sorted order."""
    spellings: dict[str, str] = {}
    keys: dict[str | None, str] = {}
    for text in filter(None, dict.fromkeys(texts)):
        keys[text] = category_key(text)
        spellings.setdefault(keys[text], _spelling(text))
    codes = {key: code for code, key in enumerate(sorted(spellings))}
    values = np.array([codes[keys[text]] if text else np.nan for text in texts], np.float64)
    return TableColumn(name, values, [spellings[key] for key in codes])


def category_key(text: str) -> str:
    """What tells categories apart: "Yes" is "yes", and "1.0" is "1"."""
    return _spelling(text).casefold()


def _spelling(text: str) -> str:
    return re.sub(r"^(-?\d+)[.,](?!000$)0+$", r"\1", text)


def counted(counts: Iterable[tuple[str, int]]) -> str:
    """For a note, as in: 3 in 'age', 1 in 'sex'."""
    return ", ".join(f"{count} in {name!r}" for name, count in counts if count)
