"""Keeps what a plan's data hooks work out from all the rows away from private training.

Through class weights or a mean, one row would move every other row's gradient.
"""

import logging
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Number
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from ..._base.checks import quoted
from .._failures import PlanError
from .._plans.plan import TrainingPlan
from .snapshot import PlanSnapshot, model_tensors_among

log = logging.getLogger("secagg.training")

ADVICE = "under differential privacy use public figures, and pass them in model_args"
DEEPEST = 8  # levels of containers that are searched for a figure; one may hold itself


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
def withholding_statistics(
    plan: TrainingPlan, *, hides_failures: bool = False
) -> Iterator[set[int]]:
    """Goes around the calls of `training_data` and `validation_data` in a private round.

    The caller adds the lengths of the datasets to the set that this yields.

    What the hooks change is undone. Then the attributes that they set on the plan or a layer are
    put back, with two exceptions:

    - A fraction or an array becomes a `Withheld`, so a plan that uses it is refused.
    - With `hides_failures`, all that may be a statistic is just gone, as if it had never been
      stored, and only the log tells of it. A refusal would show whether the statistic equals the
      value that the server sent. This takes in doubtful values too, such as whole numbers and
      fitted scalers, which otherwise stay with a warning.

    Raises:
        StatisticError: Without `hides_failures`, the hooks changed one of the model's tensors.
    """
    holders = {"self": plan, **dict(plan.model.named_modules(prefix="self.model"))}
    before = {name: dict(vars(holder)) for name, holder in holders.items()}
    snapshot = PlanSnapshot(plan, covers_helpers=hides_failures)
    row_counts: set[int] = set()
    try:
        yield row_counts
        after = {name: dict(vars(holder)) for name, holder in holders.items()}
    finally:
        undone = snapshot.restore()
    learned = model_tensors_among(undone, plan.model)
    if learned and not hides_failures:
        raise StatisticError(
            f"the plan sets {quoted(learned, 3)} while it reads the data, which would get no "
            f"noise; {ADVICE}"
        )
    for name, holder in holders.items():
        for key, value in after[name].items():
            if key in before[name] and before[name][key] is value:
                continue
            if hides_failures and _may_be_a_statistic(value, row_counts):
                continue
            attribute = f"{name}.{key}"
            if _is_figure(value):
                value = Withheld(attribute)
            elif _may_be_a_statistic(value, row_counts):
                log.warning(
                    "the plan sets %r while it reads the data. If that is worked out from the "
                    "rows, epsilon does not cover it, and a node with a budget would undo it; %s",
                    attribute,
                    ADVICE,
                )
            vars(holder)[key] = value
            undone = [each for each in undone if each != attribute]
    if undone:
        log.warning("what the plan's data hooks did to %s is undone; %s", quoted(undone), ADVICE)


def _is_figure(value: Any, depth: int = 0) -> bool:
    """Whether it is a fraction, an array or a layer with tensors, or a container of any."""
    if isinstance(value, nn.Module):
        return bool(value.state_dict())
    if isinstance(value, dict | list | tuple) and depth < DEEPEST:
        parts = value.values() if isinstance(value, dict) else value
        return any(_is_figure(each, depth + 1) for each in parts)
    return isinstance(value, float | np.floating | np.ndarray | torch.Tensor)


def _may_be_a_statistic(value: Any, row_counts: set[int], depth: int = 0) -> bool:
    """Whether it holds any number but a count of rows, which is public, and the rows themselves."""
    if _is_figure(value):
        return True
    if isinstance(value, bool | np.bool_ | str | type) or depth >= DEEPEST:
        return False
    if isinstance(value, Number):
        return not (isinstance(value, int | np.integer) and value in row_counts)
    if hasattr(type(value), "__array__"):  # as pandas' tables and columns have
        shape = getattr(value, "shape", ())
        return not (shape and _is_one_for_each_row(shape[0], row_counts))
    if isinstance(value, dict | list | tuple) and _is_one_for_each_row(len(value), row_counts):
        return False
    return any(_may_be_a_statistic(each, row_counts, depth + 1) for each in _parts_of(value))


def _is_one_for_each_row(length: int, row_counts: set[int]) -> bool:
    """A table may be longer than any dataset: it may hold both, or several lines for a patient."""
    return length in row_counts or length > max(row_counts, default=math.inf)


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | deque):
        return value
    if isinstance(value, SimpleNamespace):
        return vars(value).values()
    if hasattr(type(value), "fit"):  # An estimator, of which only what it has learned counts.
        not_learned = {"n_features_in_", "feature_names_in_"}
        if hasattr(value, "get_params"):
            settings = value.get_params(deep=False)
            not_learned |= {name for name in settings if isinstance(settings[name], Number)}
        attributes = getattr(value, "__dict__", {})
        return [each for name, each in attributes.items() if name not in not_learned]
    return ()
