"""A table of new rows as the inputs of a trained model."""

import numpy as np

from .cells import quoted
from .columns import Column, Floats, Mask, as_categories, as_numbers, category_key, counted
from .limits import check_cells
from .recipe import Input, Recipe, feature_matrix
from .table import Table

_FAR = 5  # standard deviations


def encode_rows(table: Table, recipe: Recipe, notes: list[str]) -> tuple[Floats, Mask]:
    """Return the standardised features, and which rows the model can be applied to."""
    check_cells(f"{table.source}, as features,", len(table) * len(recipe.mean))
    columns = [_column(table, each, notes) for each in recipe.inputs]
    features = feature_matrix(recipe.inputs, columns)
    missing = np.isnan(features).sum(1)
    usable: Mask = missing < (features.shape[1] if recipe.impute else 1)
    gaps = counted((column.name, int(column.gaps.sum())) for column in columns)
    if gaps and recipe.impute:
        notes.append(f"filled missing values with the training rows' mean: {gaps}")
    if not usable.all():
        notes.append(f"no prediction for {(~usable).sum()} of {len(table)} rows; missing: {gaps}")
    with np.errstate(over="ignore"):
        far = (np.abs(features - recipe.mean) > _FAR * recipe.scale).sum(0)
    for feature, count in zip(recipe.described(), far, strict=True):
        if feature["category"] is None and 2 * count > len(table):
            notes.append(
                f"column {quoted(feature['column'])} is mostly far from the training rows' mean of "
                f"{feature['mean']:.4g}; is it in the same unit?"
            )
    return recipe.standardised(features), usable


def _column(table: Table, known: Input, notes: list[str]) -> Column:
    if known.is_numeric:
        return as_numbers([table], known.column)
    column, name = as_categories([table], known.column), quoted(known.column)
    found = column.categories or ()
    keys = {category_key(each or "") for each in known.categories or known.features}
    new = [code for code, category in enumerate(found) if category_key(category) not in keys]
    if not new:
        return column
    is_new = np.isin(column.values, new)
    shown = ", ".join(quoted(found[code]) for code in new[:3]) + ", ..." * (len(new) > 3)
    if known.categories is None:
        taken = f"the other one, as the run names only {quoted(known.features[0] or '')} of its two"
    else:
        taken = "one of its rare categories" if known.has_rare else "missing"
    notes.append(f"column {name}: took {shown} ({is_new.sum()} rows) as {taken}")
    if known.categories is None or known.has_rare:
        return column
    return Column(column.name, np.where(is_new, np.nan, column.values), found)
