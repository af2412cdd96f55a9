"""Keeps what a plan's data hooks work out from all the rows away from private training.

Through class weights or a mean, one row would move every other row's gradient.
"""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from torch import nn

from ..._base.checks import quoted
from .._failures import PlanError
from .._plans.plan import TrainingPlan
from .snapshot import Snapshot, model_tensors_among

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
def withholding_statistics(plan: TrainingPlan, *, hides_failures: bool = False) -> Iterator[None]:
    """Goes around the calls of `training_data` and `validation_data` in a private round.

    All that they change is undone. Then the attributes that they set on the plan or a layer are
    put back, but for figures, each of which becomes a `Withheld`.

    With `hides_failures` a figure is just gone, as if it had never been stored, and only the log
    tells of it. A refusal would show whether the figure equals the value that the server sent.

    Raises:
        StatisticError: Without `hides_failures`, the hooks changed one of the model's tensors.
    """
    holders = {"self": plan, **dict(plan.model.named_modules(prefix="self.model"))}
    before = {name: dict(vars(holder)) for name, holder in holders.items()}
    snapshot = Snapshot(plan)
    try:
        yield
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
            attribute = f"{name}.{key}"
            if not _is_figure(value):
                vars(holder)[key] = value
            elif hides_failures:
                continue
            else:
                vars(holder)[key] = Withheld(attribute)
            undone = [each for each in undone if each != attribute]
    if undone:
        log.warning("what the plan's data hooks did to %s is undone; %s", quoted(undone), ADVICE)


def _is_figure(value: Any, depth: int = 0) -> bool:
    """Whether it is, or holds, a fraction or an array.

    Whole numbers pass, since the count of rows is public.
    """
    if isinstance(value, np.integer | np.bool_ | str | type) or depth > DEEPEST:
        return False
    if isinstance(value, float) or hasattr(type(value), "__array__"):  # tensors and pandas too
        return True
    if isinstance(value, nn.Module):
        return bool(value.state_dict())
    parts: Iterable[Any] = ()
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple | set | deque):
        parts = value
    elif isinstance(value, SimpleNamespace) or hasattr(type(value), "fit"):  # or a fitted scaler
        parts = getattr(value, "__dict__", {}).values()
    return any(_is_figure(each, depth + 1) for each in parts)
