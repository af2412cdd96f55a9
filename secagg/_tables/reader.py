"""Finding the table in a file: its separator, its header and its last row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from .._base.errors import UsageError
from .._base.files import PathLike, read_file
from .cells import clean, column_key, parse_number, quoted
from .decoding import readings
from .table import Table, no_such_column

# In order of preference: commas also occur inside numbers and texts.
_SEPARATORS = "\t;|,"
_HEADER_WITHIN_ROWS = 100
_TOTAL = re.compile(r"(grand )?(totals?|totale|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]
    broken: bool = False


class _Start(NamedTuple):
    separator: str
    line: int  # of the header, or of the first row where there is none
    names: list[str]


def read_table(
    path: PathLike,
    *,
    expect: Collection[str] = (),
    header: bool = True,
    encoding: str | None = None,
    decimal: str | None = None,
) -> Table:
    """Read a delimited text file with at least one row and the columns named in `expect`.

    Those names tell the header from any title above it. With `header=False` the columns are
    named "1", "2" and so on. `encoding` and `decimal` ("." or ",") are found out unless given.
    """
    if decimal not in (None, ".", ","):
        raise UsageError(f"the decimal mark is '.' or ',', not {decimal!r}")
    source = str(path)
    text, start, guessed = _locate(read_file(path), source, expect, header, encoding)
    rows, notes = _body(text, source, start, header)
    if guessed:
        notes.insert(0, f"{source} is not UTF-8; read it as {guessed}")
    names, columns = [], []
    for index, name in enumerate(start.names):
        column = [row.cells[index] if index < len(row.cells) else "" for row in rows]
        if name:
            names.append(name)
            columns.append(column)
        elif any(column):
            notes.append(f"{source}: skipped column {index + 1}, which has no name")
    return Table(source, names, columns, [r.line for r in rows], start.separator, decimal, notes)


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """Yield the rows that hold anything."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = [clean(cell) for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            yield _Row(line, [], broken=True)
        else:
            if any(cells) and not cells[0].startswith("```"):
                yield _Row(line, cells)


def _locate(
    data: bytes, source: str, expect: Collection[str], header: bool, encoding: str | None
) -> tuple[str, _Start, str | None]:
    """Return the first reading of the bytes that has the expected columns."""
    wanted = {column_key(name) for name in expect}
    first = None
    for raw, guessed in readings(data, source, encoding):
        text = raw.replace("\0", "").replace("\ufeff", "")
        heads = {s: list(islice(_rows(text, s), _HEADER_WITHIN_ROWS)) for s in _SEPARATORS}
        if not (all(heads.values()) and any(row.cells for rows in heads.values() for row in rows)):
            raise UsageError(f"{source} holds no table")
        start = _find_header(heads, wanted) if header else _find_first_row(heads)
        if wanted <= {*map(column_key, start.names)}:
            return text, start, guessed
        first = first or start
        if not header or all(key.isascii() for key in wanted):
            break  # no other encoding would spell the names differently
    assert first is not None
    if header and 2 * _words(first.names) <= len(first.names):
        raise UsageError(
            f"{source} seems to have no header: line {first.line} holds numbers; add a row of "
            "column names, or say that there is none (--no-header)"
        )
    present = {*map(column_key, first.names)}
    absent = next(name for name in expect if column_key(name) not in present)
    raise no_such_column(source, absent, [name for name in first.names if name])


def _words(cells: list[str]) -> int:
    return sum(any(map(str.isalpha, cell)) and not parse_number(cell) for cell in cells)


def _find_header(heads: dict[str, list[_Row]], wanted: set[str]) -> _Start:
    """Take the row with most of the wanted names, then with most words; the first of equals."""
    starts = [_Start(s, r.line, r.cells) for s, rows in heads.items() for r in rows if r.cells]
    return max(
        starts,
        key=lambda start: (
            len(wanted.intersection(map(column_key, start.names))),
            len(start.names) > 1,
            _words(start.names),
            -start.line,
        ),
    )


def _find_first_row(heads: dict[str, list[_Row]]) -> _Start:
    """Take the separator that gives most rows the same number of cells, above one."""
    width, count, separator = 1, 0, ","
    for candidate, rows in heads.items():
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        for usual, times in widths.most_common(1):
            if times > count:
                width, count, separator = usual, times, candidate
    rows = heads[separator]
    # Only a lone text is a title: a short first row of data must be reported, not skipped.
    first = next((r for r in rows if not (width > 1 and _is_remark(r))), rows[0])
    while width > 1 and not any(any(row.cells[width - 1 : width]) for row in rows):
        width -= 1
    return _Start(separator, first.line, [str(number + 1) for number in range(width)])


def _is_header(row: _Row, keys: list[str]) -> bool:
    return len(row.cells) >= len(keys) and all(
        column_key(cell) == key for cell, key in zip(row.cells, keys, strict=False)
    )


def _is_remark(row: _Row) -> bool:
    return sum(map(bool, row.cells)) == 1 == _words(row.cells[:1])


def _body(text: str, source: str, start: _Start, header: bool) -> tuple[list[_Row], list[str]]:
    keys = [column_key(name) for name in start.names]
    width = max(index for index, name in enumerate(start.names) if name) + 1
    rows, skipped = [], []
    for row in _rows(text, start.separator):
        if row.line < start.line:
            skipped.append((row.line, "above the table"))
        elif not header or not _is_header(row, keys[:width]):
            rows.append(row)
        elif row.line > start.line:
            skipped.append((row.line, "the header again"))
    while rows and width > 2 and _is_remark(rows[-1]):
        skipped.append((rows.pop().line, "a remark below the table"))
    while len(rows) > 1 and _is_total(rows):
        skipped.append((rows.pop().line, "totals"))
    for row in rows:
        _check_width(row, width, source, start.separator)
    if not rows:
        raise UsageError(f"{source} has no rows below its header on line {start.line}")
    return rows, [f"{source}: skipped line {line} ({why})" for line, why in sorted(skipped)]


def _is_total(rows: list[_Row]) -> bool:
    """Tell whether the last row starts with a word such as "Total" that no other row has there."""
    index, word = next(((i, cell) for i, cell in enumerate(rows[-1].cells) if cell), (0, ""))
    return bool(_TOTAL.fullmatch(word)) and all(
        row.cells[index : index + 1] != [word] for row in rows[:-1]
    )


def _check_width(row: _Row, width: int, source: str, separator: str) -> None:
    if row.broken:
        problem = 'a quote (") is not closed, or text follows it; correct the line'
    elif any(row.cells[width:]):
        problem = (
            f"{len(row.cells)} cells, but the table has {width} columns; put quotes around any "
            f"cell that holds {quoted(separator)}"
        )
    elif len(row.cells) < width:
        problem = f"only {len(row.cells)} of {width} cells; complete or remove the line"
    else:
        return
    raise UsageError(f"{source}, line {row.line}: {problem}")
