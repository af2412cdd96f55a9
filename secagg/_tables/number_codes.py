"""Codes that look like numbers, such as the diagnosis 038.9 or a postcode."""

import re
from collections.abc import Sequence

import numpy as np

from .columns import TableColumn, tells_zeros_apart
from .table import Table, has_leading_zero

_BARE_EXPONENT = re.compile(r"\d+[eE]\d+")  # programs write 1e+05 or 1.0E5
_CODE_WORDS = {"code", "diagnosis", "diag", "dx", "icd", "cpt", "drg", "snomed", "loinc"}
_CODE_WORDS |= {"zip", "zipcode", "postcode", "postal", "plz", "fips"}
# With any other word the name may be a measurement's, as age_at_diagnosis is.
_WORDS_AROUND = {"main", "primary", "principal", "secondary", "admission", "discharge", "cm"}
_WORDS_AROUND |= {"patient", "home", "post", "area", "procedure"}
_ROWS_PER_CODE = 10
_FEWEST_CODES, _MOST_CODES = 4, 100
_STEPS_PER_CODE = 50


def written_as_codes(tables: Sequence[Table], name: str) -> str | None:
    """What in a column's spelling is lost when it is read as numbers, if anything."""
    for table in tables:
        cells = set(table.cells(name))
        if any(map(has_leading_zero, cells)):
            return "has leading zeros"
        if any(map(_BARE_EXPONENT.fullmatch, cells)):
            return "has values like 1E5"
        if tells_zeros_apart(cells):
            return "has values that differ only in their last zeros"
    return None


def why_codes(column: TableColumn, tables: Sequence[Table]) -> str | None:
    """Why a column that is read as numbers may hold codes."""
    present = column.values[~column.gaps]
    values = np.unique(present)
    # Codes repeat. Where values seldom do, 08.5 or 1.50 is only how somebody typed a measurement.
    if 2 * len(values) <= len(present) and (reason := written_as_codes(tables, column.name)):
        return reason
    if len(values) <= 2:  # two numbers make the same feature as two categories
        return None
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", column.name).lower()))
    if words & _CODE_WORDS and words <= _CODE_WORDS | _WORDS_AROUND:
        return "is named like a code"
    is_few = _FEWEST_CODES <= len(values) <= min(_MOST_CODES, len(present) / _ROWS_PER_CODE)
    if is_few and np.median(values) >= 100 and values[0] >= 0 and values[-1] < 1e15:
        # Doses and years lie on a coarse grid, and fill much of it. Codes are scattered.
        hundredths = (100 * values).round().astype(np.int64)
        step = np.gcd.reduce(np.diff(hundredths))
        is_exact = np.allclose(hundredths, 100 * values, rtol=0, atol=1e-6)
        if is_exact and np.ptp(hundredths) > _STEPS_PER_CODE * len(values) * step:
            return "has only a few scattered values"
    return None
