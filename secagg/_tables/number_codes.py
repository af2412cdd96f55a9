"""Codes that look like numbers, such as the diagnosis 038.9 or a postcode."""

import re
from collections.abc import Sequence

import numpy as np

from .columns import Floats, TableColumn, tells_zeros_apart
from .table import Table, has_leading_zero

_BARE_EXPONENT = re.compile(r"\d+[eE]\d+")  # programs write 1e+05 or 1.0E5
_TOO_LONG = re.compile(r"\d{16,}")  # for a float to tell all such numbers apart
_CODE_WORDS = {"code", "icd", "cpt", "hcpcs", "drg", "ndc", "snomed", "loinc"}
_CODE_WORDS |= {"zip", "zipcode", "postcode", "postal", "plz", "fips"}
_CODE_WORDS |= {"diagnosis", "diag", "dx"}
# With any other word the name may be a measurement's, as age_at_diagnosis and drg_weight are.
_WORDS_AROUND = {"main", "primary", "principal", "secondary", "admission", "discharge", "cm"}
_WORDS_AROUND |= {"patient", "home", "post", "area", "procedure"}
_ROWS_PER_CODE = _FEW_VALUES = 10
_FEWEST_CODES, _MOST_CODES = 4, 100
# Steps of a column's grid for each of its values: ages fill theirs, and codes are scattered.
_SPARSE, _SCATTERED = 20, 50
_LAST_ZEROS = "has values that differ only in their last zeros"


def written_as_codes(tables: Sequence[Table], name: str) -> str | None:
    """What in a column's spelling is lost when it is read as numbers, if anything."""
    spellings = [set(table.cells(name)) for table in tables]
    if any(has_leading_zero(cell) for cells in spellings for cell in cells):
        return "has leading zeros"
    if any(_BARE_EXPONENT.fullmatch(cell) for cells in spellings for cell in cells):
        return "has values like 1E5"
    if any(_TOO_LONG.fullmatch(cell) for cells in spellings for cell in cells):
        return "has values of 16 digits or more"
    return _LAST_ZEROS if any(map(tells_zeros_apart, spellings)) else None


def why_codes(column: TableColumn, tables: Sequence[Table]) -> str | None:
    """Why a column that is read as numbers may hold codes."""
    present = column.values[~column.gaps]
    values = np.unique(present)
    # Codes repeat. Where values seldom do, 08.5 is only how somebody typed a measurement.
    if 2 * len(values) <= len(present) and (reason := written_as_codes(tables, column.name)):
        # Two sites may well write one measurement as 1.5 and as 1.50.
        is_measurement = len(values) > _FEW_VALUES and _steps_per_value(values) < _SPARSE
        if not (reason == _LAST_ZEROS and is_measurement):
            return reason
    if len(values) <= 2:  # two numbers make the same feature as two categories
        return None
    if _is_named_like_a_code(column.name):
        return "is named like a code"
    is_few = _FEWEST_CODES <= len(values) <= min(_MOST_CODES, len(present) / _ROWS_PER_CODE)
    if is_few and np.median(values) >= 100 and _steps_per_value(values) > _SCATTERED:
        return "has only a few scattered values"
    return None


def _is_named_like_a_code(name: str) -> bool:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if words[-1:] == ["code"]:
        return "of" not in words  # lines_of_code is a count
    telling = set(words) - _WORDS_AROUND
    return bool(telling) and telling <= _CODE_WORDS


def _steps_per_value(values: Floats) -> float:
    """On the coarsest grid that holds all values. 0 if they cannot be codes, by sign or digits."""
    if values[0] < 0 or values[-1] > 1e15 or not np.array_equal(values, values.round(2)):
        return 0
    hundredths = (100 * values).round().astype(np.int64)
    return float(np.ptp(hundredths) / np.gcd.reduce(np.diff(hundredths)) / len(values))
