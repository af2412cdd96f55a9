"""The sheets of an .xlsx workbook, with each cell as the text that a CSV file would hold."""

import datetime
import io
import re
import warnings
import zipfile
from contextlib import closing
from typing import Any

from .._base.errors import SecaggError, UsageError
from .cells import clean, quoted
from .limits import check_bytes, check_cells

ZIP_MAGIC = b"PK\x03\x04"

Sheet = list[tuple[int, list[str]]]  # the rows that hold anything, each with its number


def read_sheets(data: bytes, source: str, name: str | None, mark: str) -> dict[str, Sheet]:
    """The sheet with that name, or all that are visible. Numbers get the decimal `mark`."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise UsageError(f'reading {source} needs openpyxl: pip install ".[federation]"') from None
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            check_bytes(f"{source}, unpacked,", sum(part.file_size for part in archive.infolist()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and extensions, which hold no value
            with closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book:
                return {each.title: _rows(each, source, mark) for each in _pick(book, source, name)}
    except (SecaggError, MemoryError):
        raise
    except Exception as error:  # the library has no error class that covers a damaged file
        raise UsageError(
            f"{source} is a zip archive, but no .xlsx workbook that can be read; "
            "save the table as CSV, or as .xlsx again"
        ) from error


def _pick(book: Any, source: str, name: str | None) -> list[Any]:
    if name is None:
        return [each for each in book.worksheets if each.sheet_state == "visible"]
    if named := [each for each in book.worksheets if each.title.casefold() == name.casefold()]:
        return named
    titles = ", ".join(quoted(each.title) for each in book.worksheets)
    raise UsageError(f"{source} has no sheet {quoted(name)}; its sheets are {titles}")


def _rows(sheet: Any, source: str, mark: str) -> Sheet:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut the table short
    rows, count = [], 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        count += len(values) or 1
        check_cells(source, count)
        if any(cells := [_text(value, mark) for value in values]):
            rows.append((number, cells))
    width = max((len(cells) for _, cells in rows), default=0)
    check_cells(source, width * len(rows))
    return [(number, cells + [""] * (width - len(cells))) for number, cells in rows]


def _text(value: object, mark: str) -> str:
    if isinstance(value, float):
        # With a fourth decimal, 1.234 cannot be taken for a thousand and more.
        return re.sub(r"\.\d{3}$", r"\g<0>0", repr(value)).replace(".", mark)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else clean(str(value))
