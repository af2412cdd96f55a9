"""Which columns are no features, and what else about a column its user should hear."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal

import numpy as np

from .columns import Booleans, Floats, TableColumn
from .names import column_key
from .number_codes import why_codes
from .table import Table

_MOST_TEXTS = 100
_CODE = re.compile(r"(?i:(^|[ _.-])id)$|[a-z]I[Dd]$")
_NUMBER = r"(id|identifier|no|nr|nbr|num|number|#|code|key|ref|name)"
_PERSON = re.compile(
    rf"(patient|subject|subj|participant|person|member|case|record|medicalrecord|chart|encounter"
    rf"|accession|nhs|mrn|ssn|uuid|guid|email|phone){_NUMBER}?"
    rf"|(pat|pt|study|sample|admission|hospital|row|serial|account)(id|no|nr|num|number|#)"
    r"|(p|e|u|usubj)?id|identifier|(first|last|full|sur|family|given)?name|unnamed:\d+"
)
NEAR_TWINS = "that differ only in spaces, punctuation, zeros or width, and count as different ones"
_FEW_VALUES = 10  # up to here, a column named "case" or "subject" is an answer, and no person
_ENOUGH_ROWS = 20  # for a pattern in a column's values to be more than chance
_SERIAL_DATES = (32874, 51136)  # the years 1990 to 2039, as spreadsheets count days
_DITTO = {'"', "''", "\u3003", "\u201d", "ditto"}


def is_code(name: str) -> bool:
    """The size of a ward_id means nothing."""
    return bool(_CODE.search(name))


def why_useless(column: TableColumn, rows: Booleans, *, any_count: bool) -> str | None:
    present = column.values[rows & ~column.gaps]
    distinct = len(np.unique(present))
    if 2 * len(present) < rows.sum():
        return "most of its cells are missing"
    if distinct == 1:
        return "it has one value only"
    if is_code(column.name) and 2 * distinct > len(present):
        return "it looks like an identifier"
    if not any_count and distinct > min(_MOST_TEXTS, max(2, len(present) // 2)):
        return f"it has {distinct} different texts (--categorical keeps it)"
    return None


def names_people(column: TableColumn) -> bool:
    """Judged by its name, or by many texts that each have few rows."""
    present = column.values[~column.gaps]
    distinct = len(np.unique(present))
    if _PERSON.fullmatch(re.sub(r"[.-]", "", column_key(column.name))):
        whole = np.array_equal(present, present.round())
        return whole and (distinct > _FEW_VALUES or 2 < distinct == len(present))
    has_few_rows_each = len(present) < 10 * distinct
    return column.categories is not None and distinct > _ENOUGH_ROWS and has_few_rows_each


def repeats(column: TableColumn, sites: TableColumn) -> bool:
    """Whether some site has a value twice. Two sites may each count from 1."""
    pairs = np.stack([sites.values, column.values], 1)[~(sites.gaps | column.gaps)]
    return len(np.unique(pairs, axis=0)) < len(pairs)


def counts_rows(column: TableColumn, sites: TableColumn) -> bool:
    """Whole numbers that all differ and leave few gaps, in the whole table or at each site."""
    values = column.values[~column.gaps]
    if column.categories is not None or len(values) < _ENOUGH_ROWS or (values % 1).any():
        return False
    owners = sites.values[~column.gaps]
    at_sites = (values[owners == site] for site in range(len(sites.categories or ())))
    return _is_dense(values) or all(map(_is_dense, at_sites))


def _is_dense(values: Floats) -> bool:
    count = len(values)
    return 1 < count == len(np.unique(values)) and float(np.ptp(values)) < 1.25 * count


def has_near_twins(column: TableColumn) -> bool:
    """Signs stay, since "A+" is not "A-"."""
    names = [unicodedata.normalize("NFKC", name).casefold() for name in column.categories or ()]
    return len({_bare(name) for name in names}) < len(names)


def _bare(name: str) -> str:
    if re.fullmatch(r"\d+(\.\d+)?", name, re.ASCII):
        return str(Decimal(name).normalize())
    return re.sub(r"[ _*]|[.,;:]$", "", name)


def doubts(column: TableColumn, tables: Sequence[Table], *, is_declared: bool) -> Iterator[str]:
    """What may make a column that is used mean something else. No cell is quoted."""
    name = column.name
    if column.categories is not None:
        if _DITTO.intersection(map(str.lower, column.categories)):
            yield "has ditto marks, which count as a category; write the values out"
        if has_near_twins(column):
            yield f"has categories {NEAR_TWINS}"
        return
    if len(tables) > 1 and len({table.unit(name) for table in tables} - {None}) > 1:
        yield "has a sign such as % or $ in some files only; 12% is read as 0.12"
    if not is_declared and (reason := why_codes(column, tables)):
        yield (
            f"{reason}, and is read as numbers; if they are codes, pass --categorical, and "
            "otherwise --numeric"
        )
    values = np.unique(column.values[~column.gaps])
    if len(values) <= _FEW_VALUES:
        return
    is_whole = not (values % 1).any()
    if is_whole and _SERIAL_DATES[0] <= values[0] and values[-1] < _SERIAL_DATES[1]:
        yield "may hold dates, saved as serial numbers; if it does, --ignore it"
    elif is_whole and values[0] >= 10**4 and len(values) == (~column.gaps).sum():
        yield "has long whole numbers that all differ; if it is an identifier, --ignore it"
