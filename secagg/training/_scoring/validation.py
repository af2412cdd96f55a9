"""Running a model on held-out or new rows, and scoring it with built-in metrics or the plan's."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from ..._base.errors import UsageError
from .._failures import AbortError, PlanError
from .._fitting.loop import Runner
from .._plans.data import DEFAULT_BATCH_SIZE, is_plain, make_loader, map_tensors, to_device
from .._plans.plan import TrainingPlan, call_hook, has_hook
from .._streaming.stream import as_number
from .scores import Score, built_in_metric, score_cases, score_rows

log = logging.getLogger("secagg.training")

SQUASHING = ("sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax")
REMEMBERED = 64  # of their results: all of a large model's would fill the memory


@torch.no_grad()
def evaluate(
    plan: TrainingPlan,
    loader: DataLoader[Any],
    names: Sequence[str],
    runner: Runner,
    *,
    must_score: bool = False,
) -> tuple[dict[str, Score], int]:
    """The plan's own metrics and the named built-in ones, and the number of rows that were read.

    Each comes with the count of rows on which it is defined. It is NaN if the model has diverged.
    With `must_score`, one of the plan's own that is named, and NaN on every row, is an error. A
    model can be made to cause that, so it must not pass for a metric that is merely undefined.
    """
    plan.model.eval()
    own, built_in, rows = _OwnMetrics(plan), None, 0
    for batch, count in runner.batches(loader):
        own.add(batch, count)
        if built_in is None:  # The first batch shows which names are the plan's own.
            built_in = _BuiltInMetrics(plan, [name for name in names if name not in own.means])
        built_in.add(batch)
        rows += count
    if own.lost and is_plain(loader):
        own.recover(loader, runner)
    empty = [name for name in names if name in own.means and not own.means[name].count]
    if must_score and empty:
        raise PlanError(f"testing_step gives NaN for {empty[0]!r} on every held-out row")
    scores = {name: mean.score for name, mean in own.means.items()}
    scores.update(built_in.scores(rows) if built_in else {})
    for name, (_, count) in scores.items():
        if not count:
            log.warning("%s is undefined on all of this node's held-out rows", name)
    # A precision with nothing found is 0 with a weight of 0, and is still reported.
    reported = {
        name: (value, count) for name, (value, count) in scores.items() if count or value == 0
    }
    return reported, rows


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
        outputs.append(_with_an_axis(output.cpu()))
    if not outputs:
        raise UsageError("inputs has no rows")
    return _joined(outputs)


@dataclass
class _Mean:
    total: float = 0.0
    count: int = 0

    def add(self, values: Sequence[float], weight: int = 1) -> None:
        self.total += sum(values) * weight
        self.count += len(values) * weight

    @property
    def score(self) -> Score:
        return self.total / self.count if self.count else math.nan, self.count


class _OwnMetrics:
    """What `testing_step` returns. `lost` names those that were NaN for several rows at once."""

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan = plan
        self.means: dict[str, _Mean] = {}
        self.lost: set[str] = set()
        self._has_started = False

    def add(self, batch: Any, rows: int) -> None:
        if not has_hook(self._plan, "testing_step"):
            return
        with _watching_for_nan(self._plan) as outputs_were_nan:
            returned = call_hook(self._plan, "testing_step", batch)
        if self._has_started and returned.keys() != self.means.keys():
            raise PlanError("testing_step must return the same metrics for every batch")
        self._has_started = True
        for name, value in returned.items():
            by_row = _by_row(name, value, rows)
            values = by_row or [as_number(name, value)]
            # A model that has diverged must not be scored on the rows that are left.
            is_loss = not by_row and name.endswith("loss")
            if any(map(math.isnan, values)) and not (is_loss or outputs_were_nan()):
                values = [each for each in values if not math.isnan(each)]
                if not by_row and rows > 1:
                    self.lost.add(name)
            self.means.setdefault(name, _Mean()).add(values, 1 if by_row else rows)

    def recover(self, loader: DataLoader[Any], runner: Runner) -> None:
        """One undefined row makes its batch's mean NaN, so go through the rows one by one."""
        alone = _OwnMetrics(self._plan)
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


class _BuiltInMetrics:
    def __init__(self, plan: TrainingPlan, names: Sequence[str]) -> None:
        self._plan = plan
        metrics = {name: built_in_metric(name) for name in names}
        self._whole = {name: each for name, each in metrics.items() if not each.is_by_case}
        self._by_case = {name: (each, _Mean()) for name, each in metrics.items() if each.is_by_case}
        self._outputs: list[torch.Tensor] = []
        self._targets: list[torch.Tensor] = []
        self._probabilities = {"probabilities": True, "logits": False}.get(plan.output_kind or "")
        self._has_classes = not all(each.is_regression for each in metrics.values())
        self._guess_matters = False

    def add(self, batch: Any) -> None:
        if not self._whole and not self._by_case:
            return
        inputs, target = self._inputs_and_target(batch)
        with ExitStack() as stack:
            if self._probabilities is None:
                squashed = stack.enter_context(_Squashed())
            output = call_hook(self._plan, "predict", inputs)
        output, target = (_with_an_axis(each.cpu().double()) for each in (output, target))
        is_single = output.numel() == target.numel()
        if self._probabilities is None:
            self._probabilities = squashed.cover(output) if is_single else _sums_to_one(output)
            self._guess_matters = self._has_classes and (is_single or self._probabilities)
        # Only a value outside [0, 1] settles it.
        if not ((output >= 0) & (output <= 1)).all():
            self._guess_matters = False
        for metric, mean in self._by_case.values():
            mean.add(score_cases(metric, output, target, self._probabilities))
        if self._whole:
            self._outputs.append(output)
            self._targets.append(target)

    def scores(self, rows: int) -> dict[str, Score]:
        if self._guess_matters:
            log.warning(
                'guessed that %s.predict gives %s; say so with output_kind = "probabilities" or '
                '"logits"',
                type(self._plan).__name__,
                "probabilities" if self._probabilities else "logits, though all lie in [0, 1]",
            )
        scores = {name: mean.score for name, (_, mean) in self._by_case.items()}
        if self._whole:
            output, target = _joined(self._outputs), _joined(self._targets)
            for name, metric in self._whole.items():
                if score := score_rows(metric, output, target, rows, bool(self._probabilities)):
                    scores[name] = score
        return scores

    def _inputs_and_target(self, batch: Any) -> tuple[Any, torch.Tensor]:
        if has_hook(self._plan, "batch_target"):
            return batch, call_hook(self._plan, "batch_target", batch)
        if not (isinstance(batch, tuple | list) and len(batch) == 2 and torch.is_tensor(batch[1])):
            raise PlanError(
                "built-in metrics need (inputs, target) batches; for others write batch_target, "
                "or testing_step"
            )
        return batch[0], batch[1]


class _Squashed(TorchFunctionMode):
    """Remembers the results of sigmoids and softmaxes.

    The range cannot tell a probability from a logit: a few logits may well lie in [0, 1].
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: deque[torch.Tensor] = deque(maxlen=REMEMBERED)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in SQUASHING:
            self._results.append(result)
        return result

    def cover(self, output: torch.Tensor) -> bool:
        if not ((output >= 0) & (output <= 1)).all():
            return False
        latest_first = reversed(self._results)
        return any(torch.isin(output, each.cpu().double()).all() for each in latest_first)


def _sums_to_one(output: torch.Tensor) -> bool:
    return output.ndim > 1 and bool(output.min() >= 0 and (output.sum(1) - 1).abs().max() <= 1e-2)


def _with_an_axis(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim else tensor[None]


def _joined(batches: list[torch.Tensor]) -> torch.Tensor:
    """A last batch of one row may have been squeezed."""
    axes = max(each.ndim for each in batches)
    try:
        return torch.cat([each if each.ndim == axes else each[None] for each in batches])
    except RuntimeError:
        raise PlanError(
            "the outputs or targets of the batches differ in shape; have predict flatten or pad "
            "them, or write testing_step"
        ) from None
