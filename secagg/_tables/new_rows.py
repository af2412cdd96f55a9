"""A table of new rows as the inputs of a trained model."""

import numpy as np

from .cells import quoted
from .columns import Booleans, Floats, TableColumn, as_categories, as_numbers, category_key, counted
from .limits import check_cells
from .preprocessing import Input, Preprocessing, feature_matrix
from .table import Table

_FAR = 5  # standard deviations


def encode_rows(
    table: Table, preprocessing: Preprocessing, notes: list[str]
) -> tuple[Floats, Booleans]:
    """Return the standardised features, and which rows the model can be applied to."""
    check_cells(f"{table.source}, as features,", len(table) * len(preprocessing.mean))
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
    with np.errstate(over="ignore"):
        far = (np.abs(features - preprocessing.mean) > _FAR * preprocessing.scale).sum(0)
    for feature, count in zip(preprocessing.described(), far, strict=True):
        if feature["category"] is None and 2 * count > len(table):
            notes.append(
                f"column {quoted(feature['column'])} is mostly far from the training rows' mean of "
                f"{feature['mean']:.4g}; is it in the same unit?"
            )
    return preprocessing.standardised(features), usable


def _column(table: Table, known: Input, notes: list[str]) -> TableColumn:
    if known.is_numeric:
        return as_numbers([table], known.column)
    column, name = as_categories([table], known.column), quoted(known.column)
    found = column.categories or ()
    keys = {category_key(each or "") for each in known.categories or known.features}
    new = [code for code, category in enumerate(found) if category_key(category) not in keys]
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
    return TableColumn(column.name, np.where(is_new, np.nan, column.values), found)
