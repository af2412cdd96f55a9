"""Notes on a site that seems to write a column in another unit or other codes than the rest.

Hospitals do differ, so each test asks for more than a difference: ranges that lie apart by a
unit's factor, values that replace each other, or a strong effect that is reversed. Each finds the
pairs of sites that clash, and the note names the sites that clash with most others.

This reads every site's rows in the clear, as choosing the columns does. It yields only notes, and
must never change what is trained: under --epsilon, nothing that is published may depend on it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from .cells import missing_code_option, quoted
from .columns import Booleans, Codes, Floats, TableColumn
from .labels import FEWEST_HOLDERS
from .missing_codes import suspected_numbers, written

_FEW_VALUES = 10  # up to here, numbers are compared as codes, and beyond as measurements
_MOST_LEVELS = 1000
_FEW_ROWS, _ENOUGH_ROWS = 5, 20
# Two sites differ in unit if their medians differ by a factor, and they overlap in no more than a
# share of their rows. Pounds give 2.2. Haemoglobin in mmol/L gives 1.6, as a real age gap may.
_UNIT_TESTS = ((1.8, 0.25, _ENOUGH_ROWS), (1.5, 0.05, _FEW_ROWS))  # factor, share, fewest rows
_UNLIKELY = np.log(1e-4)
_STRONG_EFFECT = 3  # standard errors of a correlation
_SHOWN = 4  # sites or values in a note
_WAY_OUT = "write it alike at all sites"


def site_differences(
    sites: TableColumn, label: TableColumn, features: Sequence[TableColumn]
) -> Iterator[str]:
    """Yield at most one note of each kind for a column."""
    if len(sites.categories or ()) < 2:
        return
    label = _without_suspects(label)
    reversed_at: dict[str, list[str]] = {}
    for column in (label, *map(_without_suspects, features)):
        is_label = column is label
        subject = f"{'the label' if is_label else 'column'} {quoted(column.name)}"
        way_out = _WAY_OUT if is_label else f"{_WAY_OUT}, or --ignore it"
        if not is_label:
            yield from _absences(sites, column)
        if difference := _other_unit(sites, column) or _other_codes(sites, column, is_label):
            yield f"{subject} {difference}, {way_out}"
        elif not is_label and (odd := _reversed_effect(sites, column, label)):
            reversed_at.setdefault(_named(sites, odd), []).append(column.name)
    for where, names in reversed_at.items():
        yield (
            f"the label {quoted(label.name)} goes with {_listed(list(map(quoted, names)))} the "
            f"other way round at {where}; if codes are swapped there, write them alike at all sites"
        )


def _without_suspects(column: TableColumn) -> TableColumn:
    """A missing code has its own note, and would hide or fake a difference."""
    if column.categories is not None:
        return column
    is_suspect = np.isin(column.values, suspected_numbers(column.values))
    return TableColumn(column.name, np.where(is_suspect, np.nan, column.values))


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
    lacks_for_real = unshared * np.log(chance) < _UNLIKELY
    if is_label:
        # A site may well have no case of some class. But a class that it alone has is odd, and so
        # is a site with one class only.
        has_own = (counts > 0) & ((counts > 0).sum(0) == 1)
        has_own_class = (has_own & (counts >= _FEW_ROWS)).any(1)
        has_one_class = (counts > 0).sum(1) == 1
        is_telling = (unshared.T > 0) | has_own_class[:, None] | has_one_class
    elif len(levels) <= _FEW_VALUES:
        is_telling = unshared.T > 0  # b has another value in its place
    else:  # among many categories, any two sites have some of their own
        is_telling = lacks_for_real.T
    clashes = lacks_for_real & is_telling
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


def _reversed_effect(sites: TableColumn, column: TableColumn, label: TableColumn) -> list[int]:
    """Swapped codes leave a site's values as they are, and show only against another column."""
    if len(column.categories or ()) > 2 or len(label.categories or ()) > _FEW_VALUES:
        return []
    owners, x, rows = _present(sites, np.where(label.gaps, np.nan, column.values))
    y = label.values[~(sites.gaps | column.gaps | label.gaps)]

    def by_site(values: Floats) -> Floats:
        return np.asarray(np.bincount(owners, values, len(rows)), np.float64)

    with np.errstate(all="ignore"):  # a site with one value only has no correlation
        x, y = x - (by_site(x) / rows)[owners], y - (by_site(y) / rows)[owners]
        effects = by_site(x * y) / np.sqrt(by_site(x * x) * by_site(y * y)) * np.sqrt(rows)
    clashes = np.outer(effects > _STRONG_EFFECT, effects < -_STRONG_EFFECT)
    return _odd_sites(clashes | clashes.T, rows >= _ENOUGH_ROWS)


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
