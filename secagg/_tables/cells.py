"""What one cell says: a text, a number, or nothing."""

import datetime
import math
import re
import shlex
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

_MISSING = {"", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n"}
_MISSING |= {"#n/a", "#nv", "#n/d", "#n/b"}
# A spreadsheet's other errors, in any language: #DIV/0!, #NAME?, #¡VALOR!, Err:502.
_ERROR = re.compile(r"#[¡¿]?[^\W\d][\w/]+[!?]|err:5\d\d")
# In a column of texts these can be answers ("pain: none", "test: -").
_NO_NUMBER = {"none", "missing", "-", "--", ".", "\u2013", "\u2014"}
STATA_MISSING = {f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz_"}  # SAS has them too
_NO_NUMBER |= STATA_MISSING

_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\u200e\u200f\ufeff]")
_PLAIN = re.compile(r"-?\d+(?:([.,])\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
_UNIT = re.compile(r" ?([%$€£¥]) ?")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[ '\u2019{grouping}]\d{{3}})+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, grouping in (".,", ",.")
}


class Number(NamedTuple):
    """A cell's value under each decimal mark that fits: 1.234 has two."""

    with_point: float | None
    with_comma: float | None
    unit: str = ""

    def value(self, mark: str) -> float | None:
        return self.with_point if mark == "." else self.with_comma

    @property
    def only_mark(self) -> str | None:
        return "." if self.with_comma is None else "," if self.with_point is None else None


class StoredNumber(str):
    """A number that its file stores as one. Its point says nothing of how texts write theirs."""

    __slots__ = ()


def cell_text(value: object) -> str:
    """Return a typed value, such as a workbook's, as the text that a CSV file would hold."""
    if isinstance(value, float) and math.isfinite(value):
        digits = repr(float(value)).removesuffix(".0")
        # With a fourth decimal, 1.234 never equals a text that may mean a thousand and more.
        return StoredNumber(re.sub(r"\.\d{3}$", r"\g<0>0", digits))
    if isinstance(value, Decimal):
        return cell_text(float(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else clean(str(value))


def clean(cell: str) -> str:
    """Return a cell as it looks on screen: accents composed, spaces single, nothing invisible."""
    if not (cell.isascii() and cell.isprintable()):
        cell = unicodedata.normalize("NFC", _INVISIBLE.sub("", cell))
    return " ".join(cell.split())


def is_missing(cell: str, *, among_numbers: bool = False) -> bool:
    folded = cell.lower()
    if folded in _MISSING or (among_numbers and folded in _NO_NUMBER):
        return True
    return folded.startswith(("#", "err:")) and bool(_ERROR.fullmatch(folded))


def parse_number(cell: str) -> Number | None:
    if isinstance(cell, StoredNumber):
        return Number(float(cell), float(cell))
    if plain := _PLAIN.fullmatch(cell):  # most cells
        value, mark = float(cell.replace(",", ".")), plain[1]
        if not mark:
            return Number(value, value)
        grouped = float(cell.replace(mark, "")) if _THOUSANDS.fullmatch(cell) else None
        return Number(value, grouped) if mark == "." else Number(grouped, value)
    unit = ""
    if not cell.isascii():
        # Full-width digits become plain; a superscript must not, or 10² would be 102.
        cell = re.sub("[\uff01-\uff5e]", lambda wide: chr(ord(wide[0]) - 0xFEE0), cell)
        cell = cell.replace("\u2212", "-").replace("\u2013", "-")
    if found := _UNIT.search(cell):
        before, unit, after = cell[: found.start()], found[1], cell[found.end() :]
        if before.strip("(+-") and after.strip(")-"):
            return None
        cell = before + after
    if negative := _NEGATIVE.fullmatch(cell):
        cell = "-" + (negative[1] or negative[2])
    scale = 100 if unit == "%" else 1
    with_point, with_comma = (
        float(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(mark, ".")) / scale
        if form.fullmatch(cell)
        else None
        for mark, form in _FORMS.items()
    )
    return None if with_point is with_comma is None else Number(with_point, with_comma, unit)


def quoted(cell: str) -> str:
    """Return a cell for a message: short, and on one line."""
    return repr(cell if len(cell) <= 40 else cell[:37] + "...")


def missing_code_option(column: str, codes: Iterable[str]) -> str:
    """Return the flags that declare these codes, for a message: ready to be pasted into a shell."""
    return " ".join(f"--missing-code {shlex.quote(f'{column}={code}')}" for code in codes)


def as_text(cell: str) -> str:
    """For a CSV file that we write. A spreadsheet would run a cell that starts like a formula."""
    cell = clean(cell)
    is_formula = len(cell) > 1 and cell[0] in "=+-@" and not parse_number(cell)
    return f"'{cell}" if is_formula else cell
