"""Finding the table in a file: its separator, its header and its last row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, TypedDict

from .._base.errors import UsageError
from .._base.files import PathLike, as_path, read_file
from .cells import clean, column_key, parse_number, quoted
from .decoding import readings
from .limits import MAX_COLUMNS, check_bytes, check_cells, check_limit
from .table import Table, no_such_column
from .workbook import ZIP_MAGIC, Sheet, read_sheets

# In order of preference: commas also occur inside numbers and texts.
_SEPARATORS = "\t;|,"
_HEADER_WITHIN_ROWS = 100
_TOTAL = re.compile(r"(grand )?(totals?|totale|sum|summe|gesamt|average|mean):?", re.IGNORECASE)


class FileOptions(TypedDict, total=False):
    """What a user may say of how a file is written: the like-named options of `read_table`."""

    header: bool
    encoding: str | None
    decimal: str | None
    sheet: str | None


class _Row(NamedTuple):
    line: int
    cells: list[str]
    broken: bool = False
    spans: tuple[str, ...] = ()  # its lines, if a quoted cell holds a line break


class _Start(NamedTuple):
    separator: str
    line: int  # of the header, or of the first row where there is none
    names: list[str]

    @property
    def keys(self) -> set[str]:
        return {column_key(name) for name in self.names}


def read_table(
    path: PathLike,
    *,
    expect: Collection[str] = (),
    header: bool = True,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read delimited text or an .xlsx workbook, with a row or more and the columns in `expect`.

    Those names tell the header from any title above it, and the table's sheet from the others.
    With `header=False` the columns are named "1", "2" and so on. `encoding`, `decimal`
    ("." or ",") and `sheet` are found out unless given.

    Raises StorageError if the file cannot be read, and UsageError if it holds no such table.
    """
    if decimal not in (None, ".", ","):
        raise UsageError(f"the decimal mark is '.' or ',', not {decimal!r}")
    source = str(path)
    with suppress(OSError):  # reading it says why
        check_bytes(source, as_path(path).stat().st_size)
    data = read_file(path)
    if data.startswith(ZIP_MAGIC):
        sheets = read_sheets(data, source, sheet, decimal or ".")
        found, start, notes = _locate_sheet(sheets, source, expect, header)
    else:
        text, start, guessed = _locate(data, source, expect, header, encoding)
        check_cells(source, text.count(start.separator))
        found = _rows(text, start.separator)
        notes = []
        if guessed:
            notes.append(
                f"{source} is not UTF-8; read it as {guessed} (if its texts look wrong, name its "
                "encoding with --encoding)"
            )
    named_columns = sum(1 for name in start.names if name)
    check_limit(source, named_columns, MAX_COLUMNS, "columns", "keep fewer")
    rows = _body(found, source, start, header, notes)
    names, columns = [], []
    for index, name in enumerate(start.names):
        column = [_cell(row, index) for row in rows]
        if name:
            names.append(name)
            columns.append(column)
        elif any(column):
            notes.append(f"{source}: skipped column {index + 1}, which has no name")
    lines = [row.line for row in rows]
    return Table(source, names, columns, lines, start.separator, decimal, notes)


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """Yield the rows that hold anything."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        for each in io.StringIO(text, newline=None):
            taken.append(each)
            yield each

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        taken.clear()
        try:
            cells = [clean(cell) for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error:
            yield _Row(line, [], broken=True)
        else:
            if any(cells) and not cells[0].startswith("```"):
                yield _Row(line, cells, spans=tuple(taken) if len(taken) > 1 else ())


def _locate_sheet(
    sheets: dict[str, Sheet], source: str, expect: Collection[str], header: bool
) -> tuple[Iterable[_Row], _Start, list[str]]:
    """Return the rows of the one sheet that has the expected columns."""
    wanted = {column_key(name) for name in expect}
    filled = {title: [_Row(*row) for row in rows] for title, rows in sheets.items() if rows}
    if not filled:
        raise UsageError(f"{source} holds no table")
    starts = {
        title: _find_start({",": rows[:_HEADER_WITHIN_ROWS]}, wanted, header)
        for title, rows in filled.items()
    }
    fit = [title for title, start in starts.items() if wanted <= start.keys]
    if not fit:
        nearest = max(starts.values(), key=lambda start: len(wanted & start.keys))
        raise _lacking(source, nearest, expect, header)
    if len(fit) > 1:
        titles = ", ".join(map(quoted, fit))
        raise UsageError(f"{source} has a table on each of {titles}; choose one (--sheet)")
    notes = [f"{source}: skipped the sheet {quoted(title)}" for title in filled if title != fit[0]]
    return filled[fit[0]], starts[fit[0]], notes


def _locate(
    data: bytes, source: str, expect: Collection[str], header: bool, encoding: str | None
) -> tuple[str, _Start, str | None]:
    """Return the first reading of the bytes that has the expected columns."""
    wanted = {column_key(name) for name in expect}
    first = None
    for raw, guessed in readings(data, source, encoding):
        text = raw.replace("\0", "").replace("\ufeff", "")
        heads = {
            separator: list(islice(_rows(text, separator), _HEADER_WITHIN_ROWS))
            for separator in _SEPARATORS
        }
        has_cells = any(row.cells for rows in heads.values() for row in rows)
        if not has_cells or not all(heads.values()):
            raise UsageError(f"{source} holds no table")
        start = _find_start(heads, wanted, header)
        if wanted <= start.keys:
            return text, start, guessed
        first = first or start
        if not header or all(key.isascii() for key in wanted):
            break  # no other encoding would spell the names differently
    assert first is not None
    raise _lacking(source, first, expect, header)


def _lacking(source: str, first: _Start, expect: Collection[str], header: bool) -> UsageError:
    if header and 2 * _words(first.names) <= len(first.names):
        return UsageError(
            f"{source} seems to have no header: line {first.line} holds numbers; add a row of "
            "column names, or say that there is none (--no-header)"
        )
    present = first.keys
    absent = next(name for name in expect if column_key(name) not in present)
    return no_such_column(source, absent, [name for name in first.names if name])


def _words(cells: list[str]) -> int:
    """How many cells have a letter, and are no number such as 1e5."""
    return sum(1 for cell in cells if any(map(str.isalpha, cell)) and not parse_number(cell))


def _find_start(heads: dict[str, list[_Row]], wanted: set[str], header: bool) -> _Start:
    return _find_header(heads, wanted) if header else _find_first_row(heads)


def _find_header(heads: dict[str, list[_Row]], wanted: set[str]) -> _Start:
    """Take the row with most of the wanted names, then with most words; the first of equals."""
    starts = [
        _Start(separator, row.line, row.cells)
        for separator, rows in heads.items()
        for row in rows
        if row.cells
    ]
    return max(
        starts,
        key=lambda start: (
            len(wanted & start.keys),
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
    first = rows[0]
    if width > 1:
        # Only a lone text is a title: a short first row of data must be reported, not skipped.
        first = next((row for row in rows if not _is_remark(row)), first)
    # Separators at the ends of the lines make no columns.
    while width > 1 and not any(_cell(row, width - 1) for row in rows):
        width -= 1
    return _Start(separator, first.line, [str(number + 1) for number in range(width)])


def _cell(row: _Row, index: int) -> str:
    return row.cells[index] if index < len(row.cells) else ""


def _is_header(row: _Row, keys: list[str]) -> bool:
    return len(row.cells) >= len(keys) and all(
        column_key(cell) == key for cell, key in zip(row.cells, keys, strict=False)
    )


def _is_remark(row: _Row) -> bool:
    """Tell whether a row has words in its first cell, and nothing else."""
    return _words(row.cells[:1]) == 1 and not any(row.cells[1:])


def _body(
    found: Iterable[_Row], source: str, start: _Start, header: bool, notes: list[str]
) -> list[_Row]:
    keys = [column_key(name) for name in start.names]
    width = max(index for index, name in enumerate(start.names) if name) + 1
    rows, skipped = [], []
    for row in found:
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
        if _holds_rows(row, width, start.separator):
            notes.append(_about_swallowed_rows(row, source, start.separator))
        _check_width(row, width, source, start.separator)
    if not rows:
        raise UsageError(f"{source} has no rows below its header on line {start.line}")
    notes.extend(f"{source}: skipped line {line} ({why})" for line, why in sorted(skipped))
    return rows


def _holds_rows(row: _Row, width: int, separator: str) -> bool:
    """Tell whether most of the lines inside a row's quotes could be rows themselves."""
    lines = [line for line in row.spans if line.strip()]
    like_rows = [line for line in lines if line.count(separator) >= width - 1]
    return width > 1 and len(like_rows) > len(lines) / 2


def _about_swallowed_rows(row: _Row, source: str, separator: str) -> str:
    place = f"{source}, line {row.line}"
    joined = f"joins the lines up to {row.line + len(row.spans) - 1} into one row"
    if '"' in (cell.strip() for cell in row.spans[0].split(separator)):
        raise UsageError(f'{place}: a ditto mark or lone quote (") {joined}; write the value out')
    return f'{place}: a quote (") {joined}; remove it if they are rows of their own'


def _is_total(rows: list[_Row]) -> bool:
    """Tell whether the last row starts with a word such as "Total" that no other row has there."""
    *others, last = rows
    for index, word in enumerate(last.cells):
        if word:
            if not _TOTAL.fullmatch(word):
                return False
            return all(_cell(row, index) != word for row in others)
    return False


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
