"""Running a model on held-out or new rows, and scoring it with built-in metrics or the plan's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..._base.errors import UsageError
from .._failures import PlanError
from .._fitting.loop import Runner
from .._plans.data import DEFAULT_BATCH_SIZE, is_plain, make_loader, map_tensors, to_device
from .._plans.plan import TrainingPlan, call_hook, has_hook
from .built_in import BuiltInMetrics
from .outputs import with_an_axis
from .own import OwnMetrics
from .pooling import Sums
from .scores import Score, is_built_in, unknown_metric

log = logging.getLogger("secagg.training")


@dataclass
class Evaluation:
    """What a node found on its held-out rows.

    Attributes:
        scores: each metric's value, with the count of rows on which it is defined. The value is NaN
            if the model has diverged.
        sums: for the built-in metrics that have them, the node's share of the pooled figure.
        rows: how many were read.
        unknown: the names that are not built in, and that `testing_step` gave for no batch.
        doubt: a guess that the scores rest on, if it may well be wrong.
    """

    scores: dict[str, Score] = field(default_factory=dict)
    sums: dict[str, Sums] = field(default_factory=dict)
    rows: int = 0
    unknown: list[str] = field(default_factory=list)
    doubt: str | None = None


@torch.no_grad()
def evaluate(
    plan: TrainingPlan,
    loader: DataLoader[Any],
    names: Sequence[str],
    runner: Runner,
    *,
    must_score: bool = False,
) -> Evaluation:
    """The plan's own metrics and the named built-in ones.

    With `must_score`, one of the plan's own that is named, and undefined on every row, is an error.
    A model can be made to cause that, so it must not pass for a metric that is merely undefined.
    """
    plan.model.eval()
    found, has_own = Evaluation(), has_hook(plan, "testing_step")
    # The plan's own go first, as only the last batch settles which names are its own.
    if has_own:
        _add_own(found, plan, loader, names, runner)
    empty = [name for name in names if name in found.scores and not found.scores[name][1]]
    if must_score and empty:
        raise PlanError(f"testing_step gives NaN for {empty[0]!r} on every held-out row")
    others = [name for name in names if name not in found.scores]
    found.unknown = [name for name in others if not is_built_in(name)]
    if found.unknown and (must_score or not has_own):
        raise unknown_metric(found.unknown[0])
    if built_in := [name for name in others if is_built_in(name)]:
        _add_built_in(found, plan, loader, built_in, runner)

    for name, (value, count) in list(found.scores.items()):
        if not count:
            log.warning("%s is undefined on all of this node's held-out rows", name)
            # A precision with nothing found is 0 with a weight of 0, and is still reported.
            if value != 0:
                del found.scores[name]
    return found


def _add_own(
    found: Evaluation,
    plan: TrainingPlan,
    loader: DataLoader[Any],
    names: Sequence[str],
    runner: Runner,
) -> None:
    own = OwnMetrics(plan, names)
    for batch, rows in runner.batches(loader):
        own.add(batch, rows)
        found.rows += rows
    if own.lost and is_plain(loader):
        own.recover(loader, runner)
    found.scores |= own.scores()


def _add_built_in(
    found: Evaluation,
    plan: TrainingPlan,
    loader: DataLoader[Any],
    names: Sequence[str],
    runner: Runner,
) -> None:
    metrics = BuiltInMetrics(plan, names)
    for batch, rows in runner.batches(loader):
        metrics.add(batch, rows)
    found.rows, found.doubt = metrics.rows, metrics.outputs.tell_guess()
    for name, figure in metrics.figures().items():
        if figure.own is not None:
            found.scores[name] = figure.own
        if figure.sums is not None:
            found.sums[name] = figure.sums


@torch.no_grad()
def predict_rows(plan: TrainingPlan, inputs: Any) -> torch.Tensor:
    """The outputs of `plan.predict` for each row of `inputs`, in order."""
    if not isinstance(inputs, np.ndarray | torch.Tensor | list | Dataset | DataLoader):
        raise UsageError("inputs must be an array, a tensor, a list, a Dataset or a DataLoader")
    weight = next(plan.model.parameters())
    loader: Any = inputs
    if not isinstance(inputs, DataLoader):
        loader = DataLoader(inputs, DEFAULT_BATCH_SIZE)  # type: ignore[arg-type]
    elif is_plain(inputs):  # Without its shuffling, and with its last rows.
        loader = make_loader(inputs, inputs.batch_size, training=False) or []
    plan.model.eval()
    outputs = []
    for batch in loader:
        if isinstance(batch, list) and len(batch) == 1:  # As a TensorDataset gives it.
            batch = batch[0]
        batch = map_tensors(batch, lambda x: x.to(weight.dtype) if x.is_floating_point() else x)
        output = call_hook(plan, "predict", to_device(batch, weight.device))
        outputs.append(with_an_axis(output.cpu()))
    if not outputs:
        raise UsageError("inputs has no rows")
    return _joined(outputs)


def _joined(batches: list[torch.Tensor]) -> torch.Tensor:
    """A last batch of one row may have been squeezed."""
    axes = max(each.ndim for each in batches)
    try:
        return torch.cat([each if each.ndim == axes else each[None] for each in batches])
    except RuntimeError:
        raise PlanError(
            "the outputs of the batches differ in shape; have predict flatten or pad them"
        ) from None
