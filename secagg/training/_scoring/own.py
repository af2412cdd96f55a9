"""The plan's own metrics, as its `testing_step` gives them batch by batch."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._failures import AbortError, PlanError
from .._fitting.loop import Runner
from .._plans.data import make_loader
from .._plans.plan import TrainingPlan, call_hook
from .._streaming.stream import as_number
from .scores import Mean, Score

log = logging.getLogger("secagg.training")


class OwnMetrics:
    """What `testing_step` returns. A metric that it leaves out is undefined for that batch.

    `lost` names those that were NaN for several rows at once.
    """

    def __init__(self, plan: TrainingPlan, asked: Sequence[str]) -> None:
        self._plan, self._asked = plan, asked
        self.means: dict[str, Mean] = {}
        self.lost: set[str] = set()
        self._left_out_on_nan: set[str] = set()

    def add(self, batch: Any, rows: int) -> None:
        with _watching_for_nan(self._plan) as outputs_were_nan:
            returned = call_hook(self._plan, "testing_step", batch)
        left_out = [name for name in self._asked if name not in returned]
        if left_out and outputs_were_nan():
            self._left_out_on_nan.update(left_out)
        for name, value in returned.items():
            by_row = _by_row(name, value, rows)
            values = by_row or [as_number(name, value)]
            # A model that has diverged must not be scored on the rows that are left.
            is_loss = not by_row and name.endswith("loss")
            if any(map(math.isnan, values)) and not (is_loss or outputs_were_nan()):
                values = [each for each in values if not math.isnan(each)]
                if not by_row and rows > 1:
                    self.lost.add(name)
            self.means.setdefault(name, Mean()).add(values, 1 if by_row else rows)

    def scores(self) -> dict[str, Score]:
        scores = {name: mean.score for name, mean in self.means.items()}
        for name in self._left_out_on_nan & scores.keys():  # The model has diverged.
            scores[name] = math.nan, max(self.means[name].count, 1)
        return scores

    def recover(self, loader: DataLoader[Any], runner: Runner) -> None:
        """One undefined row makes its batch's mean NaN, so go through the rows one by one."""
        alone = OwnMetrics(self._plan, asked=())
        try:
            for batch, rows in runner.batches(make_loader(loader, 1, training=False) or loader):
                alone.add(batch, rows)
        except AbortError:
            raise
        except Exception:
            log.warning("batches in which %s is NaN are left out whole", sorted(self.lost))
            return
        for name in self.lost & alone.means.keys():
            self.means[name] = max(self.means[name], alone.means[name], key=lambda m: m.count)


def _by_row(name: str, value: Any, rows: int) -> list[float]:
    """Empty for a single number."""
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        return []
    listed = value if isinstance(value, list | tuple) else value.reshape(-1).tolist()
    if len(listed) not in (1, rows):
        raise PlanError(f"testing_step must give {name!r} as one number, or one for each row")
    return [as_number(name, each) for each in listed] if len(listed) == rows else []


@contextmanager
def _watching_for_nan(plan: TrainingPlan) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether the model, or one of its layers with weights, gave a NaN or +inf."""
    peaks: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> None:
        if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel():
            with suppress(RuntimeError):  # as for nested tensors
                peaks.append(tensor.max())

    def hook(module: Any, inputs: Any, outputs: Any) -> None:
        for each in outputs if isinstance(outputs, tuple | list) else [outputs]:
            if isinstance(each, torch.Tensor):
                note(each)

    def diverged() -> bool:
        weights = plan.model.parameters()
        return not all(each < math.inf for each in peaks) or any(w.isnan().any() for w in weights)

    with ExitStack() as hooks:
        for layer in plan.model.modules():
            has_weights = next(layer.parameters(recurse=False), None) is not None
            if (has_weights or layer is plan.model) and not isinstance(
                layer, torch.jit.ScriptModule
            ):
                hooks.enter_context(layer.register_forward_hook(hook))
        yield diverged
