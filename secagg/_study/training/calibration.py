"""The last stage of a study that trains a classifier on a table: its last model on held-out rows.

A site uses the model that it has checked itself. `statistics/calibration.py` has the sums.
"""

import logging
from functools import partial
from pathlib import Path

import pandas as pd

from ..._base.checks import quoted
from ..._base.errors import DropoutError, RuleError
from ..._link.remote import RemoteSites
from ..._torch.seeds import seeded
from ..._torch.tensors import copies_of
from ...training import TrainingPlan
from ..progress import Progress
from ..state import CALIBRATION, TRAINING, StudyState
from ..statistics.calibration import calibration, held_out_rows
from ..statistics.chain import Chain
from ..statistics.questions import OwnRows
from ..statistics.server import run_chain
from ..tables.plans import takes_table_rows
from ..tables.predictor import Predictor
from .course import MODEL, Course
from .plan_source import plan_class
from .rows import TableRows
from .server import SIGNED

log = logging.getLogger("secagg")


def run_calibration(
    course: Course, source: bytes | None, sites: RemoteSites, out: Path
) -> pd.DataFrame | None:
    """After the training in `out` has ended. None if the study has no such stage."""
    if not course.calibrates:
        return None
    progress = Progress(out, course.terms, TRAINING)
    progress.load()
    last = progress.state(SIGNED)
    assert last is not None
    with plan_class(course.training, source) as kind:
        _predictor(course, kind, last)  # so that no site fails on what is clear here
    if lacking := progress.notes["lacking"]:
        raise DropoutError(
            f"{quoted(lacking)} did not get the last model; once all sites are back, run the study "
            "again",
            lacking,
        )
    return run_chain(calibration_chain(course, last), course.terms, sites, out)


def calibration_chain(course: Course, last: StudyState) -> Chain[pd.DataFrame]:
    assert course.features is not None
    steps = partial(calibration, course.features.label.levels, course.description.min_cell)
    return Chain(CALIBRATION, steps, {"model": last.digest.hex()})


def scored_rows(
    course: Course, source: bytes | None, last: StudyState, table: TableRows
) -> OwnRows:
    is_held_out = ~table.is_training
    features = course.preprocessing(last).standardised(table.features[is_held_out])
    # If `predict` draws anything, each repeat of a sum would otherwise be a new equation.
    with plan_class(course.training, source) as kind, seeded(course.training.seed):
        return held_out_rows(table.labels[is_held_out], _predictor(course, kind, last)(features))


def _predictor(course: Course, kind: type[TrainingPlan], last: StudyState) -> Predictor:
    plan = kind(course.model_args)
    if not takes_table_rows(plan):
        raise RuleError("the plan has held-out rows of its own, or layers that stay at each site")
    plan.load_shared_parameters(copies_of(last.part(MODEL)))
    return Predictor(plan, course.preprocessing(last), partial(log.warning, "%s"))
