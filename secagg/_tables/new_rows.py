"""A table of new rows as the inputs of a trained model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._base.errors import UsageError
from .cells import quoted
from .columns import Booleans, Floats, TableColumn, as_numbers, coded, counted
from .limits import check_cells
from .missing_codes import look_like_codes, note_numbers, suspected_numbers
from .preprocessing import Input, Preprocessing, feature_matrix
from .roles import MissingCode, resolve_codes
from .table import Table

_FAR = 5  # standard deviations
_ENOUGH_ROWS = 20  # for their mean, or a pattern in their values, to say more than one patient does
_UNIT_FACTOR, _UNIT_SHIFT = 1.8, 1.5  # between two means: their ratio, and in deviations
_LARGE_UNIT_FACTOR = 5


def encode_rows(
    table: Table, preprocessing: Preprocessing, more_codes: Sequence[MissingCode], notes: list[str]
) -> tuple[Floats, Booleans]:
    """Return the standardised features, and which rows the model can be applied to.

    The missing codes of the training hold here too, and `more_codes` add to them.
    """
    check_cells(f"{table.source}, as features,", len(table) * len(preprocessing.mean))
    more_codes = resolve_codes(table.column_names, more_codes)
    codes = {
        name: [*known.missing_codes, *(c.code for c in more_codes if c.column in (None, name))]
        for name, known in _inputs_by_column(table, preprocessing.inputs).items()
    }
    table = table.with_missing(codes)
    columns = [_column(table, each, notes) for each in preprocessing.inputs]
    features = feature_matrix(preprocessing.inputs, columns)
    missing = np.isnan(features).sum(1)
    usable: Booleans = missing == 0
    if preprocessing.impute:
        usable = missing < features.shape[1]  # a row needs one value of its own
    gaps = counted((column.name, int(column.gaps.sum())) for column in columns)
    if gaps and preprocessing.impute:
        notes.append(f"filled missing values with the training rows' mean: {gaps}")
    if not usable.all():
        notes.append(f"no prediction for {(~usable).sum()} of {len(table)} rows; missing: {gaps}")
    for feature, values in zip(preprocessing.described(), features.T, strict=True):
        if feature["category"] is None:
            _note_strange(feature["column"], values, feature["mean"], feature["scale"], notes)
    return preprocessing.standardised(features), usable


def _inputs_by_column(table: Table, inputs: Sequence[Input]) -> dict[str, Input]:
    """A model may use both x and X, and then one column of the table cannot stand for both."""
    found: dict[str, Input] = {}
    for each in inputs:
        name = table.column_names.find(each.column)
        if name in found:
            raise UsageError(
                f"the run uses both {quoted(found[name].column)} and {quoted(each.column)}, and "
                f"{table.source} has only {quoted(name)}; name each column exactly"
            )
        found[name] = each
    return found


def _note_strange(name: str, values: Floats, mean: float, scale: float, notes: list[str]) -> None:
    """Note the numbers that seem to be missing codes, or in another unit than in training."""
    values = values[~np.isnan(values)]
    with np.errstate(over="ignore"):
        is_far = np.abs(values - mean) > _FAR * scale
    codes = set(values[is_far & look_like_codes(values)].tolist())
    if len(values) >= _ENOUGH_ROWS:
        codes.update(suspected_numbers(values))
    note_numbers(name, sorted(codes), notes)
    is_plain = ~np.isin(values, list(codes))
    if 2 * is_far[is_plain].sum() > is_plain.sum() or _is_rescaled(values[is_plain], mean, scale):
        notes.append(
            f"column {quoted(name)} is mostly far from the training rows' mean of {mean:.4g}; "
            "is it in the same unit and codes?"
        )


def _is_rescaled(values: Floats, mean: float, scale: float) -> bool:
    """Kilograms for pounds make no single value strange, but they move the mean of many."""
    if len(values) < _ENOUGH_ROWS or values.min() == values.max():
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        own_mean, own_scale = float(values.mean()), float(values.std())
    smaller, larger = sorted((abs(own_mean), abs(mean)))
    has_moved = larger > _UNIT_FACTOR * smaller and abs(own_mean - mean) > _UNIT_SHIFT * scale
    # A skewed column's mean is within a deviation of zero, so it cannot move down that far.
    has_shrunk = abs(own_mean) < abs(mean) / _LARGE_UNIT_FACTOR
    return has_moved or (has_shrunk and own_scale < scale / _LARGE_UNIT_FACTOR)


def _column(table: Table, known: Input, notes: list[str]) -> TableColumn:
    if known.is_numeric:
        numbers = as_numbers([table], known.column)
        low, high = known.range or (-np.inf, np.inf)
        if (outside := np.flatnonzero((numbers.values < low) | (numbers.values > high))).size:
            notes.append(
                f"column {quoted(known.column)} is outside the study's range of {low:.10g} to "
                f"{high:.10g} in {outside.size} rows, the first on line {table.lines[outside[0]]}; "
                "do not trust their predictions"
            )
        return numbers
    column = coded(known.column, table.texts(known.column), as_written=known.as_written)
    name = quoted(known.column)
    found = column.categories or ()
    keys = {known.key(each) for each in known.categories or known.features}
    new = [code for code, category in enumerate(found) if known.key(category) not in keys]
    if not new:
        return column
    is_new = np.isin(column.values, new)
    shown = ", ".join(quoted(found[code]) for code in new[:3])
    if len(new) > 3:
        shown += ", ..."
    if known.categories is None:
        taken = f"the other one, as the run names only {quoted(known.features[0] or '')} of its two"
    else:
        taken = "one of its rare categories" if known.has_rare else "missing"
    notes.append(f"column {name}: took {shown} ({is_new.sum()} rows) as {taken}")
    if known.categories is None or known.has_rare:
        return column
    return replace(column, values=np.where(is_new, np.nan, column.values))
