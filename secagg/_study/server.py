"""The server's side of a pinned study: its stages, one after another."""

import logging
from pathlib import Path

from .._base.errors import SecaggError, StorageError
from .._link.remote import RemoteSites
from .agreed import AgreedStudy
from .progress import Progress
from .report.files import file_names
from .result import RunOutcome
from .state import STAGES

log = logging.getLogger("secagg.study")


def run_stages(outcome: RunOutcome, source: bytes | None, sites: RemoteSites, out: Path) -> None:
    """Run the study to its end, from wherever `out` has got to. `source` is the plan's file.

    `outcome` keeps what each stage has found, even if a later one raises.
    """
    study = outcome.study
    if not has_begun(study, out):
        check_unused(study, out)
    if study.analyses is not None:
        from .statistics.server import run_chain

        outcome.findings = run_chain(study.analyses.chain(), study.terms, sites, out)
        for name, table in outcome.findings.tables.items():
            for caution in table.attrs.get("cautions", ()):
                log.warning("in the analysis %r, %s", name, caution)
    if study.course is not None:
        from .training.calibration import run_calibration
        from .training.server import run_training

        outcome.training = run_training(study.course, source, sites, out)
        try:
            outcome.calibration = run_calibration(study.course, source, sites, out)
        except SecaggError as error:  # The model stands without it.
            outcome.why_no_calibration = str(error)
            log.warning("the last model has no AUC and no calibration plot: %s", error)


def has_begun(study: AgreedStudy, out: Path) -> bool:
    """Raises `StorageError` if `out` holds a run under other terms."""
    saved = [Progress(out, study.terms, stage) for stage in STAGES]
    for each in saved:
        each.load()
    return any(each.exists for each in saved)


def check_unused(study: AgreedStudy, out: Path) -> None:
    names = file_names(study)
    if study.course is not None:
        from .training.server import FILES

        names += FILES
    for name in names:
        if (out / name).exists():
            raise StorageError(f"{out / name} exists already; choose another folder")
