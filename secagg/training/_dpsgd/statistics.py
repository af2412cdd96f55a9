"""Keeps what a plan's data hooks work out from all the rows away from private training.

Through class weights or a mean, one row would move every other row's gradient.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from ..._base.checks import quoted
from .._failures import PlanError
from .._plans.plan import TrainingPlan
from .snapshot import Snapshot, model_tensors_among

log = logging.getLogger("secagg.training")

ADVICE = "under differential privacy use public figures, and pass them in model_args"


class StatisticError(PlanError):
    """Private training has used a figure that was worked out from all the rows."""


class Withheld:
    """Takes the place of such an attribute. A plan that never uses it is not disturbed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise StatisticError(
            f"the plan sets {self._name} while it reads the data, and through it one row could "
            f"move all the others' gradients; {ADVICE}"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for each in (*args, *(kwargs or {}).values()):
            if isinstance(each, cls):
                each._refuse()
        return NotImplemented

    __call__ = __getitem__ = __array__ = __float__ = __bool__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse


@contextmanager
def withholding_statistics(plan: TrainingPlan) -> Iterator[None]:
    """Goes around the calls of `training_data` and `validation_data` in a private round."""
    holders = {"self": plan, **dict(plan.model.named_modules(prefix="self.model"))}
    before = {name: dict(vars(holder)) for name, holder in holders.items()}
    snapshot = Snapshot(plan)
    try:
        yield
    except BaseException:
        snapshot.restore()  # Under a budget the round goes on.
        raise
    after = {name: dict(vars(holder)) for name, holder in holders.items()}
    undone = snapshot.restore()
    if learned := model_tensors_among(undone, plan.model):
        raise StatisticError(
            f"the plan sets {quoted(learned, 3)} while it reads the data, which would get no "
            f"noise; {ADVICE}"
        )
    for name, holder in holders.items():
        for key, value in after[name].items():
            if key not in before[name] or before[name][key] is not value:
                vars(holder)[key] = Withheld(f"{name}.{key}") if _is_figure(value) else value
                undone = [each for each in undone if each != f"{name}.{key}"]
    if undone:
        log.warning("what the plan's data hooks did to %s is undone; %s", quoted(undone), ADVICE)


def _is_figure(value: Any) -> bool:
    """Whole numbers pass: the count of rows is public."""
    if isinstance(value, nn.Module):
        return bool(value.state_dict())
    if isinstance(value, dict | list | tuple):
        return any(map(_is_figure, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float | np.floating | np.ndarray | torch.Tensor)
