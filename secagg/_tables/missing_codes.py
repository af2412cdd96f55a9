"""Values that seem to stand for a gap, such as -9999 or UNK. Only the user can declare them."""

import re
from collections.abc import Sequence

import numpy as np

from .cells import STATA_MISSING, missing_code_option, quoted
from .columns import Booleans, Codes, Floats, TableColumn

# What codebooks use: 7 to 9; 77, 888 and 9999; 97 and 998; 99.9; their negatives; and -1 to -6.
_NINES = [float(digits * "9") for digits in range(2, 11)] + [99.9, 99.99, 999.9, 999.99, 9999.9]
_POSITIVE_CODES = [
    *_NINES,
    *(7, 8, 9, 666, 6666),
    *(int(digits * digit) for digit in "78" for digits in range(2, 7)),
    *(10**digits - less for digits in range(2, 7) for less in (2, 3, 4, 5)),
]
_CODES = np.array([*_POSITIVE_CODES, *(-code for code in _POSITIVE_CODES), *range(-6, 0), -66])
_USUAL_CODES = {-1, -9, *_NINES, *(-code for code in _NINES)}
_TAIL = 0.1  # of the rows, at one end of a column
_NEIGHBOURS = 5  # values on each side, to compare a value's number of rows with
_PILE_ROWS, _PILE_FACTOR = 8, 4
_RARE_SHARE = 0.2

# REDCap's standard codes, but for those that are also usual abbreviations, such as NP and INV.
_REDCAP_CODES = {"NI", "UNK", "NASK", "ASKU", "NAV", "NAVU", "MSK"}
_MARKS = {".", *STATA_MISSING}
_NO_ANSWER = re.compile(
    r"-+|-9+|99+|unk|unknown|missing|refused|declined|don.?t know|do not know|no (answer|data)"
    r"|no information|not (asked|known|available|recorded|applicable|done|stated)"
    r"|asked but unknown|.+ \((ni|unk|nask|asku|nav|navu|msk|na)\)"
)


def look_like_codes(values: Floats) -> Booleans:
    return np.isin(values, _CODES)


def written(value: float) -> str:
    return f"{value:.15g}"


def suspected_numbers(column: Floats) -> list[float]:
    """The values that look like a code, and also stand apart from the column's other values."""
    present = column[~np.isnan(column)]
    values, counts = np.unique(present, return_counts=True)
    is_code = look_like_codes(values)
    if len(values) < 3 or not is_code.any():
        return []
    is_plain = ~is_code
    if is_plain.sum() < 2:
        is_plain[np.argsort(np.abs(values))[:2]] = True
    inner = np.flatnonzero(is_plain)
    first, last = inner[0], inner[-1] + 1
    above = _far_above(values[first:], counts[first:], last - first)
    below = -_far_above(-values[:last][::-1], counts[:last][::-1], last - first)
    codes = np.flatnonzero(is_code).tolist()
    piled = [values[index] for index in codes if _is_pile(values, counts, index)]
    found = {*above, *below, *piled}
    is_left = ~np.isin(values, list(found))
    found.update(_lone_negatives(values[is_left], counts[is_left]))
    return sorted(map(float, found))


@np.errstate(over="ignore")
def _far_above(values: Floats, counts: Codes, start: int) -> Floats:
    """The sorted values from `start` on look like codes. Return those beyond a wide gap.

    It is wide if it is twice any gap below it, and wider than the top tenth of the rows below it.
    So a long tail may reach 99, but ages that end at 80 do not.
    """
    for index in range(start, len(values)):
        rest, rows = values[:index], counts[:index].cumsum()
        tail = rest[-1] - rest[np.searchsorted(rows, (1 - _TAIL) * rows[-1])]
        gap = values[index] - rest[-1]
        if gap > tail and gap / 2 >= np.diff(rest).max():
            far = values[index:]
            # Alone, a 7 or an 8 is more likely a dose or a score, as in 1, 2, 4, 8.
            return far if np.abs(far).max() >= 9 else far[:0]
    return values[:0]


def _is_pile(values: Floats, counts: Codes, index: int) -> bool:
    """Whether a code has far more rows than the values around it, as 99 may among weights."""
    if len(values) <= 2 * _NEIGHBOURS or values[index] not in _USUAL_CODES:
        return False
    around = [*counts[:index][-_NEIGHBOURS:], *counts[index + 1 :][:_NEIGHBOURS]]
    return bool(counts[index] >= max(_PILE_ROWS, _PILE_FACTOR * max(around)))


def _lone_negatives(values: Floats, counts: Codes) -> list[float]:
    """One or two codes in a column that is otherwise never negative."""
    is_negative = values < 0
    negatives = values[is_negative].tolist()
    if not 0 < len(negatives) <= 2 or (~is_negative).sum() < 2:
        return []
    # A scale such as worse, same and better has many rows below zero, and about as many above.
    below, above = counts[is_negative].sum(), counts[values > 0].sum()
    if values[0] == -values[-1] and below >= max(_RARE_SHARE * counts.sum(), 2 / 3 * above):
        return []
    is_tail = values[:4].tolist() == [-2, -1, 0, 1] and (np.diff(counts[:4]) >= 0).all()
    if is_tail:  # of a measurement that thins out below zero
        return []
    return negatives if look_like_codes(values[is_negative]).all() else []


def suspected_texts(categories: Sequence[str], *, is_feature: bool) -> list[str]:
    """As a feature's category, "unknown" is an answer like any. As a class or a site it is not."""
    return [
        each
        for each in categories
        if each in _REDCAP_CODES
        or each.lower() in _MARKS
        or (not is_feature and _NO_ANSWER.fullmatch(each.lower()))
    ]


def note_missing_codes(column: TableColumn, notes: list[str], *, is_feature: bool = True) -> None:
    if column.categories is None:
        note_numbers(column.name, suspected_numbers(column.values), notes)
    elif texts := suspected_texts(column.categories, is_feature=is_feature):
        notes.append(
            f"column {quoted(column.name)} has {', '.join(map(quoted, texts))} among its values; "
            f"if that means missing, pass {missing_code_option(column.name, texts)}"
        )


def note_numbers(name: str, codes: Sequence[float], notes: list[str]) -> None:
    if texts := [written(code) for code in codes]:
        notes.append(
            f"column {quoted(name)} has {' and '.join(texts)} far from its other values, or far "
            f"more often; if that means missing, pass {missing_code_option(name, texts)}"
        )
