"""`secagg train`: its flags, and how its result is printed."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from .._base.errors import UsageError
from .._schemes.registry import SCHEMES
from .._table_study.settings import DEFAULT_DELTA, STRATEGY_NAMES, TableSettings
from .arguments import Commands, add_command, fraction, given, whole
from .table_options import Notes, add_file_options, beside_the_result, file_options, missing_codes
from .terminal import show


def declare_train(commands: Commands) -> None:
    parser = add_command(commands, "train", _train, "run a federated experiment on tables")
    parser.add_files("files", "FILE", "a table, or one for each site", required=True)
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
        ("--categorical", "read as categories, such as codes that look like numbers"),
        ("--numeric", "read as numbers, though it looks like an identifier or a code"),
    ):
        add(option, action="append", default=[], metavar="COLUMN", help=f"{summary}; repeatable")
    add("--missing", choices=("drop", "impute"), help="drop such rows (default), or fill in means")
    add_file_options(parser, with_missing_codes=True)

    add = parser.add_argument_group("the experiment").add_argument
    add("--rounds", type=whole, metavar="N", help="in all (default: 20)")
    add("--strategy", type=str.lower, choices=STRATEGY_NAMES)
    add("--scheme", type=str.lower, choices=(*SCHEMES, "plain"))
    add("--bits", type=int, choices=(8, 16, 32), help="per value, for smaller uploads")
    add("--seed", type=whole, metavar="N", help="of the split and training (default: 0)")
    add("--plan", metavar="FILE.py[:CLASS]", help="your own TrainingPlan")
    add("--held-out", type=fraction, metavar="SHARE", help="of a site (default: 0.2)")
    add("--epochs", type=float, metavar="N", help="per round (default: 1)")
    add("--batch-size", type=whole, metavar="N", help="default: the plan's, or 32")
    add("--learning-rate", type=float, metavar="RATE", help="default: the plan's")
    add("--min-nodes", type=whole, metavar="N", help="the fewest sites (default: 3)")

    add = parser.add_argument_group("differential privacy").add_argument
    add(
        "--epsilon", type=float, metavar="E", help="what the whole run may spend of a row's privacy"
    )
    add("--delta", type=float, metavar="D", help=f"with --epsilon (default: {DEFAULT_DELTA:g})")


def _train(arguments: Namespace) -> None:
    # Imported here, so that the other commands start without the reader of tables.
    from .._table_study.study import train_on_tables
    from .._tables.roles import Roles

    _check_files(arguments.files, arguments.site)
    roles = Roles(
        **given(arguments, "label", "site", "group", "task", "ignore", "categorical", "numeric"),
        missing_codes=missing_codes(arguments),
        impute=arguments.missing == "impute",
    )
    settings = TableSettings(
        **given(arguments, "rounds", "strategy", "scheme", "bits", "seed", "plan", "held_out"),
        **given(arguments, "epochs", "batch_size", "learning_rate", "min_nodes"),
        **given(arguments, "epsilon", "delta"),
        out=None if arguments.out is None else Path(arguments.out),
        resume=arguments.resume,
    )
    notes = Notes()
    # A private run's rounds have no scores, on purpose, and the experiment would warn of each.
    muted = "secagg.federation" if settings.is_private else None
    with beside_the_result(notes, muted=muted):
        facts = train_on_tables(arguments.files, file_options(arguments), roles, settings, notes)
    if arguments.json:
        # Notes count rows without noise, so they stay out of a private run's result.
        facts["notes"] = [] if settings.is_private else list(notes.said)
        show(facts, as_json=True)
    else:
        show(_for_reading(facts), as_json=False)


def _check_files(files: list[str], site_column: str | None) -> None:
    if site_column is None and len(files) == 1:
        raise UsageError("say who holds each row with --site COLUMN, or give one file per site")
    if len({os.path.realpath(path) for path in files}) < len(files):
        raise UsageError("a file is given twice; give each once")


def _for_reading(facts: dict[str, Any]) -> dict[str, object]:
    """Without the long and the empty, and with each figure rounded and beside its noise."""
    left_out = {"features"}
    if not facts["dropped_rows"]:
        left_out.add("dropped_rows_by_site")
    shown = {}
    for name, fact in facts.items():
        if name in left_out or name.endswith("_noise"):
            continue
        if isinstance(fact, float):
            fact = _figure(name, fact, facts.get(f"{name}_noise"))
        shown[name] = fact
    return shown


def _figure(name: str, value: float, noise: float | None) -> str:
    is_share = name.endswith(("accuracy", "auc", "r2"))
    number = f"{value:.4f}" if is_share else f"{value:.5g}"
    return f"{number}, with noise of deviation {noise:.2g}" if noise else number
