"""`secagg predict`: the model of `secagg run` or `train`, applied to new rows."""

import sys
from argparse import Namespace
from pathlib import Path

from .._base.files import write_file
from .arguments import Commands, add_command
from .outputs import check_output
from .table_options import Notes, add_file_options, beside_the_result, file_options, missing_codes


def declare_predict(commands: Commands) -> None:
    parser = add_command(commands, "predict", _predict, "apply a trained model to new rows")
    add = parser.add_argument
    add("folder", metavar="RUN", help="the --out of `secagg run` or `train`")
    add("file", metavar="FILE", help="a table with the columns that the run uses")
    parser.add_output("a CSV file to write (default: standard output)", required=False)
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy it; repeatable")
    add("--best", action="store_true", help="use the best round's model (default: the last)")
    add("--plan", metavar="FILE.py[:CLASS]", help="the plan of the run, if it was your own")
    add_file_options(parser, with_missing_codes=True)


def _predict(arguments: Namespace) -> None:
    # Imported here, so that the other commands start without the reader of tables.
    from .._study.tables.run_folder import BEST_MODEL, FEATURES_FILE, LAST_MODEL
    from .._table_study.prediction import predict_table

    folder = Path(arguments.folder)
    model = folder / (BEST_MODEL if arguments.best else LAST_MODEL)
    if arguments.out:
        inputs = [arguments.file, arguments.plan, model, folder / FEATURES_FILE]
        check_output(arguments.out, force=arguments.force, inputs=inputs)
    notes = Notes()
    with beside_the_result(notes):
        text = predict_table(
            model,
            arguments.file,
            file_options(arguments),
            keep=arguments.keep,
            missing_codes=missing_codes(arguments),
            plan=arguments.plan,
            note=notes,
        )
    if arguments.out:
        write_file(arguments.out, text.encode(), overwrite=arguments.force)
    else:
        sys.stdout.write(text)
