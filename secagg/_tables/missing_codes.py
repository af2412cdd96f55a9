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
_MANY_VALUES = 10  # above this, a column is a measurement and no list of answers
_SEVERAL_ROWS = 3
_MOST_OUTLIERS = 3  # different values, at one end of a column
_REMOTE = 20  # times the range of all other values

# REDCap's standard codes, but for those that are also usual abbreviations, such as NP and INV.
_REDCAP_CODES = {"NI", "UNK", "NASK", "ASKU", "NAV", "NAVU", "MSK"}
_REDCAP_LABEL = re.compile(rf".+ \(({'|'.join(sorted(_REDCAP_CODES))}|NA)\)")
_MARKS = {".", *STATA_MISSING}
_NO_ANSWER = re.compile(
    r"-+|-9+|99+|unk|unknown|missing|refused|declined|don.?t know|do not know|no (answer|data)"
    r"|no information|not (asked|known|available|recorded|applicable|done|stated)"
    r"|asked but unknown"
)


def look_like_codes(values: Floats) -> Booleans:
    return np.isin(values, _CODES)


def written(value: float) -> str:
    return f"{value:.15g}"


def suspected_numbers(column: Floats) -> list[float]:
    """The values that stand apart from the column's other values, as a code would."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    found: list[float] = []
    for search in (_codes_at_the_ends, _piles, _outliers, _lone_negatives, _lone_zero):
        if len(values) < 3:
            break
        with np.errstate(over="ignore"):
            new = search(values, counts)
        found += new
        is_left = ~np.isin(values, new)  # one code must not hide another
        values, counts = values[is_left], counts[is_left]
    return sorted(map(float, found))


def _codes_at_the_ends(values: Floats, counts: Codes) -> list[float]:
    is_plain = ~look_like_codes(values)
    if is_plain.sum() < 2:
        is_plain[np.argsort(np.abs(values))[:2]] = True
    inner = np.flatnonzero(is_plain)
    first, last = inner[0], inner[-1] + 1
    above = _far_above(values[first:], counts[first:], last - first)
    below = -_far_above(-values[:last][::-1], counts[:last][::-1], last - first)
    return [*above, *below]


def _far_above(values: Floats, counts: Codes, start: int) -> Floats:
    """The sorted values from `start` on look like codes. Return those beyond a wide gap.

    It is wide if it is twice any gap below it, and wider than the top tenth of the rows below it.
    So a long tail may reach 99, but ages that end at 80 do not.
    """
    for index in range(start, len(values)):
        rest, far, rows = values[:index], values[index:], counts[:index].cumsum()
        tail = rest[-1] - rest[np.searchsorted(rows, (1 - _TAIL) * rows[-1])]
        gap, widest = far[0] - rest[-1], np.diff(rest).max()
        if gap <= tail or gap < 2 * widest:
            continue
        # A 7 or an 8 needs more: it may be a count's last value, or a dose as in 1, 2, 4, 8.
        is_small = np.abs(far).max() < 9
        if not is_small or (gap > 2 * widest and counts[index:].sum() >= _SEVERAL_ROWS):
            return far
    return values[:0]


def _outliers(values: Floats, counts: Codes) -> list[float]:
    """Any number can be a code, such as 32767 or 555, but it must be much farther out."""
    above = _outliers_above(values, counts)
    below = -_outliers_above(-values[::-1], counts[::-1])
    return [*above, *below]


def _outliers_above(values: Floats, counts: Codes) -> Floats:
    for index in range(max(2, len(values) - _MOST_OUTLIERS), len(values)):
        is_measurement = index > _MANY_VALUES
        lowest = values[_MOST_OUTLIERS if is_measurement else 0]  # that end may have codes too
        gap, spread = values[index] - values[index - 1], values[index - 1] - lowest
        # A long tail has such gaps too, but its values do not repeat.
        is_repeated = is_measurement and counts[index:].max() >= _SEVERAL_ROWS
        if gap > _REMOTE * spread or (is_repeated and gap > spread):
            return values[index:]
    return values[:0]


def _piles(values: Floats, counts: Codes) -> list[float]:
    codes = np.flatnonzero(look_like_codes(values)).tolist()
    return [values[index] for index in codes if _is_pile(values, counts, index)]


def _is_pile(values: Floats, counts: Codes, index: int) -> bool:
    """Whether a code has far more rows than the values around it, as 99 may among weights."""
    if len(values) <= 2 * _NEIGHBOURS or values[index] not in _USUAL_CODES:
        return False
    around = [*counts[:index][-_NEIGHBOURS:], *counts[index + 1 :][:_NEIGHBOURS]]
    return bool(counts[index] >= max(_PILE_ROWS, _PILE_FACTOR * max(around)))


def _lone_negatives(values: Floats, counts: Codes) -> list[float]:
    """Codes in a column that is otherwise never negative."""
    is_negative = values < 0
    negatives = values[is_negative].tolist()
    if not negatives or (~is_negative).sum() < 2:
        return []
    runs_through_zero = np.isin([-1, 0, 1], values).all() and not (values % 1).any()
    if runs_through_zero and len(negatives) > 2:
        return []
    # A scale such as worse, same and better has many rows below zero, and about as many above.
    below, above = counts[is_negative].sum(), counts[values > 0].sum()
    if values[0] == -values[-1] and below >= max(_RARE_SHARE * counts.sum(), 2 / 3 * above):
        return []
    is_tail = values[:4].tolist() == [-2, -1, 0, 1] and (np.diff(counts[:4]) >= 0).all()
    if is_tail:  # of a measurement that thins out below zero
        return []
    return negatives if look_like_codes(values[is_negative]).all() else []


def _lone_zero(values: Floats, counts: Codes) -> list[float]:
    """A few zeros far below a measurement, as among blood pressures. Many more likely mean none."""
    if values[0] != 0 or len(values) <= _MANY_VALUES or counts[0] > _RARE_SHARE * counts.sum():
        return []
    rows = counts[1:].cumsum()
    low, median = values[1:][np.searchsorted(rows, [_TAIL / 2 * rows[-1], rows[-1] / 2])]
    # The other values thin out long before zero. A skewed column's reach down to it.
    return [0.0] if low > median / 2 and values[1] > median / 5 else []


def suspected_texts(categories: Sequence[str], *, is_feature: bool) -> list[str]:
    """As a feature's category, "unknown" is an answer like any. As a class or a site it is not."""
    return [
        each
        for each in categories
        if each in _REDCAP_CODES
        or _REDCAP_LABEL.fullmatch(each)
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
