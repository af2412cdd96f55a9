"""A first study file, from one table. It is meant to be shared, so it quotes only common levels."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..._base.errors import UsageError
from ..._tables.cells import parse_number
from ..._tables.columns import TableColumn, as_categories
from ..._tables.names import column_key
from ..._tables.screening import is_code, names_people
from ..._tables.table import Table

_COMMON_ROWS = 5  # a level with fewer could point to a patient
_MOST_LEVELS = 30
_MOST_CODES = 9  # numbers with more different values are rarely a list of codes

_HEAD = """\
title = "Untitled study"
description = "Say who is in the data, and what one row is"

# Keep only the columns that the study needs. Give each number its unit and its plausible range, as
# in { type = "number", unit = "years", range = [18, 110] }: that is how a site with another unit is
# found. Add missing = ["999"] for a code that means missing.
[columns]
"""
_TRAINING = """
# For statistics, add tables such as [analyses.table1] with kind = "describe". A study that has
# those needs no [training].
[training]
label = {label}  # a guess: name the column to predict
rounds = 20
"""


class _Entry(NamedTuple):
    line: str
    is_declared: bool = True


def draft(table: Table, *, has_header: bool) -> str:
    """Raises `UsageError` if the table has too few usable columns, or seems to lack its header."""
    if has_header:
        _check_header(table)
    keys = [column_key(name) for name in table.names]
    entries = {}
    for name, key in zip(table.names, keys, strict=True):
        if keys.count(key) > 1:
            entries[name] = _left_out(name, "another column has nearly the same name")
        else:
            entries[name] = _entry(table, name)
    declared = [name for name, entry in entries.items() if entry.is_declared]
    if len(declared) < 2:
        raise UsageError(
            f"a study needs a label and a feature, and {table.source} has under two columns of "
            f"numbers, or of levels that have {_COMMON_ROWS} rows each"
        )
    lines = "".join(f"{entry.line}\n" for entry in entries.values())
    return _HEAD + lines + _TRAINING.format(label=_string(declared[-1]))


def _check_header(table: Table) -> None:
    """Without one, the first patient's values would be printed as the columns' names."""
    for number, (name, cells) in enumerate(zip(table.names, table.columns, strict=True), 1):
        if parse_number(name) or (name and name in cells):
            raise UsageError(
                f"{table.source} seems to have no header, as the name of column {number} is a "
                "number, or is among its values; add a header, rename it, or pass --no-header"
            )


def _entry(table: Table, name: str) -> _Entry:
    column = as_categories([table], name)
    levels, is_numeric = column.categories or (), table.is_numeric(name)
    common = [
        each for each, rows in zip(levels, column.holders(), strict=True) if rows >= _COMMON_ROWS
    ]
    if not levels:
        return _left_out(name, "it is empty")
    # `names_people` takes many rare categories for people, which numbers are not.
    if is_code(name) or names_people(TableColumn(name, column.values) if is_numeric else column):
        return _left_out(name, "it may name people")
    if is_numeric and not len(common) == len(levels) == 2:
        line = f'{_key(name)} = {{ type = "number" }}'
        if len(levels) <= _MOST_CODES:
            line += "  # it has few different values: if they are codes, make it a category"
        return _Entry(line)
    if len(levels) > _MOST_LEVELS or len(common) < 2:
        return _left_out(name, "it has many different texts, or no two that are common")
    line = f'{_key(name)} = {{ type = "category", levels = {_list(common)} }}'
    if len(common) < len(levels):
        line += "  # it has rarer levels too: add them, or recode them"
    return _Entry(line)


def _left_out(name: str, why: str) -> _Entry:
    return _Entry(f"# {_key(name)} is left out: {why}", is_declared=False)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _string(name)


def _list(texts: Sequence[str]) -> str:
    return f"[{', '.join(map(_string, texts))}]"


def _string(text: str) -> str:
    """JSON's escapes are TOML's too, and the reader has taken all control characters out."""
    return json.dumps(text, ensure_ascii=False)
