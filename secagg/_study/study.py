"""The public `Study`. It loads the reader of tables, and torch, only when a file is read."""

import json
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.errors import UsageError
from .._base.files import PathLike, as_path, read_file, starts_with
from .._codec.kinds import PROTOCOL_MARK
from .._protocol.pinned_study import Pinnable, PinnedStudy
from .._protocol.session import Terms

if TYPE_CHECKING:
    from .._tables.reader import FileOptions
    from ..federation import ExperimentResult, RemoteSites
    from .training.course import Recipe


@dataclass(frozen=True, eq=False)
class StudyResult:
    """What `Study.run` returns.

    Attributes:
        training: the scores of each round, and the last and the best model.
    """

    training: "ExperimentResult"


class Study(Pinnable):
    """What a study's file says. Get one from `Study.load`, and pin it by `Terms(..., study=)`."""

    def __init__(self, recipe: "Recipe", source: bytes | None, /) -> None:
        self._recipe, self._source = recipe, source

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
        from .description import Description, inside
        from .training.course import Course, Recipe

        if starts_with(path, PROTOCOL_MARK):
            recipe: Recipe = Course(Terms.load(path))
        else:
            description = Description.load(path)
            with inside(str(path)):
                recipe = Recipe(description)
        if recipe.training.plan is None:
            return cls(recipe, None)
        place = as_path(path).parent / recipe.training.plan[0]
        source = read_file(place)
        if isinstance(recipe, Course):
            recipe.check_plan(source, place)
        return cls(recipe, source)

    @property
    def title(self) -> str:
        """The title in its file."""
        return self._recipe.description.title

    def run(
        self, sites: "Mapping[str, Any] | RemoteSites", *, out: PathLike | None = None
    ) -> StudyResult:
        """Run the study to its end. If `out` holds a part of the run, it goes on from there.

        Progress is logged to "secagg.study", at level INFO.

        Args:
            sites: a `RemoteSites` with terms that pin this study. Or, for a rehearsal in this
                process, each site's data by name: the path of its table, or what the plan takes.
            out: the folder for the models, the scores and the server's state. Remote sites need
                it, since they never repeat a finished round.

        Raises:
            DropoutError: too few sites completed a round. The message gives their reasons.
            PeerError: too many sites refuse for good.
            UsageError: the sites' terms do not pin this study, or a rehearsal's site has failed.
            StorageError: `out` holds another run, or cannot be written.
        """
        return run_with(self, sites, out, {})

    def __repr__(self) -> str:
        return f"Study(title={self.title!r})"

    @cached_property
    def _pins(self) -> PinnedStudy:
        return self._recipe.pin(self._source)

    def _pinned(self) -> PinnedStudy:
        return self._pins


def run_with(
    study: Study,
    sites: "Mapping[str, Any] | RemoteSites",
    out: PathLike | None,
    file_options: "FileOptions",
) -> StudyResult:
    """As `Study.run`. `file_options` say how a rehearsal's tables are read."""
    from .._base.scratch import scratch_folder
    from ..federation import RemoteSites
    from .training.course import Course
    from .training.rehearsal import rehearse
    from .training.server import run_study

    if isinstance(sites, Mapping):
        with scratch_folder() if out is None else nullcontext(as_path(out)) as folder:
            return StudyResult(rehearse(study._pins, study._source, sites, file_options, folder))
    if not isinstance(sites, RemoteSites) or sites.terms is None:
        raise UsageError("sites must map each site's name to its data, or be RemoteSites(terms=)")
    if out is None:
        raise UsageError("remote sites never repeat a round, so the run needs a folder, as out=")
    course = Course(sites.terms)
    if json.dumps(course.description.values) != json.dumps(study._recipe.description.values):
        raise UsageError("the sites' terms pin another study; load it from the terms' own file")
    course.check_plan(study._source, "the plan's file")
    return StudyResult(run_study(course, study._source, sites, Path(out)))
