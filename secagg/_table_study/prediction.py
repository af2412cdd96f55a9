"""A finished study's model, applied to a table of new rows."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._base.errors import UsageError
from .._base.extras import require
from .._study.tables.run_folder import read_features
from .._tables.cells import as_text, quoted
from .._tables.columns import Floats
from .._tables.new_rows import encode_rows
from .._tables.preprocessing import Preprocessing
from .._tables.reader import FileOptions, read_table
from .._tables.roles import MissingCode
from .settings import OnNote

if TYPE_CHECKING:
    from .._study.tables.predictor import Predictor


def predict_table(
    model: Path,
    file: str,
    options: FileOptions,
    *,
    keep: Sequence[str],
    missing_codes: Sequence[MissingCode],
    plan: str | None,
    note: OnNote,
) -> str:
    """Return a CSV text with a prediction for each row of `file`, and its columns in `keep`.

    `model` is a model's file in a run's folder, and `plan` is the run's FILE.py[:CLASS], if any.
    Raises StorageError for a file that is missing or damaged, and UsageError if the table or the
    plan does not fit the run.
    """
    preprocessing = read_features(model.parent, model.name)
    needed = [each.column for each in preprocessing.inputs]
    table = read_table(file, expect=[*needed, *keep], **options)
    notes = table.notes_for([*needed, *keep])
    features, is_usable = encode_rows(table, preprocessing, missing_codes, notes)
    for each in notes:
        note(each)

    outputs = _load_predictor(model, preprocessing, plan, note)(features)
    has_failed = is_usable & np.isnan(outputs).any(1)
    if has_failed.any():
        line = table.lines[int(has_failed.argmax())]
        note(f"the model gives no number for {has_failed.sum()} rows, the first on line {line}")

    answer_names = ["prediction", *(f"probability_{name}" for name in preprocessing.classes)]
    asked_as = {table.column_names.find(name): name for name in keep}  # each column once
    kept_columns = [table.cells(name) for name in asked_as]
    kept_names = _apart_from(list(asked_as.values()), ["line", *answer_names], note)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(as_text(name) for name in ["line", *kept_names, *answer_names])
    for row, line in enumerate(table.lines):
        answer = [""] * len(answer_names)
        if is_usable[row] and not has_failed[row]:
            answer = _answer(outputs[row], preprocessing)
        writer.writerow([line, *(as_text(cells[row]) for cells in kept_columns), *answer])
    return text.getvalue()


def _apart_from(kept: list[str], ours: list[str], note: OnNote) -> list[str]:
    """The names for the kept columns. Of two columns with one name, a reader would lose one."""
    names: list[str] = []
    for name in kept:
        free = name
        if name.casefold() in map(str.casefold, ours):
            taken = {each.casefold() for each in (*ours, *kept, *names)}
            while free.casefold() in taken:
                free = f"kept_{free}"
            note(f"wrote the kept column {quoted(name)} as {quoted(free)}: its name is taken")
        names.append(free)
    return names


def _load_predictor(
    model: Path, preprocessing: Preprocessing, place: str | None, note: OnNote
) -> "Predictor":
    require("training", "torch")
    from .._study.tables.plans import TablePlan, model_args_for, takes_table_rows
    from .._study.tables.predictor import Predictor
    from .plan_file import load_plan

    # A run's folder may come from anyone, so it never says which code to run.
    if preprocessing.plan and not place:
        raise UsageError(
            f"this run was trained with the plan {preprocessing.plan!r}; pass it as --plan"
        )
    plan_class = load_plan(place)[0] if place else TablePlan
    plan = plan_class(model_args_for(preprocessing))
    if plan.local or plan.persistent:
        raise UsageError("this plan's local layers never left the sites, so it cannot predict here")
    if not takes_table_rows(plan):
        note("the plan's validation_data is not applied: its predict gets the features as they are")
    try:
        plan.import_model(model)
    except UsageError as error:
        raise UsageError(f"{error}; pass the --plan that the run had, if any") from error
    return Predictor(plan, preprocessing, note)


def _answer(outputs: Floats, preprocessing: Preprocessing) -> list[str]:
    if not preprocessing.classes:
        return [f"{outputs[0] * preprocessing.label_scale + preprocessing.label_mean:.10g}"]
    likeliest = preprocessing.classes[int(outputs.argmax())]
    chances = np.exp(-np.logaddexp(0, -outputs))  # the logistic function, without overflow
    return [as_text(likeliest), *(f"{each:.6g}" for each in chances)]
