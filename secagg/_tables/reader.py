"""Finding the table in a file: its separator, its header and its last row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import islice, zip_longest
from typing import NamedTuple, TypedDict

from .._base.errors import UsageError
from .._base.files import PathLike, as_path, read_file
from .cells import clean, parse_number, quoted
from .decoding import check_is_text, readings
from .formats import FileFormat, unpack
from .frames import read_frame, read_other_sheets
from .limits import MAX_COLUMNS, check_bytes, check_cells, check_limit
from .names import column_key, no_such_column
from .table import Table
from .totals import total_rows
from .workbook import UNCOMPUTED, Sheet, notes_on_columns, notes_on_rows, read_sheets

# In order of preference: commas also occur inside numbers and texts.
_SEPARATORS = "\t;|,"
_HEADER_WITHIN_ROWS = 100
_REMEMBERED_CELLS = 2**17
_FENCE = re.compile(r"```\w*")  # around a table that was copied from Markdown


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
    separator: str | None  # None on a sheet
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
    """Read a file in any `FileFormat`, with a row or more and the columns in `expect`.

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
    data, kind = unpack(read_file(path), source)
    if kind is FileFormat.TEXT:
        return _from_text(data, source, expect, header, encoding, decimal)
    if kind is FileFormat.XLSX:
        return _from_sheets(read_sheets(data, source, sheet), source, expect, header, decimal)
    if kind in (FileFormat.XLS, FileFormat.ODS):
        sheets = read_other_sheets(data, source, kind, sheet)
        return _from_sheets(sheets, source, expect, header, decimal)
    table = read_frame(data, source, kind, encoding, decimal)
    _check_columns(source, table.names)
    for name in expect:
        table.column_names.find(name)
    return table


def _from_text(
    data: bytes,
    source: str,
    expect: Collection[str],
    header: bool,
    encoding: str | None,
    decimal: str | None,
) -> Table:
    text, start, guessed = _locate(data, source, expect, header, encoding)
    assert start.separator is not None
    check_cells(source, text.count(start.separator))
    notes = []
    if guessed:
        notes.append(
            f"{source} is not UTF-8; read it as {guessed} (if its texts look wrong, name its "
            "encoding with --encoding)"
        )
    rows = _body(_rows(text, start.separator), source, start, header, notes)
    return _table(source, start, _columns(rows, start), rows, decimal, notes)


def _from_sheets(
    sheets: list[Sheet], source: str, expect: Collection[str], header: bool, decimal: str | None
) -> Table:
    sheet, start = _locate_sheet(sheets, source, expect, header)
    notes = [
        f"{source}: skipped the {'hidden ' if each.is_hidden else ''}sheet {quoted(each.title)} "
        "(--sheet chooses one)"
        for each in sheets
        if each is not sheet and (each.rows or each.is_hidden)
    ]
    found = (_Row(*row) for row in sheet.rows)
    rows = _body(found, source, start, header, notes, sheet.lines_of_totals())
    columns = _columns(rows, start)
    notes += notes_on_rows(sheet.markup, source, [row.line for row in rows])
    table = _table(source, start, columns, rows, decimal, notes)
    return replace(table, column_notes=notes_on_columns(sheet.markup, source, start.names, columns))


def _check_columns(source: str, names: Sequence[str]) -> None:
    check_limit(source, sum(1 for name in names if name), MAX_COLUMNS, "columns", "keep fewer")


def _columns(rows: list[_Row], start: _Start) -> list[list[str]]:
    columns = zip_longest(start.names, *(row.cells for row in rows), fillvalue="")
    return [list(column[1:]) for column in islice(columns, len(start.names))]


def _table(
    source: str,
    start: _Start,
    columns: list[list[str]],
    rows: list[_Row],
    decimal: str | None,
    notes: list[str],
) -> Table:
    """The table of those columns that have a name."""
    names, named = [], []
    for number, (name, column) in enumerate(zip(start.names, columns, strict=True), 1):
        if name:
            names.append(name)
            named.append(column)
        elif any(column):
            notes.append(f"{source}: skipped column {number}, which has no name")
    lines = [row.line for row in rows]
    return Table(source, names, named, lines, start.separator, decimal, notes)


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """Yield the rows that hold anything."""
    taken: list[str] = []
    cleaned = lru_cache(_REMEMBERED_CELLS)(clean)  # Most cells of a large table are repeats.

    def lines() -> Iterator[str]:
        for each in io.StringIO(text, newline=None):
            taken.append(each)
            yield each

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        taken.clear()
        try:
            cells = list(map(cleaned, next(reader)))
        except StopIteration:
            return
        except csv.Error:
            yield _Row(line, [], broken=True)
        else:
            if any(cells):
                yield _Row(line, cells, spans=tuple(taken) if len(taken) > 1 else ())


def _locate_sheet(
    sheets: list[Sheet], source: str, expect: Collection[str], header: bool
) -> tuple[Sheet, _Start]:
    """Return the one sheet that has the expected columns."""
    wanted = {column_key(name) for name in expect}
    located = []
    for sheet in sheets:
        if head := [_Row(*row) for row in sheet.rows[:_HEADER_WITHIN_ROWS]]:
            start = _find_start({",": head}, wanted, header)
            located.append((sheet, start._replace(separator=None)))
    fit = [(sheet, start) for sheet, start in located if wanted <= start.keys]
    if len(fit) == 1:
        return fit[0]
    if fit:
        titles = ", ".join(quoted(sheet.title) for sheet, _ in fit)
        raise UsageError(f"{source} has a table on each of {titles}; choose one (--sheet)")
    problems = [f"{source} holds no table"]
    if located:
        nearest = max((start for _, start in located), key=lambda start: len(wanted & start.keys))
        problems = [str(_lacking(source, nearest, expect, header))]
        if UNCOMPUTED in nearest.names:
            problems.append("formulas have no saved value, so open and save it in a spreadsheet")
    if hidden := [quoted(sheet.title) for sheet in sheets if sheet.is_hidden]:
        problems.append(f"--sheet reads a hidden sheet: {', '.join(hidden)}")
    raise UsageError("; ".join(problems))


def _locate(
    data: bytes, source: str, expect: Collection[str], header: bool, encoding: str | None
) -> tuple[str, _Start, str | None]:
    """Return the first reading of the bytes that has the expected columns."""
    wanted = {column_key(name) for name in expect}
    first = None
    for raw, guessed in readings(data, source, encoding):
        text = raw.replace("\0", "").replace("\ufeff", "")
        if first is None:
            check_is_text(text, source)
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
        first = next((row for row in rows if not (_is_remark(row) or _is_fence(row))), first)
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


def _is_fence(row: _Row) -> bool:
    return not any(row.cells[1:]) and bool(_FENCE.fullmatch(_cell(row, 0)))


def _body(
    found: Iterable[_Row],
    source: str,
    start: _Start,
    header: bool,
    notes: list[str],
    summary_lines: Collection[int] = (),
) -> list[_Row]:
    """The rows of data. Every other row gets a note."""
    _check_columns(source, start.names)
    keys = [column_key(name) for name in start.names]
    width = max(index for index, name in enumerate(start.names) if name) + 1
    rows, skipped = [], []
    for row in found:
        if row.line < start.line:
            skipped.append((row.line, "above the table"))
        elif _is_fence(row):
            skipped.append((row.line, "a code fence"))
        elif header and _is_header(row, keys[:width]):
            if row.line > start.line:
                skipped.append((row.line, "the header again"))
        elif row.line in summary_lines:
            skipped.append((row.line, "totals"))
        else:
            rows.append(row)
    while rows and width > 2 and _is_remark(rows[-1]):
        skipped.append((rows.pop().line, "a remark below the table"))
    totals = total_rows([row.cells for row in rows])
    skipped += [(rows[index].line, "totals") for index in totals]
    rows = [row for index, row in enumerate(rows) if index not in totals]
    if start.separator is not None:  # on a sheet, no cell can slip into another column
        for row in rows:
            if row.spans and _holds_rows(row, width, start.separator):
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
