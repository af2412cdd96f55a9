"""The files of a run's results, beside its models."""

from pathlib import Path

from ..._base.files import write_file
from ..._tables.cells import as_text
from ..agreed import AgreedStudy
from ..result import RunOutcome
from ..state import CALIBRATION

REPORT = "report.html"


def file_names(study: AgreedStudy) -> list[str]:
    tables = [] if study.analyses is None else list(study.analyses.by_name)
    if study.course is not None:
        tables.append(CALIBRATION)
    return [REPORT, *(f"{name}.csv" for name in tables)]


def write_results(outcome: RunOutcome, out: Path, *, is_rehearsal: bool) -> None:
    from .page import page  # It loads matplotlib.

    tables = dict(outcome.result().analyses)
    if outcome.calibration is not None:
        tables[CALIBRATION] = outcome.calibration
    for name, table in tables.items():
        texts = table.select_dtypes(exclude="number")
        safe = table.assign(**{head: texts[head].map(as_text) for head in texts.columns})
        # Without the mark at its start, Excel would not take the file for UTF-8.
        content = safe.to_csv(index=False, lineterminator="\n").encode("utf-8-sig")
        write_file(out / f"{name}.csv", content, overwrite=True)
    write_file(out / REPORT, page(outcome, is_rehearsal=is_rehearsal).encode(), overwrite=True)
