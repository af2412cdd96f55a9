"""`secagg train`: its options, and reading the tables. Nothing here needs torch."""

import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from .._base.errors import UsageError
from .._protocol.session import SCHEMES
from .arguments import Commands, add_command, fraction, whole
from .terminal import show, warn

STRATEGY_NAMES = ("fedavg", "fedavgm", "scaffold", "clipped", "regsimagg")


def declare_train(commands: Commands) -> None:
    parser = add_command(commands, "train", _train, "run a federated experiment on tables")
    parser.add_argument("files", nargs="+", metavar="FILE", help="a table, or one for each site")
    parser.add_argument("--out", "-o", metavar="DIR", help="keep models, scores and a checkpoint")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    add = parser.add_argument_group("the table").add_argument
    add("--label", required=True, metavar="COLUMN", help="the class to predict")
    add("--site", metavar="COLUMN", help="who holds the row (default: each file is a site)")
    for option, summary in (("--ignore", "leave out"), ("--categorical", "read as categories")):
        add(option, action="append", default=[], metavar="COLUMN", help=f"{summary}; repeatable")
    add("--no-header", action="store_true", help="columns have no names, and are 1, 2, ...")
    add("--encoding", help="such as cp1251 (default: found out)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',' (default: found out)")

    add = parser.add_argument_group("the experiment").add_argument
    add("--rounds", type=whole, default=20, metavar="N", help="in all (default: 20)")
    add("--strategy", type=str.lower, choices=STRATEGY_NAMES, default="fedavg")
    add("--scheme", type=str.lower, choices=(*SCHEMES, "plain"), default="lom")
    add("--seed", type=whole, default=0, metavar="N", help="of the split and training (default: 0)")
    add("--plan", metavar="FILE.py[:CLASS]", help="your own TrainingPlan")
    add("--held-out", type=fraction, default=0.2, metavar="SHARE", help="of a site (default: 0.2)")
    add("--epochs", type=float, default=1, metavar="N", help="per round (default: 1)")
    add("--batch-size", type=whole, metavar="N", help="default: the plan's, or 32")
    add("--learning-rate", type=float, metavar="RATE", help="default: the plan's")
    add("--min-nodes", type=whole, default=3, metavar="N", help="the fewest sites (default: 3)")


def _train(arguments: Namespace) -> None:
    # Here, so that the other commands start without the table reader.
    from .._tables import read_table
    from .._tables.records import gather_records

    _check(arguments)
    named = [name for name in (arguments.site, arguments.label) if name is not None]
    tables = [
        read_table(
            path,
            expect=named,
            header=not arguments.no_header,
            encoding=arguments.encoding,
            decimal=arguments.decimal,
        )
        for path in arguments.files
    ]
    records = gather_records(
        tables,
        label=arguments.label,
        site=arguments.site,
        ignore=arguments.ignore,
        categorical=arguments.categorical,
    )
    for note in records.notes:
        warn(f"note: {note}")
    if (count := len(records.site_names)) < arguments.min_nodes:
        way_out = ", or pass --min-nodes 2: then each site can work out the other's update"
        raise UsageError(
            f"a secure sum needs {arguments.min_nodes} sites, and the data has {count}; add more"
            + (way_out if count == 2 else "")
        )
    try:
        from .table_experiment import run_experiment
    except ImportError as error:
        raise UsageError('`secagg train` needs an extra: pip install ".[federation]"') from error
    with redirect_stdout(sys.stderr):  # what a user's plan prints is no part of the result
        facts = run_experiment(records, arguments)
    if not arguments.json:
        del facts["features"], facts["notes"]
        facts |= {name: f"{fact:.4f}" for name, fact in facts.items() if "accuracy" in name}
    show(facts, as_json=arguments.json)


def _check(arguments: Namespace) -> None:
    if arguments.site is None and len(arguments.files) == 1:
        raise UsageError("say who holds each row with --site COLUMN, or give one file per site")
    if len({*map(os.path.realpath, arguments.files)}) < len(arguments.files):
        raise UsageError("a file is given twice; give each once")
    if arguments.resume and arguments.out is None:
        raise UsageError("--resume needs the --out of the run to go on with")
    if arguments.rounds < 1:
        raise UsageError("--rounds must be 1 or more")
    if not 0 < arguments.held_out < 1:
        raise UsageError("--held-out is a share between 0 and 1, such as 0.2")
