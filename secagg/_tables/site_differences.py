"""Notes on a site that seems to write a column in another unit or other codes than the rest.

Hospitals do differ, so each test asks for more than a difference: ranges that lie apart by a
unit's factor, values that replace each other, or a strong effect that is reversed. Each finds the
pairs of sites that clash, and the note names the sites that clash with most others.

This reads every site's rows in the clear, as choosing the columns does. It yields only notes, and
must never change what is trained: under --epsilon, nothing that is published may depend on it.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from .cells import missing_code_option, quoted
from .columns import Booleans, Codes, Floats, TableColumn
from .labels import FEWEST_HOLDERS
from .missing_codes import suspected_numbers, written

_FEW_VALUES = 10  # up to here, numbers are compared as codes, and beyond as measurements
_MOST_LEVELS = 1000
_MOST_CATEGORIES = 20  # of a feature whose categories are each set against the label
_FEW_ROWS, _ENOUGH_ROWS = 5, 20
# Two sites differ in unit if their medians differ by a factor, and they overlap in no more than a
# share of their rows. Pounds give 2.2. Haemoglobin in mmol/L gives 1.6, as a real age gap may.
_UNIT_TESTS = (  # factor, share, fewest rows
    (5, 0.35, 50),
    (1.8, 0.25, _ENOUGH_ROWS),
    (1.5, 0.1, _ENOUGH_ROWS),
    (1.5, 0.05, _FEW_ROWS),
)
_UNLIKELY = np.log(1e-4)
_STRONG_EFFECT = 3  # standard errors
_SHOWN = 4  # sites or values in a note
_WAY_OUT = "write it alike at all sites"


def site_differences(
    sites: TableColumn, label: TableColumn, features: Sequence[TableColumn]
) -> Iterator[str]:
    """Yield at most one note of each kind for a column."""
    if len(sites.categories or ()) < 2:
        return
    classes = _as_classes(_without_suspects(label))
    reversed_at: dict[str, list[str]] = {}
    for column in (label, *features):
        is_label = column is label
        subject = f"{'the label' if is_label else 'column'} {quoted(column.name)}"
        way_out = _WAY_OUT if is_label else f"{_WAY_OUT}, or --ignore it"
        if not is_label:
            yield from _absences(sites, column)
        # Missing codes can hide a difference. But what looks like one may also be the difference,
        # as -1 is where one site writes it for 0.
        plain = _without_suspects(column)
        difference = _difference(sites, plain, is_label)
        if difference is None and plain is not column:
            difference = _difference(sites, column, is_label) or _own_suspects(sites, column, plain)
        if difference:
            yield f"{subject} {difference}, {way_out}"
        elif not is_label and (odd := _reversed_effect(sites, plain, classes)):
            reversed_at.setdefault(_named(sites, odd), []).append(column.name)
    for where, names in reversed_at.items():
        yield (
            f"the label {quoted(label.name)} goes with {_listed(list(map(quoted, names)))} the "
            f"other way round at {where}; if codes are swapped there, write them alike at all sites"
        )


def _without_suspects(column: TableColumn) -> TableColumn:
    """The same column if nothing in it looks like a missing code."""
    suspects = suspected_numbers(column.values) if column.categories is None else []
    if not suspects:
        return column
    is_suspect = np.isin(column.values, suspects)
    return TableColumn(column.name, np.where(is_suspect, np.nan, column.values))


def _difference(sites: TableColumn, column: TableColumn, is_label: bool) -> str | None:
    return (
        _other_unit(sites, column)
        or _other_sign(sites, column)
        or _other_codes(sites, column, is_label)
    )


def _own_suspects(sites: TableColumn, column: TableColumn, plain: TableColumn) -> str | None:
    _, values, rows = _present(sites, np.where(plain.gaps, column.values, np.nan))
    holders = np.flatnonzero(rows).tolist()
    if len(holders) != 1 or len(values) < FEWEST_HOLDERS:
        return None
    codes = _listed([written(value) for value in np.unique(values)])
    return f"has {codes} only at {_named(sites, holders)}; if it is that site's own code"


def _present(sites: TableColumn, values: Floats) -> tuple[Codes, Floats, Codes]:
    """The site and the value of each row that has both, and each site's number of such rows."""
    present = ~(sites.gaps | np.isnan(values))
    owners = sites.values[present].astype(np.int64)
    return owners, values[present], np.bincount(owners, minlength=len(sites.categories or ()))


def _absences(sites: TableColumn, column: TableColumn) -> Iterator[str]:
    owners, values, rows = _present(sites, column.values)
    name = quoted(column.name)
    if empty := np.flatnonzero((rows == 0) & (sites.holders() >= _FEW_ROWS)).tolist():
        yield (
            f"column {name} has no values at {_named(sites, empty)}; --ignore it, or pass "
            "--missing impute, to keep the rows"
        )
    if column.categories is None and len(np.unique(values)) > _FEW_VALUES:
        nonzero = np.bincount(owners[values != 0], minlength=len(rows))
        if zero := np.flatnonzero((rows >= _ENOUGH_ROWS) & (nonzero == 0)).tolist():
            yield (
                f"column {name} is always 0 at {_named(sites, zero)}; if that means missing, pass "
                f"{missing_code_option(column.name, ['0'])} --missing impute, or --ignore it"
            )


def _other_unit(sites: TableColumn, column: TableColumn) -> str | None:
    if column.categories is not None or len(np.unique(column.values[~column.gaps])) <= _FEW_VALUES:
        return None
    # Zero is the same in most units, and a sign changes no size.
    owners, sizes, rows = _present(sites, np.abs(np.where(column.values, column.values, np.nan)))
    if not len(sizes):
        return None
    ordered, starts = sizes[np.lexsort((sizes, owners))], rows.cumsum() - rows

    def quantiles(share: float) -> Floats:
        places = starts + (share * (rows - 1)).round().astype(np.int64)
        return np.asarray(ordered[places.clip(0, len(ordered) - 1)])

    medians = quantiles(0.5)
    clashes = np.zeros((len(rows), len(rows)), bool)
    for factor, share, fewest in _UNIT_TESTS:
        is_larger = medians[:, None] / factor >= medians
        lies_apart = quantiles(share)[:, None] > quantiles(1 - share)
        clashes |= is_larger & lies_apart & np.outer(rows >= fewest, rows >= fewest)
    clashes |= clashes.T
    odd = _odd_sites(clashes, rows >= _FEW_ROWS)
    if not odd:
        return None
    own, usual = medians[odd[0]], np.median(medians[clashes[odd[0]]])
    ratio = f"{max(own / usual, usual / own):.3g} times {'larger' if own > usual else 'smaller'}"
    return (
        f"is on another scale at {_named(sites, odd)}: its values at {_named(sites, odd[:1])} are "
        f"about {ratio} than elsewhere; if the unit differs"
    )


def _other_sign(sites: TableColumn, column: TableColumn) -> str | None:
    """One site may hold z-scores or logarithms, which are often of the same size."""
    owners, values, rows = _present(sites, column.values)
    if len(np.unique(values[values < 0])) <= _FEW_VALUES:
        return None
    negative = np.bincount(owners[values < 0], minlength=len(rows))
    clashes = np.outer(4 * negative > rows, negative == 0)
    odd = _odd_sites(clashes | clashes.T, rows >= _ENOUGH_ROWS)
    if not odd:
        return None
    return (
        f"has other signs at {_named(sites, odd)}: its values are often negative at some sites, "
        "and never at others; if the scale differs"
    )


def _other_codes(sites: TableColumn, column: TableColumn, is_label: bool) -> str | None:
    owners, values, rows = _present(sites, column.values)
    levels, level_of_row = np.unique(values, return_inverse=True)
    if len(levels) > (_FEW_VALUES if column.categories is None else _MOST_LEVELS):
        return None
    counts = np.zeros((len(rows), len(levels)), np.int64)
    np.add.at(counts, (owners, level_of_row), 1)
    if counts.all():
        return None
    # For sites a and b: the most rows that a has of any one value that b never has.
    unshared = np.array([(own * (counts == 0)).max(1) for own in counts])
    # If a and b were alike, each such row would fall to a with the chance of a's share of rows.
    chance = np.maximum(rows, 1)[:, None] / np.maximum(rows[:, None] + rows, 1)
    log_chance = unshared * np.log(chance)
    lacks_for_real = log_chance < _UNLIKELY
    if len(levels) <= _FEW_VALUES:
        replaces = (unshared > 0) & (unshared.T > 0)  # each has a value that the other lacks
        clashes = replaces & (log_chance + log_chance.T < _UNLIKELY)
    else:  # among many categories, any two sites have some of their own
        clashes = lacks_for_real & lacks_for_real.T
    if is_label:
        # A site may well have no case of some class. But a class that it alone has is odd, and so
        # is a site with one class only.
        has_own = (counts > 0) & ((counts > 0).sum(0) == 1)
        has_own_class = (has_own & (counts >= _FEW_ROWS)).any(1)
        has_one_class = (counts > 0).sum(1) == 1
        clashes |= lacks_for_real & ((unshared.T > 0) | has_own_class[:, None] | has_one_class)
    clashes |= clashes.T
    odd = _odd_sites(clashes, rows >= _FEW_ROWS)
    if not odd:
        return None

    def shown(rows_of_level: Codes) -> str:
        """A rare value could point at a patient, so it is never named."""
        common = levels[rows_of_level >= FEWEST_HOLDERS]
        texts = [_level_name(column, level) for level in common]
        return _listed(texts) or "only rare values"

    return (
        f"has other values at {_named(sites, odd)}: {_named(sites, odd[:1])} has "
        f"{shown(counts[odd[0]])}, where others have {shown(counts[clashes[odd[0]]].sum(0))}; "
        "if they mean the same"
    )


def _level_name(column: TableColumn, level: float) -> str:
    return written(level) if column.categories is None else quoted(column.categories[int(level)])


def _as_classes(label: TableColumn) -> TableColumn:
    """A number counts as two classes, low and high."""
    if label.categories is not None or label.gaps.all():
        return label
    is_high = label.values > np.nanmedian(label.values)
    return TableColumn(label.name, np.where(label.gaps, np.nan, is_high), ("low", "high"))


def _reversed_effect(sites: TableColumn, column: TableColumn, label: TableColumn) -> list[int]:
    """Swapped codes leave a site's values as they are, and show only against another column."""
    class_count = len(label.categories or ())
    if len(column.categories or ()) > _MOST_CATEGORIES or not 2 <= class_count <= _FEW_VALUES:
        return []
    owners, values, rows = _present(sites, np.where(label.gaps, np.nan, column.values))
    classes = label.values[~(sites.gaps | column.gaps | label.gaps)].astype(np.int64)
    features = [values]
    if column.categories is not None:
        features = [(values == code).astype(np.float64) for code in range(len(column.categories))]
    clashes = np.zeros((len(rows), len(rows)), bool)
    for feature in features:
        effects = _effects(feature, owners, classes, (len(rows), class_count))
        clashes |= (effects > _STRONG_EFFECT) @ (effects < -_STRONG_EFFECT).T
    return _odd_sites(clashes | clashes.T, rows >= _ENOUGH_ROWS)


@np.errstate(all="ignore")  # without rows of a class, or with one value only, there is no effect
def _effects(feature: Floats, owners: Codes, classes: Codes, shape: tuple[int, int]) -> Floats:
    """For each site and each two classes: how far their means differ, in standard errors."""
    centred = feature - feature.sum() / len(feature)
    places = np.ravel_multi_index((owners, classes), shape)
    rows, sums, squares = (
        np.bincount(places, weights, math.prod(shape)).reshape(shape)
        for weights in (None, centred, centred**2)
    )
    a, b = np.triu_indices(shape[1], 1)
    both = rows[:, a] + rows[:, b]
    variance = (squares[:, a] + squares[:, b]) / both - ((sums[:, a] + sums[:, b]) / both) ** 2
    error = np.sqrt(variance * (1 / rows[:, a] + 1 / rows[:, b]))
    difference = sums[:, a] / rows[:, a] - sums[:, b] / rows[:, b]
    # Where a site has one value only, what is left of both is rounding.
    is_varied = variance > 1e-9 * (squares[:, a] + squares[:, b]) / both
    return np.where(is_varied, difference / error, 0)


def _odd_sites(clashes: Booleans, is_compared: Booleans) -> list[int]:
    """The sites that clash with most others; then those that do among the rest, and so on.

    So of three sites, one is named. Two sites, or two halves, are all named: either may be right.
    """
    odd: list[int] = []
    is_left = is_compared.copy()
    while True:
        counts = (clashes & np.outer(is_left, is_left)).sum(1)
        if counts.max() == 0 or 2 * counts.max() < is_left.sum():
            return odd
        worst = np.flatnonzero(counts == counts.max())
        odd += worst.tolist()
        is_left[worst] = False


def _named(sites: TableColumn, numbers: Sequence[int]) -> str:
    names = [quoted((sites.categories or ())[number]) for number in numbers]
    return f"{'site' if len(names) == 1 else 'sites'} {_listed(names)}"


def _listed(texts: Sequence[str]) -> str:
    more = f" and {len(texts) - _SHOWN} more" if len(texts) > _SHOWN + 1 else ""
    return ", ".join(texts[:_SHOWN] if more else texts) + more
