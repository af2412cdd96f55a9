"""Finds out, before training, whether a plan's step can be run one row at a time.

The bound on a row does not rest on this: it only turns away plans that would learn nothing, or
not what they mean to. It runs on made-up rows with the shape of the first real one, or else on
that row. Its findings therefore depend on a row, and nothing in training may follow from them.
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
from ..._torch.seeds import secretly_seeded, seeded
from .._failures import PlanError
from .._plans.data import map_leaves
from .._plans.modes import start_training
from .._plans.plan import build_plan
from .clipping import Gradient
from .gradients import RowGradients
from .snapshot import PlanSnapshot, model_tensors_among
from .statistics import StatisticError
from .vectorized import COPIES

log = logging.getLogger("secagg.training")


def probe(rows: RowGradients) -> None:
    """Try the plan's step, and leave the plan as it was.

    Raises:
        PlanError: The step cannot run on one row, keeps state, or only compares rows.
    """
    snapshot = PlanSnapshot(rows.plan, follows_step=True)
    try:
        with secretly_seeded(rows.device):
            rows.generators.reseed()
            real_row = _first_row(rows)
        snapshot.restore()
        with seeded(0):
            made_up = [map_leaves(real_row, partial(_made_up, whole=n)) for n in (1, 0, 1, 0)]
        for copies in COPIES:
            if _check_on_made_up_rows(rows, made_up, copies, snapshot):
                return
        _check_on_a_real_row(rows, real_row)
    finally:
        snapshot.restore()


def _first_row(rows: RowGradients) -> Any:
    dataset: Any = rows.loader.dataset
    cause = None
    for index in range(len(dataset)):
        try:
            return dataset[index]
        except StatisticError:
            raise
        except Exception as error:
            cause = error
    raise PlanError("no row of the plan's dataset can be loaded; see the node's log") from cause


def _check_on_made_up_rows(
    rows: RowGradients, made_up: list[Any], copies: int, snapshot: PlanSnapshot
) -> bool:
    """Returns whether the step ran on any of them, with that many copies in its batch."""
    usable, gradients = [], []
    for row in made_up:
        gradient = _attempt(rows, [row] * copies, snapshot)
        if gradient is not None:
            usable.append(row)
            gradients.append(gradient)
    if not usable:
        return False
    _check_state(rows, usable, copies, snapshot)
    _check_coupling(gradients, _attempt(rows, usable, snapshot))
    _warn_unless_a_mean(rows, usable, copies)
    return True


def _made_up(leaf: Any, whole: int) -> Any:
    """A value of the same type and shape: `whole`, or a fraction. Both suit most labels too."""
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
        return torch.rand_like(leaf) if leaf.is_floating_point() else torch.full_like(leaf, whole)
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fiub":
        values = np.random.random(leaf.shape) if leaf.dtype.kind == "f" else whole
        return np.full(leaf.shape, values, leaf.dtype)[()]  # The index keeps a scalar a scalar.
    if isinstance(leaf, float):
        return float(np.random.random())
    if isinstance(leaf, int):
        return type(leaf)(whole)
    if callable(getattr(leaf, "apply", None)):  # as a graph of PyTorch Geometric
        return copy.copy(leaf).apply(partial(_made_up, whole=whole))
    return leaf


def _gradient(rows: RowGradients, batch_rows: list[Any]) -> Gradient:
    with seeded(0, rows.device):
        return rows.gradient_of(rows.batch_of(copy.deepcopy(batch_rows)))[0]


def _attempt(rows: RowGradients, batch_rows: list[Any], snapshot: PlanSnapshot) -> Gradient | None:
    """None if the step fails. Raises if it changes one of the model's tensors."""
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


def _check_state(
    rows: RowGradients, usable: list[Any], copies: int, snapshot: PlanSnapshot
) -> None:
    """The same row must give the same gradient after others have passed."""
    try:
        first = _gradient(rows, [usable[0]] * copies)
        for row in usable[1:]:
            _gradient(rows, [row] * copies)
        again = _gradient(rows, [usable[0]] * copies)
        precision = max(torch.finfo(each.dtype).eps for each in first.values())
        moved = _norm({name: first[name] - again[name] for name in first})
        differs = moved > max(1e-3, 8 * precision) * _norm(first)
    except Exception:
        differs = True
    changed = snapshot.restore()
    if differs:
        found = f" (a step changes {quoted(changed)})" if changed else ""
        raise PlanError(
            "a row's gradient depends on the steps before it, through an attribute, a global, a "
            f"closure or a generator of its own{found}; under differential privacy training_step "
            "must keep nothing from one call to the next"
        )


def _check_coupling(alone: list[Gradient], together: Gradient | None) -> None:
    """Refuse a loss that has a gradient on several rows together, and none on any alone."""
    if together is None:
        return
    size = _norm(together)
    some_row_has_a_gradient = any(_norm(each) > 1e-5 * size for each in alone)
    if 0 < size < math.inf and not some_row_has_a_gradient:
        raise PlanError(
            "the loss compares the rows of a batch, as Cox's and contrastive losses do, and a row "
            "alone has no gradient; differential privacy needs a loss of each row by itself"
        )


@torch.no_grad()
def _warn_unless_a_mean(rows: RowGradients, usable: list[Any], copies: int) -> None:
    def loss(batch_rows: list[Any]) -> torch.Tensor:
        with seeded(0, rows.device):
            return rows.plan.training_step(rows.batch_of(copy.deepcopy(batch_rows)))

    rows.plan.model.eval()  # The snapshot turns dropout on again.
    with suppress(Exception):
        together = loss(usable)
        total = sum(float(loss([row] * copies)) for row in usable)
        tolerance = max(1e-2, 4 * torch.finfo(together.dtype).eps)
        # A loss that adds its rows up is as good as one that takes their mean.
        as_a_mean, as_a_sum = total / len(usable), total / copies
        gaps = [(abs(float(together) - each), abs(each)) for each in (as_a_mean, as_a_sum)]
        if all(gap > tolerance * size for gap, size in gaps):
            log.warning(
                "the plan's loss of a batch is not the mean of its rows' losses, on which "
                "differential privacy trains: terms across rows, and class weights that the loss "
                "divides by, have no effect"
            )


def _check_on_a_real_row(rows: RowGradients, row: Any) -> None:
    """For a step that checks its inputs. The model is a new one, which no request has shaped."""
    with secretly_seeded():
        plan = build_plan(type(rows.plan), rows.plan.model_args)
        plan.model.to(rows.device)
    for name, value in vars(rows.plan).items():  # what its other hooks have set
        if getattr(plan, name, None) is None:
            setattr(plan, name, value)
    start_training(plan.model)
    fresh = RowGradients(plan, rows.loader)
    snapshot = PlanSnapshot(plan, follows_step=True)
    for copies in COPIES:
        if _attempt(fresh, [row] * copies, snapshot) is not None:
            _check_state(fresh, [row], copies, snapshot)
            return
    try:
        _gradient(fresh, [row])  # Once more, for its error.
    except PlanError:
        raise
    except Exception as error:
        raise PlanError(
            "differential privacy gives training_step a batch of one row, and on that it raises "
            f"{type(error).__name__}; the node's log has the details"
        ) from error


def _norm(gradient: Gradient) -> float:
    return math.sqrt(sum(float(each.cpu().double().square().sum()) for each in gradient.values()))
