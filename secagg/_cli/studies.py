"""A pinned study: drafting its file, running it, and serving it at a site."""

import logging
import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from .. import PinnedSite, RemoteSites, Study, StudyResult, Terms
from .._base.checks import real
from .._base.errors import AnalysisError, UsageError
from .._codec.kinds import Kind
from .._study.folder import ExchangeFolder
from .._study.logs import progress_to
from .._study.report.files import REPORT
from .._study.study import run_with
from .arguments import Commands, add_command
from .core_warnings import warnings_to
from .inspection import kind_of
from .parties import open_site
from .table_options import add_file_options, file_options, has_file_options
from .terminal import say, show, table, warn

_TIMEOUT = 3600  # seconds, where the terms let a study go on without a site


def declare_draft(commands: Commands) -> None:
    parser = add_command(commands, "draft", _draft, "print a first study file, from one table")
    parser.add_argument("file", metavar="FILE", help="a table; only its common levels are quoted")
    add_file_options(parser)


def _draft(arguments: Namespace) -> None:
    from .._study.tables.draft import draft
    from .._tables import read_table

    table = read_table(arguments.file, **file_options(arguments))
    for note in table.notes:
        warn(f"note: {note}")
    text = draft(table, has_header=not arguments.no_header)
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())  # TOML is UTF-8 under any locale.


def declare_run(commands: Commands) -> None:
    parser = add_command(commands, "run", _run, "run a study, or rehearse it on this machine")
    add = parser.add_argument
    add("study", metavar="STUDY", help="the terms; for a rehearsal, the study's file")
    parser.add_files("data", "DATA", "for a rehearsal: each site's file or folder")
    add("--out", "-o", metavar="DIR", help="for all results; a run in it is resumed")
    add("--identity", metavar="FILE", help="the server's private key")
    add("--folder", metavar="DIR", help="the folder that is shared with the sites")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"the wait for a site (default: no limit, or {_TIMEOUT} if a sum can lack it)",
    )
    add_file_options(parser)


def _run(arguments: Namespace) -> None:
    with _progress_shown("secagg.study"):
        result = _rehearse(arguments) if arguments.data else _run_over_folder(arguments)
    show(_facts(result))
    if arguments.out:
        say(f"wrote the results to {arguments.out}; open {Path(arguments.out, REPORT)}")
    else:
        _print_tables(result)


def _print_tables(result: StudyResult) -> None:
    for name in result:
        say(f"{name}:")
        facts = {str(fact): _in_a_cell(each) for fact, each in result[name].attrs.items()}
        facts.pop("cautions", None)  # They are logged.
        show(facts)
        lines = result[name].to_dict("records")
        table([{str(head): _in_a_cell(cell) for head, cell in line.items()} for line in lines])
        say("")


def _rehearse(arguments: Namespace) -> StudyResult:
    if arguments.identity or arguments.folder or arguments.timeout is not None:
        raise UsageError(
            "a rehearsal takes the sites' data, and no --identity, --folder or --timeout"
        )
    paths = [Path(each).absolute() for each in arguments.data]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("a file is given twice; give each once")
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        names = [f"site{number}" for number, _ in enumerate(paths, 1)]
    data = dict(zip(names, arguments.data, strict=True))
    return run_with(Study.load(arguments.study), data, arguments.out, file_options(arguments))


def _run_over_folder(arguments: Namespace) -> StudyResult:
    if kind_of(arguments.study) is not Kind.TERMS:
        raise UsageError(
            "name each site's data after the study's file, for a rehearsal. A real run takes the "
            "terms, from `secagg terms --study`"
        )
    if not (arguments.identity and arguments.folder and arguments.out) or has_file_options(
        arguments
    ):
        raise UsageError("a real run needs --identity, --folder and --out, and reads no table")
    terms, study = Terms.load(arguments.study), Study.load(arguments.study)
    needs_everyone = terms.min_nodes == len(terms.nodes)
    timeout = math.inf if needs_everyone else _TIMEOUT
    if arguments.timeout is not None:
        timeout = real("--timeout", arguments.timeout, above=True)
    folder = ExchangeFolder(Path(arguments.folder), terms)
    exchange = partial(folder.exchange, timeout=timeout)
    sites = RemoteSites(exchange, identity=arguments.identity, terms=terms)
    try:
        result = study.run(sites, out=arguments.out)
    except AnalysisError:  # Running it again would change nothing, so the sites need not wait.
        folder.finish()
        raise
    folder.finish()
    return result


def _in_a_cell(value: object) -> object:
    if not isinstance(value, float):
        return value
    return "" if math.isnan(value) else f"{value:.4g}"


def _facts(result: StudyResult) -> dict[str, Any]:
    training = result.training
    if training is None:
        return {}
    facts: dict[str, Any] = {"rounds": int(training.table.index[-1])}
    if training.epsilon is not None:
        facts["epsilon"] = f"{training.epsilon:.4g}"
    if not math.isnan(training.best_score):
        facts[training.metric] = f"{training.score:.4g}"
        facts["best"] = f"{training.best_score:.4g}, in round {training.best_round}"
    if result.calibration is not None:
        for line in result.calibration.drop_duplicates("class").dropna().to_dict("records"):
            facts[f"AUC for {line['class']}"] = (
                "{auc:.3f}, from {auc_lower:.3f} to {auc_upper:.3f}".format_map(line)
            )
    return facts


def declare_serve(commands: Commands) -> None:
    parser = add_command(
        commands, "serve", _serve, "take part in the accepted study, until it ends"
    )
    parser.add_argument("site", metavar="SITE", help="your site's configuration")
    add = parser.add_argument
    add("--folder", required=True, metavar="DIR", help="the folder that is shared with the server")
    add("--device", default="cpu", help="where to train, such as cuda (default: cpu)")


def _serve(arguments: Namespace) -> None:
    pinned, site = PinnedSite(arguments.site, device=arguments.device), open_site(arguments.site)
    terms = site.accepted_terms()
    assert terms is not None
    with _progress_shown("secagg.site"):
        ExchangeFolder(Path(arguments.folder), terms).serve(site.name, pinned.handle)
    say(f"the study has ended; `secagg audit {arguments.site}` lists what has left this site")


class _ToTerminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        warn(record.getMessage().removeprefix("secagg: ") + cause)


@contextmanager
def _progress_shown(party: str) -> Iterator[None]:
    """Show that logger's progress and the library's warnings as they come, on standard error."""
    notes = warnings_to(lambda note: warn(f"note: {note}"))
    with progress_to(_ToTerminal(), party), redirect_stdout(sys.stderr), notes:
        yield
