"""Finds out, before training, whether a plan's step can be run one row at a time.

The bound on a row does not rest on this: it only turns away plans that would learn nothing, or
not what they mean to. It runs on made-up rows, so that a refusal tells nothing of the real ones.
"""

import copy
import logging
import math
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from ..._base.checks import quoted
from .._failures import PlanError
from .._plans.data import map_leaves
from .._plans.plan import build_plan
from .._plans.seeds import secretly_seeded, seeded
from .gradients import RowGradients
from .snapshot import Snapshot, model_tensors_among
from .statistics import StatisticError

log = logging.getLogger("secagg.training")

Gradient = dict[str, torch.Tensor]


class RealRowError(PlanError):
    """A refusal that rests on one of the node's own rows, since no made-up row would run."""


def probe(rows: RowGradients) -> None:
    """Raise `PlanError` with the cause, or set `rows.copies` to what the step takes."""
    with secretly_seeded():
        like = _first_row(rows)
    with seeded(0):
        made_up = [map_leaves(like, partial(_made_up, whole=whole)) for whole in (1, 0, 1, 0)]
    snapshot = Snapshot(rows.plan)
    try:
        for rows.copies in (1, 2):
            tried = [_attempt(rows, [row] * rows.copies, snapshot) for row in made_up]
            usable = [row for row, each in zip(made_up, tried, strict=True) if each is not None]
            if usable:
                _check_state(rows, usable, snapshot)
                alone = [each for each in tried if each is not None]
                _check_coupling(alone, _attempt(rows, usable, snapshot))
                _warn_unless_a_mean(rows, usable)
                return
    finally:
        snapshot.restore()
    try:
        rows.copies = _copies_for_a_real_row(rows, like)
    except StatisticError:
        raise
    except PlanError as error:
        raise RealRowError(str(error)) from error


def _first_row(rows: RowGradients) -> Any:
    dataset: Any = rows.loader.dataset
    for index in range(len(dataset)):
        try:
            return dataset[index]
        except StatisticError:
            raise
        except Exception as error:
            cause = error
    raise RealRowError("no row of the plan's dataset can be loaded; see the node's log") from cause


def _made_up(leaf: Any, whole: int) -> Any:
    """A value of the same type and shape: `whole`, or a fraction. Both suit most labels too."""
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
        return torch.rand_like(leaf) if leaf.is_floating_point() else torch.full_like(leaf, whole)
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fiub":
        values = np.random.random(leaf.shape) if leaf.dtype.kind == "f" else whole
        return np.full(leaf.shape, values, leaf.dtype)[()]
    if isinstance(leaf, int | float):
        return float(np.random.random()) if isinstance(leaf, float) else type(leaf)(whole)
    if callable(getattr(leaf, "apply", None)):  # as a graph of PyTorch Geometric
        return copy.copy(leaf).apply(partial(_made_up, whole=whole))
    return leaf


def _gradient(rows: RowGradients, batch_rows: list[Any]) -> Gradient:
    with seeded(0, rows.device):
        return rows.gradient_of(rows.batch_of(copy.deepcopy(batch_rows)))[0]


def _attempt(rows: RowGradients, batch_rows: list[Any], snapshot: Snapshot) -> Gradient | None:
    try:
        gradient = _gradient(rows, batch_rows)
    except StatisticError:
        raise
    except Exception:
        log.debug("the plan's step fails on a made-up row", exc_info=True)
        gradient = None
    if learned := model_tensors_among(snapshot.restore(), rows.plan.model):
        raise PlanError(
            f"a step changes {quoted(learned, 3)} without a "
            "gradient, which would get no noise; differential privacy needs a model that keeps "
            "no statistics of its inputs"
        )
    return gradient


def _check_state(rows: RowGradients, usable: list[Any], snapshot: Snapshot) -> None:
    """The same row must give the same gradient after others have passed."""
    try:
        first, *_, again = [_gradient(rows, [row] * rows.copies) for row in (*usable, usable[0])]
        precision = max(torch.finfo(each.dtype).eps for each in first.values())
        moved = _norm({name: first[name] - again[name] for name in first})
        differs = moved > max(1e-3, 8 * precision) * _norm(first)
    except Exception:
        differs = True
    kept = snapshot.restore()
    if differs:
        raise PlanError(
            "a row's gradient depends on the steps before it, through "
            f"{quoted(kept) if kept else 'a global, a closure or a generator of its own'}; under "
            "differential privacy training_step must keep nothing from one call to the next"
        )


def _check_coupling(alone: list[Gradient], together: Gradient | None) -> None:
    size = 0.0 if together is None else _norm(together)
    if 0 < size < math.inf and not any(_norm(each) > 1e-5 * size for each in alone):
        raise PlanError(
            "the loss compares the rows of a batch, as Cox's and contrastive losses do, and a row "
            "alone has no gradient; differential privacy needs a loss of each row by itself"
        )


@torch.no_grad()
def _warn_unless_a_mean(rows: RowGradients, usable: list[Any]) -> None:
    def loss(batch_rows: list[Any]) -> torch.Tensor:
        with seeded(0, rows.device):
            return rows.plan.training_step(rows.batch_of(copy.deepcopy(batch_rows)))

    rows.plan.model.eval()  # The snapshot turns dropout on again.
    with suppress(Exception):
        together = loss(usable)
        total = sum(float(loss([row] * rows.copies)) for row in usable)
        tolerance = max(1e-2, 4 * torch.finfo(together.dtype).eps)
        expected = total / len(usable), total / rows.copies
        if all(abs(float(together) - each) > tolerance * abs(each) for each in expected):
            log.warning(
                "the plan's loss of a batch is not the mean of its rows' losses, on which "
                "differential privacy trains: terms across rows, and class weights that the loss "
                "divides by, have no effect"
            )


def _copies_for_a_real_row(rows: RowGradients, row: Any) -> int:
    """For a step that checks its inputs. The model is a new one, which no request has shaped."""
    with secretly_seeded():
        plan = build_plan(type(rows.plan), rows.plan.model_args)
        plan.model.to(rows.device)
    for name, value in vars(rows.plan).items():  # what its other hooks have set
        if getattr(plan, name, None) is None:
            setattr(plan, name, value)
    fresh = RowGradients(plan, rows.loader)
    snapshot = Snapshot(plan)
    for fresh.copies in (1, 2):
        if _attempt(fresh, [row] * fresh.copies, snapshot) is not None:
            _check_state(fresh, [row], snapshot)
            return fresh.copies
    try:
        _gradient(fresh, [row])
    except PlanError:
        raise
    except Exception as error:
        raise PlanError(
            "differential privacy gives training_step a batch of one row, and on that it raises "
            f"{type(error).__name__}; the node's log has the details"
        ) from error
    return 1


def _norm(gradient: Gradient) -> float:
    return math.sqrt(sum(float(each.cpu().double().square().sum()) for each in gradient.values()))
