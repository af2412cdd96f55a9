"""The table `[analyses]` of a study's file, and how they all run side by side.

All analyses use the same rows: those that have every column which any of them needs. If one had a
row that another lacks, its sums less the other's would be that patient's values. The first sum
reveals how many rows are kept and left out, and how many sites keep any.
"""

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from ..._base.errors import AnalysisError, UsageError
from ..._tables.reader import FileOptions
from ..description import Column, Description, inside
from ..state import ANALYSES
from ..tables.extract import Extract, read_extract
from .cells import check_unlike
from .chain import Chain
from .cox import Cox
from .describe import Describe
from .glm import Glm
from .moments import SIZES
from .questions import Analysis, OwnRows, Question, Steps, all_checks, attempt, both, together
from .survival import Survival

T = TypeVar("T")

LEAST_SITES = 3
_KINDS: dict[str, Callable[[Mapping[str, Any], Description], Analysis]] = {
    "describe": Describe,
    "glm": Glm,
    "cox": Cox,
    "survival": Survival,
}
# A name becomes that of a CSV file. A run has two of its own, and Windows keeps the others.
_NAME = re.compile(r"\w[\w-]{0,59}")
_TAKEN = re.compile(r"scores|calibration|con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)


@dataclass(frozen=True)
class Flow:
    """The patients of all sites together. `sites` counts those that keep any."""

    rows: int
    left_out: int
    sites: int


@dataclass(frozen=True, eq=False)
class Findings:
    """Each analysis has its table or, under `failures`, the reason why it has none."""

    flow: Flow
    tables: dict[str, pd.DataFrame]
    failures: dict[str, str]

    def check_complete(self, out: object) -> None:
        if self.failures:
            reasons = (
                f"the analysis {n!r} has no result: {why}" for n, why in self.failures.items()
            )
            rest = f"The report and all other results are in {out}"
            if out is None:
                rest = "A run with a folder for its results keeps all the others"
            raise AnalysisError(f"{'; and '.join(reasons)}. {rest}")


class Analyses:
    """All of a study's.

    Attributes:
        by_name: in the file's order.
        columns: the declared ones, as a site reads them. A time without a range starts at 0.
        needed: those that a row must have. With training, its label is one.
    """

    def __init__(self, description: Description) -> None:
        self._description, self.by_name = description, _read(description)
        for column in description.columns:
            _check_size(column)
        needed = [column for each in self.by_name.values() for column in each.needed]
        if isinstance(training := description.values.get("training"), Mapping):
            if "noise" in training:
                raise UsageError(
                    "analyses are exact, so they would undo the noise under [training]; leave one "
                    "of the two out"
                )
            needed.append(description.column("the label of [training]", training.get("label")))
        self.needed = tuple(column for column in description.columns if column in needed)
        times = [column for each in self.by_name.values() for column in each.times]
        self.columns = [_as_time(c) if c in times else c for c in description.columns]

    def kept(self, extract: Extract) -> Extract:
        is_kept = np.ones(extract.count, bool)
        for column in self.needed:
            is_kept &= ~extract.columns[column.name].gaps
        return extract.only(is_kept)

    def rows(self, path: Path, options: FileOptions) -> OwnRows:
        whole = read_extract(path, self.columns, options)
        kept = self.kept(whole)
        columns = {name: column.values for name, column in kept.columns.items()}
        return OwnRows(columns, whole.count - kept.count)

    def chain(self) -> Chain[Findings]:
        return Chain(ANALYSES, self.steps)

    def steps(self) -> Steps[Findings]:
        """Raises `AnalysisError` if any analysis is refused for its counts.

        Nothing but counts has then left the sites. So a mended study, whose rows may be nearly the
        same, has no earlier sums to be subtracted from.
        """
        flow, counts = yield from both(self._flow(), self._counts())
        outcomes = yield from together(
            attempt(analysis.values(its_counts, flow.rows, flow.sites))
            for analysis, its_counts in zip(self.by_name.values(), counts, strict=True)
        )
        findings = Findings(flow, {}, {})
        for name, outcome in zip(self.by_name, outcomes, strict=True):
            if isinstance(outcome, AnalysisError):
                findings.failures[name] = str(outcome)
            else:
                outcome.attrs.update(rows=flow.rows, left_out=flow.left_out, sites=flow.sites)
                findings.tables[name] = outcome
        return findings

    def _counts(self) -> Steps[list[Any]]:
        """Each analysis's own. Some pairs of categories must also pass, across analyses."""
        groupings = dict.fromkeys(c for each in self.by_name.values() for c in each.groupings)
        pairs, min_cell = itertools.combinations(groupings, 2), self._description.min_cell
        checks = [_named(name, analysis.counts()) for name, analysis in self.by_name.items()]
        checks += [check_unlike(first, second, min_cell) for first, second in pairs]
        try:
            found = yield from all_checks(checks)
        except AnalysisError as error:
            raise AnalysisError(
                f"the study is refused: {error}. Only counts have left the sites. Merge levels or "
                "leave columns out, and make new terms"
            ) from None
        return found[: len(self.by_name)]

    def _flow(self) -> Steps[Flow]:
        totals = yield Question(3, lambda rows: (rows.count, rows.left_out, rows.count > 0))
        flow, least_rows = Flow(*map(int, totals)), self._description.min_cell
        if flow.sites < LEAST_SITES or flow.rows < least_rows:
            raise AnalysisError(
                f"statistics need {least_rows} rows or more, from {LEAST_SITES} sites or more. "
                f"{flow.sites} sites have rows with all the columns that the analyses need; "
                "`secagg accept` shows each site what it lacks. Once that is mended, the study "
                "needs another title and new terms"
            )
        return flow


def _named(name: str, steps: Steps[T]) -> Steps[T]:
    try:
        return (yield from steps)
    except AnalysisError as error:
        raise AnalysisError(f"in the analysis {name!r}, {error}") from None


def _check_size(column: Column) -> None:
    if not SIZES[0] <= max(map(abs, column.bounds)) <= SIZES[1]:
        raise UsageError(
            f"for analyses, the range of {column.name!r} must reach a size from {SIZES[0]:g} to "
            f"{SIZES[1]:g}; choose another unit, or a tighter range"
        )


def _as_time(column: Column) -> Column:
    return replace(column, range=column.range or (0.0, column.bounds[1]))


def _read(description: Description) -> dict[str, Analysis]:
    tables = description.values["analyses"]
    if not (isinstance(tables, Mapping) and tables and description.columns):
        raise UsageError("write [columns], and then each analysis as a table, as [analyses.risk]")
    by_name: dict[str, Analysis] = {}
    for name, settings in tables.items():
        with inside(f"analysis {name!r}"):
            if not _NAME.fullmatch(name):
                raise UsageError("it names a file, so use up to 60 letters, digits, _ and -")
            if _TAKEN.fullmatch(name) or name.casefold() in map(str.casefold, by_name):
                raise UsageError("it names a file, and that name is taken; choose another")
            kind = settings.get("kind") if isinstance(settings, Mapping) else None
            if not isinstance(kind, str) or kind not in _KINDS:
                raise UsageError(f"it needs a kind, which is one of {', '.join(_KINDS)}")
            by_name[name] = _KINDS[kind](settings, description)
    return by_name
