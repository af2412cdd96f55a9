"""The sheets of an .xlsx workbook, with each cell as the text that a CSV file would hold."""

import io
import re
import zipfile
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from .._base.errors import UsageError
from .cells import StoredNumber, cell_text, quoted
from .formats import FileFormat, reading, require_readers
from .limits import check_cells
from .sheet_markup import SheetMarkup, read_markup

UNCOMPUTED = "#UNCOMPUTED!"  # a formula without a value. It is missing, as any error cell is.
_ZERO_PADDED = re.compile(r"(00+)(?:\.(0+))?")

_Rows = list[tuple[int, list[str]]]  # the rows that hold anything, each with its number


@dataclass(frozen=True, repr=False)
class Sheet:
    title: str
    rows: _Rows
    markup: SheetMarkup = field(default_factory=SheetMarkup)
    is_hidden: bool = False

    def lines_of_totals(self) -> set[int]:
        """A sum in a column that is mostly empty is somebody's calculation beside the table."""
        filled = Counter(
            column for _, texts in self.rows for column, text in enumerate(texts, 1) if text
        )
        return {row for row, column in self.markup.summaries if 2 * filled[column] > len(self.rows)}


def read_sheets(data: bytes, source: str, name: str | None) -> list[Sheet]:
    """The sheet with that name, or all. A hidden one comes without rows, unless it is named."""
    require_readers(source, FileFormat.XLSX, openpyxl="openpyxl")
    from openpyxl import load_workbook

    sheets = []
    with (
        reading(source, FileFormat.XLSX),
        closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book,
    ):
        for title in pick_sheets([each.title for each in book.worksheets], source, name):
            sheet: Any = book[title]
            if name is None and sheet.sheet_state != "visible":
                sheets.append(Sheet(title, [], is_hidden=True))
                continue
            with sheet._get_source() as xml:  # openpyxl has no public way to a sheet's XML
                markup = read_markup(xml.read(), zeros_may_be_stand_ins=_asks_to_be_computed(data))
            sheets.append(Sheet(title, _rows(sheet, markup, source), markup))
    return sheets


def pick_sheets(titles: Sequence[str], source: str, name: str | None) -> Sequence[str]:
    if name is None:
        return titles
    if named := [title for title in titles if title.casefold() == name.casefold()]:
        return named
    shown = ", ".join(map(quoted, titles))
    raise UsageError(f"{source} has no sheet {quoted(name)}; its sheets are {shown}")


def _asks_to_be_computed(data: bytes) -> bool:
    """openpyxl reports this flag as set where a file leaves it out, so it is read here."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        part = "xl/workbook.xml"
        return part in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read(part)


def _rows(sheet: Any, markup: SheetMarkup, source: str) -> _Rows:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut the table short
    rows, count = [], 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        count += len(cells) or 1
        check_cells(source, count)
        texts = [
            UNCOMPUTED if (number, column) in markup.uncomputed else _text(cell)
            for column, cell in enumerate(cells, 1)
        ]
        if any(texts):
            rows.append((number, texts))
    width = max((len(texts) for _, texts in rows), default=0)
    check_cells(source, width * len(rows))
    rows = [(number, texts + [""] * (width - len(texts))) for number, texts in rows]
    _fill_merged(rows, markup, width)
    return rows


def _text(cell: Any) -> str:
    """A format such as 00000 is how a spreadsheet keeps a code's leading zeros, so it is applied.

    Any other only rounds or decorates the number.
    """
    value = cell.value
    if type(value) in (int, float) and (padded := _ZERO_PADDED.fullmatch(cell.number_format)):
        shown = f"{value:0{len(padded[0])}.{len(padded[2] or '')}f}"
        if float(shown) == value:
            return StoredNumber(shown)
    return cell_text(value)


def _fill_merged(rows: _Rows, markup: SheetMarkup, width: int) -> None:
    """A cell that is merged over several rows holds for each, but is saved in the first only."""
    numbers = [number for number, _ in rows]
    for column, top, bottom in markup.merged:
        covered = rows[bisect_left(numbers, top) : bisect_right(numbers, bottom)]
        if covered and covered[0][0] == top and column <= width:
            for _, texts in covered:
                texts[column - 1] = covered[0][1][column - 1]


def notes_on_rows(markup: SheetMarkup, source: str, lines: Sequence[int]) -> list[str]:
    notes = []
    if hidden := [line for line in lines if line in markup.hidden_rows]:
        notes.append(
            f"{source}: read {len(hidden)} hidden or filtered rows too, the first on line "
            f"{hidden[0]}; delete them if they do not belong"
        )
    return notes


def notes_on_columns(
    markup: SheetMarkup, source: str, names: Sequence[str], columns: Sequence[Sequence[str]]
) -> list[tuple[str, str]]:
    """Each column that is not read as the sheet shows it on screen, with a note."""
    notes = []
    for number, (name, cells) in enumerate(zip(names, columns, strict=True), 1):
        if any(number in span for span in markup.hidden_columns):
            note = f"read the hidden column {quoted(name)} too; --ignore leaves it out of training"
            notes.append((name, f"{source}: {note}"))
        if UNCOMPUTED in cells:
            note = (
                f"column {quoted(name)} has {cells.count(UNCOMPUTED)} formulas with no saved "
                "value, which count as missing; open and save the file in a spreadsheet program, "
                "or train with --ignore"
            )
            notes.append((name, f"{source}: {note}"))
    return notes
