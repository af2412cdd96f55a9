"""From the files of a study to its result: read the tables, then start or resume the run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._base.errors import UsageError
from .._base.extras import require
from .._tables.reader import FileOptions, read_table
from .._tables.records import gather_records
from .._tables.roles import Roles
from .settings import OnNote, TableSettings

if TYPE_CHECKING:
    from ..federation import ResumeError

# What an experiment calls a setting, and what the user of `secagg train` knows it as.
_KNOWN_AS = {
    "model_args": "its rows, columns, split or plan",
    "nodes": "its sites",
    "model": "its model",
    "maximize": "--task",
    "metrics": "--task",
    "privacy": "--epsilon",
}


def train_on_tables(
    files: Sequence[str], options: FileOptions, roles: Roles, settings: TableSettings, note: OnNote
) -> dict[str, Any]:
    """Run the study, and return the facts about it as `secagg train --json` prints them.

    Raises UsageError for tables that cannot be learned from, or a run that cannot be resumed as
    asked, and StorageError for a file that cannot be read or written.
    """
    tables = [read_table(path, expect=roles.special, **options) for path in files]
    records = gather_records(tables, roles)
    if not settings.resume:
        tables.clear()  # they take more memory than all that follows
    for text in records.notes:
        note(text)
    _check_sites(len(records.site_names), settings.min_nodes)

    require("federation", "torch", "sklearn")
    from ..federation import ResumeError
    from .experiment import run_experiment

    try:
        return run_experiment(records, roles, settings, note)
    except ResumeError as error:
        # The run may have been started by an earlier release, which chose other columns.
        earlier = {
            "0.2": replace(roles, as_second_release=True),
            "0.1": replace(roles, as_first_release=True),
        }
        for release, its_roles in earlier.items():
            with suppress(UsageError):
                facts = run_experiment(gather_records(tables, its_roles), roles, settings, note)
                note(
                    f"whatever the notes above say, this run keeps the columns that {release} chose"
                )
                return facts
        raise UsageError(
            f"the run in {settings.out} differs in {'; '.join(_differences(error))}; "
            "resume it as it was, or choose another --out"
        ) from error


def _check_sites(count: int, fewest: int) -> None:
    if count >= fewest:
        return
    message = f"a secure sum needs {fewest} sites, and the data has {count}; add more"
    if count == 2:
        message += ", or pass --min-nodes 2: then each site can work out the other's update"
    raise UsageError(message)


def _differences(error: "ResumeError") -> list[str]:
    """The settings that differ, each once, by the names that they have on the command line."""
    names = []
    for name, (stored, given) in error.differences.items():
        if name == "args":
            (_, then), (_, now) = stored, given  # each is a class's name and its fields
            names += sorted(field for field in {*then, *now} if then.get(field) != now.get(field))
        else:
            names.append(name)
    known_as = [_KNOWN_AS.get(name, "--" + name.replace("_", "-")) for name in names]
    return list(dict.fromkeys(known_as))
