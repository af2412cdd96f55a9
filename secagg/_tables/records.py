"""From one or more tables to rows of features, each with its site and its class."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._base.errors import UsageError
from .cells import column_key, quoted
from .table import Table, no_such_column

MAX_CATEGORIES = 100
_IDENTIFIER = re.compile(r"(?i:(^|[ _.-])id)$|[a-z]I[Dd]$")


@dataclass(frozen=True, repr=False, eq=False)
class Column:
    name: str
    values: NDArray[np.float64]  # numbers, or indices into `categories`; NaN where missing
    categories: Sequence[str] | None = None

    def only(self, rows: NDArray[np.bool_]) -> "Column":
        """Return the column for some complete rows, with just the categories that they have."""
        if self.categories is None:
            return Column(self.name, self.values[rows])
        used, codes = np.unique(self.values[rows].astype(int), return_inverse=True)
        return Column(self.name, codes.astype(np.float64), [self.categories[i] for i in used])

    def features(self) -> dict[str | None, NDArray[np.float64]]:
        """Return the numbers or, by category, a 0 or 1 for each row. Two categories need one."""
        if self.categories is None:
            return {None: self.values}
        coded = list(enumerate(self.categories))[len(self.categories) == 2 :]
        return {category: (self.values == code).astype(np.float64) for code, category in coded}


@dataclass(frozen=True, repr=False, eq=False)
class Records:
    features: NDArray[np.float64]
    feature_names: Sequence[tuple[str, str | None]]  # a column, and a category if it has them
    labels: NDArray[np.int64]
    classes: Sequence[str]
    sites: NDArray[np.int64]
    site_names: Sequence[str]
    dropped_rows: int
    notes: Sequence[str]


def gather_records(
    tables: Sequence[Table],
    *,
    label: str,
    site: str | None,
    ignore: Collection[str] = (),
    categorical: Collection[str] = (),
) -> Records:
    """Every other column is a feature. Without `site`, each table is a site."""
    if site is not None and column_key(site) == column_key(label):
        raise UsageError("the site and the label must be different columns")
    notes = [note for table in tables for note in table.notes]
    sites = _site_per_file(tables) if site is None else _categories(tables, site)
    labels = _labels(tables, label)
    usable = ~np.isnan(sites.values + labels.values)
    columns = []
    for name in _feature_names(tables, [label, site or ""], ignore, categorical):
        asked = column_key(name) in map(column_key, categorical)
        coded = asked or _IDENTIFIER.search(name)  # the size of a ward_id means nothing
        numeric = not coded and any(table.is_numeric(name) for table in tables)
        column = _numbers(tables, name) if numeric else _categories(tables, name)
        if reason := _why_useless(column, usable, any_count=numeric or asked):
            notes.append(f"left out column {quoted(name)}: {reason}")
        else:
            columns.append(column)

    gaps = [(column.name, np.isnan(column.values)) for column in (sites, labels, *columns)]
    complete = ~np.any([gap for _, gap in gaps], axis=0)
    causes = ", ".join(f"{gap.sum()} in {quoted(name)}" for name, gap in gaps if gap.any())
    if not complete.any():
        raise UsageError(
            f"every row has a missing value ({causes}); fill them in, or --ignore such a feature"
        )
    if dropped := int((~complete).sum()):
        notes.append(f"dropped {dropped} of {len(complete)} rows for missing values: {causes}")
    kept_sites, labels = sites.only(complete), labels.only(complete)
    for name in sorted({*(sites.categories or ())} - {*(kept_sites.categories or ())}):
        notes.append(f"left out site {quoted(name)}: it has no complete row")
    if not labels.values.any():
        raise UsageError(f"every complete row has the same {quoted(label)}; is it the label?")
    features = {
        (column.name, category): values
        for column in columns
        for category, values in column.only(complete).features().items()
    }
    if not features:
        raise UsageError("; ".join(["no column is left to learn from", *notes]))
    return Records(
        features=np.stack(list(features.values()), axis=1),
        feature_names=list(features),
        labels=labels.values.astype(np.int64),
        classes=labels.categories or (),
        sites=kept_sites.values.astype(np.int64),
        site_names=kept_sites.categories or (),
        dropped_rows=dropped,
        notes=notes,
    )


def _feature_names(
    tables: Sequence[Table], taken: list[str], ignore: Collection[str], categorical: Collection[str]
) -> list[str]:
    """Sorted, so that the order of a file's columns changes nothing."""
    names = {column_key(name): name for table in reversed(tables) for name in table.names}
    for name in (*ignore, *categorical):
        if column_key(name) not in names:
            raise no_such_column(tables[0].source, name, tables[0].names)
    keys = sorted(names.keys() - map(column_key, (*taken, *ignore)))
    for key in keys:
        if lacking := [table.source for table in tables if key not in table]:
            raise UsageError(
                f"{lacking[0]} lacks the column {quoted(names[key])} that another file has; add "
                "it, or leave it out with --ignore"
            )
    return [names[key] for key in keys]


def _why_useless(column: Column, rows: NDArray[np.bool_], *, any_count: bool) -> str | None:
    present = column.values[rows & ~np.isnan(column.values)]
    distinct = len(np.unique(present))
    if 2 * len(present) < rows.sum():
        return "most of its cells are missing"
    if distinct == 1:
        return "it has one value only"
    if _IDENTIFIER.search(column.name) and 2 * distinct > len(present):
        return "it looks like an identifier"
    if not any_count and distinct > min(MAX_CATEGORIES, max(2, len(present) // 2)):
        return f"it has {distinct} different texts (--categorical keeps it)"
    return None


def _numbers(tables: Sequence[Table], name: str) -> Column:
    return Column(name, np.concatenate([table.numbers(name) for table in tables]))


def _categories(tables: Sequence[Table], name: str) -> Column:
    """Number the texts in sorted order. "Yes" is "yes", and "1.0" is "1"."""
    texts = [text for table in tables for text in table.texts(name)]
    spellings: dict[str, str] = {}
    keys: dict[str | None, str] = {}
    for text in filter(None, dict.fromkeys(texts)):
        spelling = re.sub(r"^(-?\d+)[.,](?!000$)0+$", r"\1", text)
        keys[text] = spelling.casefold()
        spellings.setdefault(keys[text], spelling)
    codes = {key: code for code, key in enumerate(sorted(spellings))}
    values = np.array([codes[keys[text]] if text else np.nan for text in texts], np.float64)
    return Column(name, values, [spellings[key] for key in codes])


def _labels(tables: Sequence[Table], name: str) -> Column:
    if any(table.is_numeric(name) for table in tables):
        numbers = _numbers(tables, name).values
        classes = np.unique(numbers[~np.isnan(numbers)])
        codes = np.where(np.isnan(numbers), np.nan, np.searchsorted(classes, numbers))
        labels = Column(name, codes, [f"{number:.15g}" for number in classes])
    else:
        labels = _categories(tables, name)
    count = len(labels.categories or ())
    if count > min(MAX_CATEGORIES, max(2, len(labels.values) // 2)):
        raise UsageError(
            f"the label {quoted(name)} has {count} different values in {len(labels.values)} rows, "
            "too many for classes; choose another column, or group its values"
        )
    return labels


def _site_per_file(tables: Sequence[Table]) -> Column:
    names = [Path(table.source).stem for table in tables]
    if len({name.casefold() for name in names}) < len(names):
        names = [table.source for table in tables]
    order = sorted(names, key=str.casefold)
    codes = [float(order.index(name)) for name in names]
    return Column("site", np.repeat(codes, [len(table) for table in tables]), order)
