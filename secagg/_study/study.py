"""The public `Study`. It loads pandas or torch only once it has read a file that needs them."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.errors import UsageError
from .._base.files import PathLike, as_path, read_file, starts_with
from .._codec.kinds import PROTOCOL_MARK
from .._link.remote import RemoteSites
from .._protocol.pinned_study import Pinnable, PinnedStudy
from .._protocol.session import Terms
from .result import RunOutcome, StudyResult

if TYPE_CHECKING:
    from .._tables.reader import FileOptions
    from .description import Description
    from .training.course import Recipe


class Study(Pinnable):
    """What a study's file says. Get one from `Study.load`, and pin it by `Terms(..., study=)`."""

    def __init__(
        self, description: "Description", recipe: "Recipe | None", source: bytes | None, /
    ) -> None:
        self._description, self._recipe, self._source = description, recipe, source

    @classmethod
    def load(cls, path: PathLike) -> "Study":
        """Read a study's TOML file, or the study in a file of terms.

        The plan's file, if the study names one, is found from that file's folder. It is run when
        the study is pinned or run.

        Raises:
            UsageError: the study has a mistake, such as an unknown key. Or the plan's file is not
                the one that the terms name.
            StorageError: a file is missing or damaged.
        """
        from .agreed import AgreedStudy
        from .description import Description, inside

        agreed = AgreedStudy(Terms.load(path)) if starts_with(path, PROTOCOL_MARK) else None
        description = Description.load(path) if agreed is None else agreed.description
        with inside(str(path)):
            recipe = _checked_stages(description)
        if recipe is None or recipe.training.plan is None:
            return cls(description, recipe, None)
        place = as_path(path).parent / recipe.training.plan[0]
        source = read_file(place)
        if agreed is not None:
            agreed.check_plan(source, place)
        return cls(description, recipe, source)

    @property
    def title(self) -> str:
        """The title in its file."""
        return self._description.title

    def run(
        self, sites: Mapping[str, Any] | RemoteSites, *, out: PathLike | None = None
    ) -> StudyResult:
        """Run the study to its end. If `out` holds a part of the run, it goes on from there.

        Progress is logged to "secagg.study", at level INFO.

        Args:
            sites: a `RemoteSites` with terms that pin this study. Or, for a rehearsal in this
                process, each site's data by name: the path of its table, or what the plan takes.
            out: the folder for the report, the tables, the models and the server's state. Remote
                sites need it, since they never repeat a finished round.

        Raises:
            DropoutError: too few sites completed a round. The message gives their reasons.
            PeerError: too many sites refuse for good.
            UsageError: the sites' terms do not pin this study, or a rehearsal's site has failed.
                Or an analysis has no result. If its counts are too small, the study stops there;
                if its fit fails, all else is in `out`.
            StorageError: `out` holds another run, or cannot be written.
        """
        return run_with(self, sites, out, {})

    def __repr__(self) -> str:
        return f"Study(title={self.title!r})"

    @cached_property
    def _pins(self) -> PinnedStudy:
        if self._recipe is None:
            return PinnedStudy(json.dumps({"file": self._description.values}))
        return self._recipe.pin(self._source)

    def _pinned(self) -> PinnedStudy:
        return self._pins


def run_with(
    study: Study,
    sites: Mapping[str, Any] | RemoteSites,
    out: PathLike | None,
    file_options: "FileOptions",
) -> StudyResult:
    """As `Study.run`. `file_options` say how a rehearsal's tables are read."""
    from .._base.scratch import scratch_folder
    from .rehearsal import rehearse
    from .report.files import write_results

    if isinstance(sites, Mapping):
        with scratch_folder() if out is None else nullcontext(as_path(out)) as folder:
            outcome = rehearse(study._pins, study._source, sites, file_options, folder)
    else:
        outcome = _run_remotely(study, sites, out)
    if out is not None:
        write_results(outcome, as_path(out), is_rehearsal=isinstance(sites, Mapping))
    if outcome.findings is not None:
        outcome.findings.check_complete(out)
    return outcome.result()


def _run_remotely(study: Study, sites: RemoteSites, out: PathLike | None) -> RunOutcome:
    from .agreed import AgreedStudy
    from .report.files import write_results
    from .server import run_stages

    if not isinstance(sites, RemoteSites) or sites.terms is None:
        raise UsageError("sites must map each site's name to its data, or be RemoteSites(terms=)")
    if out is None:
        raise UsageError("remote sites never repeat a round, so the run needs a folder, as out=")
    agreed = AgreedStudy(sites.terms)
    if json.dumps(agreed.description.values) != json.dumps(study._description.values):
        raise UsageError("the sites' terms pin another study; load it from the terms' own file")
    agreed.check_plan(study._source, "the plan's file")
    outcome = RunOutcome(agreed)
    try:
        run_stages(outcome, study._source, sites, Path(out))
    except (Exception, KeyboardInterrupt):
        if outcome.findings is not None:  # The training may never be able to go on.
            write_results(outcome, Path(out), is_rehearsal=False)
        raise
    return outcome


def _checked_stages(description: "Description") -> "Recipe | None":
    """Raises `UsageError` for a mistake in the analyses or the training."""
    from .agreed import analyses_in

    analyses_in(description)
    if not description.trains:
        return None
    from .training.course import Recipe

    return Recipe(description)
