"""What a model is to predict: a class, or a number."""

import re
from collections.abc import Sequence

import numpy as np

from .._base.errors import UsageError
from .cells import quoted
from .columns import Codes, TableColumn, as_categories, as_numbers, coded, texts_of
from .limits import MAX_CLASSES
from .missing_codes import note_missing_codes
from .number_codes import written_as_codes
from .roles import Roles
from .table import Table

FEWEST_HOLDERS = 5  # of a category or class that is named in what a run writes
RARE = "(rare)"


def read_labels(tables: Sequence[Table], roles: Roles, notes: list[str]) -> TableColumn:
    """Numbers are classes where they are few enough, unless the roles say which they are."""
    name, task = roles.label, roles.task
    if name in roles.categorical:
        task = "classification"
    numbers = None
    is_numeric = name not in roles.categorical and any(table.is_numeric(name) for table in tables)
    if is_numeric or task == "regression":
        numbers = as_numbers(tables, name)
        note_missing_codes(numbers, notes)
        if task == "regression":
            return numbers
        # Codes keep their spelling: 0117 is not 117, and a prediction of 042 must not say 42.
        if written_as_codes(tables, name) and not roles.as_earlier_release:
            labels = _classes_of_texts(tables, name)
        else:
            labels = _classes_of_numbers(numbers)
    else:
        if roles.as_earlier_release:
            labels = coded(name, texts_of(tables, name))
        else:
            labels = _classes_of_texts(tables, name)
        note_missing_codes(labels, notes, is_feature=False)
    count, rows = len(labels.categories or ()), len(labels.values)
    has = f"the label {quoted(name)} has {count} different values"
    if count <= min(MAX_CLASSES, max(2, rows // 2)):
        if count > 2 and task is None:
            way_out = "; --task regression predicts it as a number" if numbers else ""
            notes.append(f"{has}, and each is taken as a class{way_out}")
        return labels
    if numbers is None or task is not None:
        raise UsageError(
            f"{has} in {rows} rows, too many for classes; choose another column, or merge values"
        )
    notes.append(f"{has}, too many for classes, so it is predicted as a number (--task regression)")
    return numbers


def _classes_of_numbers(numbers: TableColumn) -> TableColumn:
    classes = np.unique(numbers.values[~numbers.gaps])
    codes = np.where(numbers.gaps, np.nan, np.searchsorted(classes, numbers.values))
    return TableColumn(numbers.name, codes, [f"{number:.15g}" for number in classes])


def _classes_of_texts(tables: Sequence[Table], name: str) -> TableColumn:
    """Beside 401.9, the code 428.0 keeps its zero. Among whole numbers, 2 comes before 10."""
    labels = as_categories(tables, name)
    texts = labels.categories or ()
    if any(re.fullmatch(r"\d+\.\d+", text) for text in texts):
        return coded(name, texts_of(tables, name), as_written=True)
    if not all(re.fullmatch(r"-?\d{1,18}", text) for text in texts):
        return labels
    order = sorted(range(len(texts)), key=lambda code: int(texts[code]))
    codes = labels.values.copy()
    codes[~labels.gaps] = np.argsort(order)[labels.values[~labels.gaps].astype(int)]
    return TableColumn(name, codes, [texts[code] for code in order])


def pool_rare_classes(
    labels: TableColumn, groups: Codes | None, fewest: int, notes: list[str]
) -> TableColumn:
    names, is_common = labels.categories or (), labels.holders(groups) >= fewest
    if is_common.all():
        return labels
    rare = (
        f"the label {quoted(labels.name)}: {(~is_common).sum()} of its {len(names)} classes have "
        f"under {fewest} {'rows' if groups is None else 'groups'}"
    )
    if is_common.sum() < 2:
        notes.append(f"{rare}, too few to learn or to score; the run names them all the same")
        return labels
    notes.append(f"{rare}; those count as one class, {RARE!r}")
    codes = np.where(is_common, is_common.cumsum() - 1, is_common.sum()).astype(np.float64)
    common = [name for name, keep in zip(names, is_common, strict=True) if keep]
    return TableColumn(labels.name, codes[labels.values.astype(int)], [*common, RARE])
