"""A study's file, read and checked.

`training/settings.py` checks its table `[training]`, and `statistics/analyses.py` its `[analyses]`.
"""

import json
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .._base.checks import quoted, real, text, whole
from .._base.errors import UsageError
from .._base.files import PathLike, read_file
from .._protocol.agreement import study_of
from .._protocol.session import Terms
from .._tables.cells import clean, is_missing
from .._tables.columns import category_key, tells_zeros_apart
from .._tables.names import column_key

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# For a column without a range. The sums of squares in `tables/scaling.py` need some bound.
WIDEST_RANGE = (-1e9, 1e9)
MIN_CELL = 5
_LARGEST_END = 1e100


@dataclass(frozen=True, kw_only=True)
class Column:
    """A category if it has `levels`, and else a number."""

    name: str
    levels: tuple[str, ...] = ()
    unit: str = ""
    range: tuple[float, float] | None = None
    missing: tuple[str, ...] = ()

    @property
    def bounds(self) -> tuple[float, float]:
        return self.range or WIDEST_RANGE

    @property
    def as_written(self) -> bool:
        """Whether 250.0 and 250.00 are different levels."""
        return tells_zeros_apart(self.levels)

    def in_words(self) -> str:
        if self.levels:
            values = f"one of {quoted(self.levels, len(self.levels))}"
        else:
            values = f"a number from {self.bounds[0]:.10g} to {self.bounds[1]:.10g}"
        if self.unit:
            values += f", in {self.unit}"
        return f"{values}; {quoted(self.missing)} means missing" if self.missing else values


@dataclass(frozen=True, kw_only=True)
class Description:
    """`values` is the whole file as JSON values, which is what terms hold."""

    title: str
    summary: str
    columns: tuple[Column, ...]
    min_cell: int
    values: Mapping[str, Any]

    @classmethod
    def load(cls, path: PathLike) -> "Description":
        try:
            values = tomllib.loads(read_file(path).decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise UsageError(f"{path} is no text in UTF-8; save it in that encoding") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"{path} is not valid TOML: {error}") from None
        with inside(str(path)):
            return cls.parse(values)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "Description":
        optional = "description", "min_cell", "columns", "analyses", "training"
        check_keys(values, required=["title"], optional=optional)
        if not values.keys() & {"analyses", "training"}:
            raise UsageError("a study needs [training], or an analysis such as [analyses.table1]")
        summary = values.get("description", "")
        if isinstance(summary, str):
            summary = " ".join(summary.split())
        columns = _columns(values.get("columns", {}))
        try:
            json.dumps(values, allow_nan=False)
        except (TypeError, ValueError):
            raise UsageError("a study holds no date, time, inf or nan; write it as text") from None
        return cls(
            title=text("title", values["title"]),
            summary=text("description", summary, 10_000, may_be_empty=True),
            columns=columns,
            min_cell=whole("min_cell", values.get("min_cell", MIN_CELL), 1),
            values=values,
        )

    @property
    def trains(self) -> bool:
        return "training" in self.values

    def has_column(self, name: str) -> bool:
        return any(column_key(column.name) == column_key(name) for column in self.columns)

    def column(self, what: str, name: object) -> Column:
        """The one that a setting names. `what` is that setting, for an error."""
        for column in self.columns:
            if isinstance(name, str) and column_key(column.name) == column_key(name):
                return column
        raise UsageError(f"{what} must name one of the [columns], and {name!r} is none of them")

    def number(self, what: str, name: object) -> Column:
        if (column := self.column(what, name)).levels:
            raise UsageError(f"{what} must be a number, and {column.name!r} is a category")
        return column

    def category(self, what: str, name: object) -> Column:
        if not (column := self.column(what, name)).levels:
            raise UsageError(f"{what} must be a category, and {column.name!r} is a number")
        return column

    def yes_or_no(self, what: str, name: object) -> Column:
        if len((column := self.column(what, name)).levels) != 2:
            raise UsageError(
                f"{what} must be a category with two levels, of which the second is the event; "
                f"have the sites code {column.name!r} so, and declare it so"
            )
        return column

    def time(self, name: object) -> Column:
        column = self.number("time", name)
        if column.range is not None and column.range[0] < 0:
            raise UsageError(f"a time cannot be negative; start the range of {column.name!r} at 0")
        return column


def pins_in(terms: Terms) -> dict[str, Any]:
    """The study as the terms hold it: its `file`, and for training what else they fix."""
    if (study := study_of(terms)) is None:
        raise UsageError("these terms hold no study; make them with `secagg terms --study`")
    pins: dict[str, Any] = json.loads(study.text)
    return pins


@contextmanager
def inside(place: str) -> Iterator[None]:
    """Say where in the file a mistake is."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None


def check_keys(
    table: object, *, required: Collection[str] = (), optional: Collection[str] = ()
) -> None:
    if not isinstance(table, Mapping):
        raise UsageError("it must be a table of keys and values")
    known = [*required, *optional]
    if "min_cell" in table and "min_cell" not in known:
        raise UsageError("min_cell holds for the whole study, so write it before any table")
    if unknown := [key for key in table if key not in known]:
        raise UsageError(
            f"the key {quoted(unknown, 1)} is unknown here; the keys are "
            f"{', '.join(known) or 'none'}"
        )
    if lacking := [key for key in required if key not in table]:
        raise UsageError(f"the key {lacking[0]!r} is missing")


def _columns(table: object) -> tuple[Column, ...]:
    if not isinstance(table, Mapping):
        raise UsageError("columns must be a table, as in [columns]")
    by_key: dict[str, Column] = {}
    for name, entry in table.items():
        with inside(f"column {name!r}"):
            column = _column(_as_cell("its name", name), entry)
            if (first := by_key.setdefault(column_key(name), column)) is not column:
                raise UsageError(f"a table's header could not tell it from {first.name!r}")
    return tuple(by_key.values())


def _column(name: str, entry: Any) -> Column:
    kind = entry.get("type") if isinstance(entry, Mapping) else None
    if kind not in ("number", "category"):
        raise UsageError('write { type = "number", ... } or { type = "category", ... }')
    missing = _cells("missing", entry.get("missing", []))
    if kind == "category":
        check_keys(entry, required=("type", "levels"), optional=("missing",))
        column = Column(name=name, levels=_cells("levels", entry["levels"]), missing=missing)
        _check_levels(column)
        return column
    check_keys(entry, required=("type",), optional=("unit", "range", "missing"))
    return Column(
        name=name,
        unit=text("unit", entry.get("unit", ""), may_be_empty=True),
        range=_range(entry["range"]) if "range" in entry else None,
        missing=missing,
    )


def _cells(what: str, listed: object) -> tuple[str, ...]:
    kinds = (str, int, float)  # Exactly these, as a bool is an int too.
    if not isinstance(listed, list) or any(type(each) not in kinds for each in listed):
        raise UsageError(f'{what} must be a list of texts, as in ["a", "b"]')
    return tuple(_as_cell(f"each of {what}", str(each)) for each in listed)


def _as_cell(what: str, written: str) -> str:
    """As the reader of tables gives it. Joiners stay, as Persian words and emoji have them."""
    if not (cell := clean(written)):
        raise UsageError(f"{what} must not be empty")
    return cell


def _check_levels(column: Column) -> None:
    keys = [category_key(level, column.as_written) for level in column.levels]
    if len(set(keys)) < max(len(keys), 2):
        raise UsageError("it needs two levels or more, which differ in more than letter case")
    missing = {category_key(code, column.as_written) for code in column.missing}
    for level, key in zip(column.levels, keys, strict=True):
        if is_missing(level) or key in missing:
            raise UsageError(f"the level {level!r} is read as missing; agree on another code")


def _range(ends: object) -> tuple[float, float]:
    if isinstance(ends, list) and len(ends) == 2:
        low, high = (real("an end of range", end, -_LARGEST_END, _LARGEST_END) for end in ends)
        if low < high:
            return low, high
    raise UsageError("range must be the least and the greatest value, as in [18, 110]")
