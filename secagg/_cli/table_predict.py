"""`secagg predict`: a run of `secagg train`, applied to new rows."""

import csv
import io
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._base.errors import StorageError, UsageError
from .._base.files import write_file
from .arguments import Commands, add_command
from .outputs import check_output
from .table_options import Notes, add_file_options, beside_the_result, missing_extra, read

if TYPE_CHECKING:
    from .._tables.columns import Floats
    from .._tables.recipe import Recipe


def declare_predict(commands: Commands) -> None:
    parser = add_command(commands, "predict", _predict, "apply a run of `train` to new rows")
    add = parser.add_argument
    add("folder", metavar="RUN", help="the --out of `secagg train`")
    add("file", metavar="FILE", help="a table with the columns that the run uses")
    parser.add_output("a CSV file to write (default: standard output)", required=False)
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy it; repeatable")
    add("--best", action="store_true", help="use the best round's model (default: the last)")
    add("--plan", metavar="FILE.py[:CLASS]", help="the plan of the run, if it was your own")
    add_file_options(parser)


def _predict(arguments: Namespace) -> None:
    from .._tables.new_rows import encode_rows
    from .._tables.recipe import FEATURES_FILE, read_recipe

    folder, notes = Path(arguments.folder), Notes()
    if not (folder / FEATURES_FILE).exists():
        raise UsageError(f"{folder} has no {FEATURES_FILE}; name the --out of a finished `train`")
    model = folder / ("best.safetensors" if arguments.best else "last.safetensors")
    if arguments.out:
        inputs = [arguments.file, arguments.plan, model, folder / FEATURES_FILE]
        check_output(arguments.out, force=arguments.force, inputs=inputs)
    recipe = read_recipe(folder / FEATURES_FILE)
    table = read(arguments.file, [*(i.column for i in recipe.inputs), *arguments.keep], arguments)
    found = list(table.notes)
    features, usable = encode_rows(table, recipe, found)
    notes(*found)
    with beside_the_result(notes):
        outputs = _outputs(features, recipe, model, arguments.plan, notes)
    if (unusable := usable & np.isnan(outputs).any(1)).any():
        line = table.lines[int(unusable.argmax())]
        notes(f"the model gives no number for {unusable.sum()} rows, the first on line {line}")
    heads = ["prediction", *(f"probability_{name}" for name in recipe.classes)]
    kept = [table.cells(name) for name in arguments.keep]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_as_text, ["line", *arguments.keep, *heads]))
    for row, line in enumerate(table.lines):
        is_known = usable[row] and not unusable[row]
        answer = _answer(outputs[row], recipe) if is_known else [""] * len(heads)
        writer.writerow([line, *(_as_text(cells[row]) for cells in kept), *answer])
    if arguments.out:
        write_file(arguments.out, text.getvalue().encode(), overwrite=arguments.force)
    else:
        sys.stdout.write(text.getvalue())


def _outputs(
    features: "Floats", recipe: "Recipe", model: Path, place: str | None, notes: Notes
) -> "Floats":
    try:
        from .table_plans import Predictor, TablePlan, load_plan, model_args, takes_table_rows
    except ImportError as error:
        raise missing_extra("predict") from error
    # A run's folder may come from anyone, so it never says which code to run.
    if recipe.plan and not place:
        raise UsageError(f"this run was trained with the plan {recipe.plan!r}; pass it as --plan")
    kind = load_plan(place)[0] if place else TablePlan
    plan = kind(model_args(recipe))
    if plan.local or plan.persistent:
        raise UsageError("this plan's local layers never left the sites, so it cannot predict here")
    if not takes_table_rows(plan):
        notes(
            "the plan's validation_data is not applied: its predict gets the features as they are"
        )
    try:
        plan.import_model(model)
    except StorageError:
        raise
    except UsageError as error:
        raise UsageError(f"{error}; pass the --plan that the run had, if any") from error
    return Predictor(plan, recipe, notes)(features)


def _answer(outputs: "Floats", recipe: "Recipe") -> Sequence[str]:
    if not recipe.classes:
        return [f"{outputs[0] * recipe.label_scale + recipe.label_mean:.10g}"]
    chances = np.exp(-np.logaddexp(0, -outputs))
    return [_as_text(recipe.classes[int(outputs.argmax())]), *(f"{each:.6g}" for each in chances)]


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    from .._tables.cells import clean, parse_number

    cell = clean(cell)
    is_formula = len(cell) > 1 and cell[0] in "=+-@" and not parse_number(cell)
    return f"'{cell}" if is_formula else cell
