"""`secagg train`: its options, and reading the tables. Nothing here needs torch."""

import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._base.checks import real
from .._base.errors import UsageError
from .._node.accounting import checked_delta
from .._schemes.registry import SCHEMES
from .arguments import Commands, add_command, fraction, given, whole
from .table_options import Notes, add_file_options, beside_the_result, missing_extra, read
from .terminal import show

MEAN_STRATEGIES = ("fedavg", "fedavgm", "fedadam", "fedyogi")  # they need no other sum
STRATEGY_NAMES = (*MEAN_STRATEGIES, "scaffold", "clipped", "regsimagg")
_DELTA = 1e-5


def declare_train(commands: Commands) -> None:
    parser = add_command(commands, "train", _train, "run a federated experiment on tables")
    parser.add_argument("files", nargs="+", metavar="FILE", help="a table, or one for each site")
    parser.add_argument("--out", "-o", metavar="DIR", help="keep models, scores and a checkpoint")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    add = parser.add_argument_group("the columns").add_argument
    add("--label", required=True, metavar="COLUMN", help="the class or number to predict")
    add("--task", choices=("classification", "regression"), help="default: by the label's values")
    add("--site", metavar="COLUMN", help="who holds the row (default: each file is a site)")
    add("--group", metavar="COLUMN", help="such as the patient, whose rows are held out together")
    for option, summary in (
        ("--ignore", "leave out"),
        ("--categorical", "read as categories"),
        ("--numeric", "read as numbers, though it looks like an identifier"),
    ):
        add(option, action="append", default=[], metavar="COLUMN", help=f"{summary}; repeatable")
    add("--missing", choices=("drop", "impute"), help="drop such rows (default), or fill in means")
    add_file_options(parser)

    add = parser.add_argument_group("the experiment").add_argument
    add("--rounds", type=whole, default=20, metavar="N", help="in all (default: 20)")
    add("--strategy", type=str.lower, choices=STRATEGY_NAMES, default="fedavg")
    add("--scheme", type=str.lower, choices=(*SCHEMES, "plain"), default="lom")
    add("--bits", type=int, choices=(8, 16, 32), help="per value, for smaller uploads")
    add("--seed", type=whole, default=0, metavar="N", help="of the split and training (default: 0)")
    add("--plan", metavar="FILE.py[:CLASS]", help="your own TrainingPlan")
    add("--held-out", type=fraction, default=0.2, metavar="SHARE", help="of a site (default: 0.2)")
    add("--epochs", type=float, metavar="N", help="per round (default: 1)")
    add("--batch-size", type=whole, metavar="N", help="default: the plan's, or 32")
    add("--learning-rate", type=float, metavar="RATE", help="default: the plan's")
    add("--min-nodes", type=whole, default=3, metavar="N", help="the fewest sites (default: 3)")

    add = parser.add_argument_group("differential privacy").add_argument
    add(
        "--epsilon", type=float, metavar="E", help="what the whole run may spend of a row's privacy"
    )
    add("--delta", type=float, metavar="D", help=f"with --epsilon (default: {_DELTA:g})")


def _train(arguments: Namespace) -> None:
    _check(arguments)
    notes, private = Notes(), arguments.epsilon is not None
    facts = _run(arguments, notes)
    if arguments.json:
        facts["notes"] = [] if private else list(notes.said)  # they count rows, without noise
    else:
        del facts["features"]
        if not facts["dropped_rows"]:
            del facts["dropped_rows_by_site"]
        facts = {name: _readable(name, facts) for name in facts if not name.endswith("_noise")}
    show(facts, as_json=arguments.json)


def _run(arguments: Namespace, notes: Notes) -> dict[str, Any]:
    from .._tables.records import Roles, gather_records

    named = given(arguments, "site", "label", "group")
    tables = [read(path, named.values(), arguments) for path in arguments.files]
    roles = Roles(
        **named,
        **given(arguments, "task", "ignore", "categorical", "numeric"),
        impute=arguments.missing == "impute",
    )
    records = gather_records(tables, roles)
    if not arguments.resume:
        tables.clear()  # they take more memory than all that follows
    notes(*records.notes)
    _check_sites(len(records.site_names), arguments.min_nodes)
    try:
        from ..federation import ResumeError
        from .table_experiment import explained, run_experiment
    except ImportError as error:
        raise missing_extra("train") from error
    # A private run's rounds have no scores, on purpose, and the experiment would warn of each.
    with beside_the_result(notes, muted=arguments.epsilon and "secagg.federation"):
        try:
            return run_experiment(records, arguments, notes)
        except ResumeError as error:
            with suppress(UsageError):
                earlier = gather_records(tables, replace(roles, as_first_release=True))
                facts = run_experiment(earlier, arguments, notes)
                notes("whatever the notes above say, this run keeps the columns that 0.1 chose")
                return facts
            raise explained(error, arguments.out) from error


def _readable(name: str, facts: dict[str, Any]) -> object:
    fact, noise = facts[name], facts.get(f"{name}_noise")
    if not isinstance(fact, float):
        return fact
    number = f"{fact:.4f}" if name.endswith(("accuracy", "auc", "r2")) else f"{fact:.5g}"
    return f"{number}, with noise of deviation {noise:.2g}" if noise else number


def _check_sites(count: int, fewest: int) -> None:
    if count < fewest:
        way_out = ", or pass --min-nodes 2: then each site can work out the other's update"
        raise UsageError(
            f"a secure sum needs {fewest} sites, and the data has {count}; add more"
            + (way_out if count == 2 else "")
        )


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
    if arguments.epsilon is not None:
        _check_private(arguments)
    elif arguments.delta is not None:
        raise UsageError("--delta goes with --epsilon")


def _check_private(arguments: Namespace) -> None:
    real("--epsilon", arguments.epsilon, 0, 1000, above=True)
    arguments.delta = checked_delta(_DELTA if arguments.delta is None else arguments.delta)
    if arguments.resume:
        raise UsageError("a run with --epsilon spends all of it, so it cannot be resumed")
    if arguments.epochs is not None or arguments.batch_size is not None:
        raise UsageError(
            "with --epsilon a round is one step over all rows; leave out --epochs and --batch-size"
        )
    if arguments.bits:
        raise UsageError("with --epsilon the noise sets the size of uploads; leave out --bits")
    if arguments.scheme == "plain":
        raise UsageError("--epsilon puts noise inside a secure sum; choose another --scheme")
    if arguments.strategy not in MEAN_STRATEGIES:
        raise UsageError(f"with --epsilon, --strategy is one of {', '.join(MEAN_STRATEGIES)}")
