"""What a study has found."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .._base.checks import quoted
from .._base.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

    from ..federation import ExperimentResult
    from .agreed import AgreedStudy
    from .statistics.analyses import Findings


@dataclass(frozen=True, eq=False)
class StudyResult:
    """What `Study.run` returns. `result["risk"]` is the table of the analysis with that name.

    Attributes:
        analyses: each analysis's table, by name. Its `attrs` hold the figures that are no column.
        training: the scores of each round, and the last and the best model. None without training.
        calibration: for a classifier on a table, the last model's bins of held-out rows, with its
            AUC. Otherwise None.
    """

    analyses: Mapping[str, "pd.DataFrame"] = field(repr=False)
    training: "ExperimentResult | None"
    calibration: "pd.DataFrame | None" = field(repr=False)

    def __getitem__(self, name: str) -> "pd.DataFrame":
        if name not in self.analyses:
            raise UsageError(f"there is no analysis {name!r}; it has {quoted(self) or 'none'}")
        return self.analyses[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.analyses)


@dataclass
class RunOutcome:
    """All that the report tells. Each stage of the study fills in its own."""

    study: "AgreedStudy"
    findings: "Findings | None" = None
    training: "ExperimentResult | None" = None
    calibration: "pd.DataFrame | None" = None
    why_no_calibration: str = ""

    def result(self) -> StudyResult:
        tables = {} if self.findings is None else self.findings.tables
        return StudyResult(tables, self.training, self.calibration)
