"""What a sheet's XML says beside its values.

openpyxl tells these things only when it holds every cell as an object, and it never gives both a
formula and its value. Rows and columns count from 1.
"""

import io
import re
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, iterparse

_SUMMARY = re.compile(
    r"(?:ROUND\()?(?:_XLFN\.)?(?:SUM|SUBTOTAL|AVERAGE|MEDIAN|MIN|MAX|COUNTA?|STDEV[.A-Z]*)"
    r"\((?:\d+,)?(?P<column>[A-Z]+)\d+:(?P=column)\d+\)(?:,\d+\))?"
)
_ANY_MARKUP = re.compile(rb"hidden=.[1t]|mergeCell|[<:]f[\s/>]")
_TRUE = ("1", "true")


@dataclass(repr=False)
class SheetMarkup:
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: list[range] = field(default_factory=list)
    merged: list[tuple[int, int, int]] = field(default_factory=list)  # column, top and bottom row
    uncomputed: set[tuple[int, int]] = field(default_factory=set)  # row and column of a formula
    summaries: set[tuple[int, int]] = field(default_factory=set)  # those that sum their own column


def read_markup(xml: bytes, *, zeros_may_be_stand_ins: bool) -> SheetMarkup:
    """XlsxWriter saves 0 for every formula, and marks the workbook to be computed on opening."""
    from openpyxl.utils import range_boundaries

    markup = SheetMarkup()
    if not _ANY_MARKUP.search(xml):  # as in most exports, which are then parsed only once
        return markup
    formulas: dict[tuple[int, int], str | None] = {}  # with their saved values
    row = 0
    for _, element in iterparse(io.BytesIO(xml)):
        tag = element.tag.rpartition("}")[2]
        if tag == "row":
            row = int(float(element.get("r", row + 1)))
            if element.get("hidden") in _TRUE:
                markup.hidden_rows.add(row)
            _read_formulas(element, row, formulas, markup)
            element.clear()
        elif tag == "col" and element.get("hidden") in _TRUE:
            first, last = int(element.attrib["min"]), int(element.attrib["max"])
            markup.hidden_columns.append(range(first, last + 1))
        elif tag == "mergeCell":
            left, top, _, bottom = range_boundaries(element.attrib["ref"])
            if left and top and bottom:
                markup.merged.append((left, top, bottom))
    if zeros_may_be_stand_ins and set(formulas.values()) == {"0"}:
        markup.uncomputed = set(formulas)
    else:
        markup.uncomputed = {place for place, value in formulas.items() if value is None}
    return markup


def _read_formulas(
    cells: Element, row: int, formulas: dict[tuple[int, int], str | None], markup: SheetMarkup
) -> None:
    from openpyxl.utils import column_index_from_string, get_column_letter

    column = 0
    for cell in cells:
        letters = cell.get("r", "").rstrip("0123456789")
        column = column_index_from_string(letters) if letters else column + 1
        formula = cell.findtext("{*}f")
        if formula is None:
            continue
        value = cell.findtext("{*}v")
        is_empty_text = value == "" and cell.get("t") == "str"  # as IF(A1 > 0, A1, "") may give
        formulas[row, column] = value if value or is_empty_text else None
        summary = _SUMMARY.fullmatch(formula.replace("$", "").replace(" ", "").upper())
        if summary and summary["column"] == get_column_letter(column):
            markup.summaries.add((row, column))
