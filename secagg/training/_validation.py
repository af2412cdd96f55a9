"""Scoring a model on held-out rows, with scikit-learn's metrics or the plan's own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from ._data import batch_rows
from ._failures import PlanError
from ._loop import Runner
from ._metrics import as_number
from ._plan import TrainingPlan, call_hook, has_hook

REGRESSION_METRICS = {"mse": "mean_squared_error", "mae": "mean_absolute_error"}
BUILT_IN_METRICS = ("accuracy", "precision", "recall", "f1", "roc_auc", *REGRESSION_METRICS)
SQUASHING = ("sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax")


class _Probabilities(TorchFunctionMode):
    """Remembers the last result of a sigmoid or softmax.

    The range cannot tell a probability from a logit: a few logits may well lie in [0, 1].
    """

    last: torch.Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in SQUASHING:
            self.last = result
        return result

    def cover(self, output: torch.Tensor) -> bool:
        if self.last is None or not ((output >= 0) & (output <= 1)).all():
            return False
        return bool(torch.isin(output.double(), self.last.cpu().double()).all())


@torch.no_grad()
def validate(
    plan: TrainingPlan, loader: DataLoader[Any], names: Sequence[str], runner: Runner
) -> tuple[dict[str, float], int]:
    """The plan's own metrics and the named built-in ones, and the number of rows behind them."""
    plan.model.eval()
    sums: dict[str, float] = {}
    outputs: list[torch.Tensor] = []
    targets, rows = [], 0
    cut = 0.0  # Above it, a single output stands for class 1.
    for batch in runner.batches(loader):
        own = call_hook(plan, "testing_step", batch) if has_hook(plan, "testing_step") else {}
        if rows and own.keys() != sums.keys():
            raise PlanError("testing_step must return the same metrics for every batch")
        count = batch_rows(batch)
        rows += count
        for name, value in own.items():
            sums[name] = sums.get(name, 0.0) + as_number(name, value) * count
        if built_in := [name for name in names if name not in sums]:
            inputs, target = _inputs_and_target(batch, built_in)
            if outputs:
                outputs.append(call_hook(plan, "predict", inputs).cpu())
            else:
                with _Probabilities() as probabilities:
                    outputs.append(call_hook(plan, "predict", inputs).cpu())
                single = outputs[0].numel() == target.numel()
                cut = 0.5 if single and probabilities.cover(outputs[0]) else 0.0
            targets.append(target.cpu())
    scores = {name: total / rows for name, total in sums.items()}
    if outputs:
        output, target = torch.cat(outputs).double(), torch.cat(targets).double()
        for name in (name for name in names if name not in sums):
            if (score := _score(name, output, target, cut)) is not None:
                scores[name] = score
    return scores, rows


def _inputs_and_target(batch: Any, names: Sequence[str]) -> tuple[Any, torch.Tensor]:
    if unknown := [name for name in names if name not in BUILT_IN_METRICS]:
        raise PlanError(
            f"metric {unknown[0]!r} is neither returned by testing_step nor one of "
            + ", ".join(BUILT_IN_METRICS)
        )
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and torch.is_tensor(batch[1])):
        raise PlanError("built-in metrics need (inputs, target) batches; else write testing_step")
    return batch[0], batch[1]


def _score(name: str, output: torch.Tensor, target: torch.Tensor, cut: float) -> float | None:
    """None where the rows cannot tell, as with ROC AUC on one class."""
    from sklearn import metrics  # A second to import, which a plan with its own metrics is spared.

    if not output.isfinite().all():
        return math.nan
    if name in REGRESSION_METRICS:
        if output.numel() != target.numel():
            raise PlanError(f"{name} needs one output for each target value")
        return float(getattr(metrics, REGRESSION_METRICS[name])(target.ravel(), output.ravel()))
    scores, labels = _class_scores(output, target, cut)
    binary = scores.shape[1] == 2
    if name == "roc_auc":
        present = np.unique(labels)
        if len(present) < 2:
            return None
        classes = [1] if binary else present
        return float(np.mean([metrics.roc_auc_score(labels == c, scores[:, c]) for c in classes]))
    options = {"average": "binary" if binary else "macro", "zero_division": 0}
    function = getattr(metrics, f"{name}_score")
    return float(function(labels, scores.argmax(1), **({} if name == "accuracy" else options)))


def _class_scores(
    output: torch.Tensor, target: torch.Tensor, cut: float
) -> tuple[NDArray[Any], NDArray[Any]]:
    """One row per label and one column per class, comparable from row to row."""
    if output.numel() == target.numel():
        if output.ndim == 2 and output.shape[1] > 1:
            raise PlanError("built-in metrics take class numbers, not one-hot or multiple labels")
        margin = output.reshape(-1, 1) - cut
        scores = torch.cat([-margin, margin], dim=1)
    elif output.ndim > 1 and output.numel() == target.numel() * output.shape[1]:
        scores = output.movedim(1, -1).reshape(target.numel(), -1)
        if scores.min() < 0 or (scores.sum(1) - 1).abs().max() > 1e-2:
            scores = scores.log_softmax(1)
    else:
        raise PlanError("the outputs do not fit the targets; give one output per class on axis 1")
    labels = target.ravel()
    if not ((labels == labels.round()) & (labels >= 0) & (labels < scores.shape[1])).all():
        raise PlanError(
            f"the targets must be class numbers from 0 to {scores.shape[1] - 1}; "
            'for regression set metrics=["mse"]'
        )
    return scores.numpy(), labels.long().numpy()
