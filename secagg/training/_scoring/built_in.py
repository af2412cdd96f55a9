"""Going through a node's held-out rows for the built-in metrics."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from .._failures import PlanError
from .._plans.data import map_tensors
from .._plans.plan import TrainingPlan, call_hook, has_hook
from .batches import Clues, Labelled, Shape, read_classes, regression_errors, unsqueezed
from .figures import Figure, class_figure, regression_figure
from .images import score_classes, score_regions
from .outputs import Outputs, with_an_axis
from .scores import Mean, built_in_metric


class BuiltInMetrics:
    """Call `add` for each batch, and then `figures`."""

    def __init__(self, plan: TrainingPlan, names: Sequence[str]) -> None:
        self._plan = plan
        self._metrics = {name: built_in_metric(name) for name in names}
        metrics = self._metrics.values()
        self._needs_errors = any(each.is_regression for each in metrics)
        self._needs_labels = any(not (each.is_regression or each.is_by_case) for each in metrics)
        self._needs_masks = any(each.is_by_case and not each.regions for each in metrics)
        self.outputs = Outputs(plan, has_classes=not all(each.is_regression for each in metrics))
        self.rows = 0
        self._kernel_axes = _kernel_axes(plan.model)
        self._cases = {name: Mean() for name, each in self._metrics.items() if each.is_by_case}
        self._errors: list[NDArray[Any]] = []
        self._labelled: list[Labelled] = []
        self._has_diverged = False
        self._knows_class_axis = False

    def add(self, batch: Any, rows: int) -> None:
        self.rows += rows
        inputs, target = self._inputs_and_target(batch)
        target = with_an_axis(target.cpu().double())
        output = unsqueezed(self.outputs.of(inputs, target), target)
        if not output.isfinite().all():
            self._has_diverged = True
            return
        if self._needs_errors:
            self._errors.append(regression_errors(output, target))
        if self._needs_labels or self._needs_masks:
            self._add_classes(output, target, Clues(_shapes_in(inputs), self._kernel_axes))
        for name, mean in self._cases.items():
            if (metric := self._metrics[name]).regions:
                mean.add(score_regions(metric, output, target, self.outputs.are_probabilities))

    def figures(self) -> dict[str, Figure]:
        if self._has_diverged or not self.rows:
            return dict.fromkeys(self._metrics, Figure((math.nan, self.rows)))
        labelled = self._all_labelled() if self._needs_labels else None
        figures = {}
        for name, metric in self._metrics.items():
            if metric.is_by_case:
                figures[name] = Figure(self._cases[name].score)
            elif metric.is_regression:
                figures[name] = regression_figure(metric, np.concatenate(self._errors), self.rows)
            elif labelled is not None:
                figures[name] = class_figure(metric, labelled, self.rows)
        return figures

    def _add_classes(self, output: torch.Tensor, target: torch.Tensor, clues: Clues) -> None:
        is_single = output.numel() == target.numel()
        if self._needs_labels and is_single and output.ndim == 2 and output.shape[1] > 1:
            raise PlanError(
                "built-in metrics take class numbers, not one-hot or multiple labels; have "
                "batch_target give the argmax, or write testing_step"
            )
        labelled, image = read_classes(output, target, self.outputs.are_probabilities, clues)
        if is_single or output.ndim != 3 or output.shape[1] != output.shape[2]:
            self._knows_class_axis = True
        if self._needs_labels:
            self._labelled.append(labelled.without_ignored())
        for name, mean in self._cases.items():
            if not (metric := self._metrics[name]).regions:
                mean.add(score_classes(metric, labelled, image))

    def _all_labelled(self) -> Labelled:
        if not self._knows_class_axis:
            raise PlanError(
                "the rows have as many labels as there are classes, so either axis of the outputs "
                "may hold the classes; have predict give one line of scores for each label"
            )
        if len({each.scores.shape[1] for each in self._labelled}) > 1:
            raise PlanError("the batches' outputs differ in their number of classes, on axis 1")
        return Labelled(
            np.concatenate([each.scores for each in self._labelled]),
            np.concatenate([each.labels for each in self._labelled]),
            self.outputs.are_probabilities,
        )

    def _inputs_and_target(self, batch: Any) -> tuple[Any, torch.Tensor]:
        if has_hook(self._plan, "batch_target"):
            return batch, call_hook(self._plan, "batch_target", batch)
        if not (isinstance(batch, tuple | list) and len(batch) == 2 and torch.is_tensor(batch[1])):
            raise PlanError(
                "built-in metrics need (inputs, target) batches; for others write batch_target, "
                "or testing_step"
            )
        return batch[0], batch[1]


def _kernel_axes(model: nn.Module) -> int:
    kinds = nn.Conv1d, nn.Conv2d, nn.Conv3d
    axes = [len(layer.kernel_size) for layer in model.modules() if isinstance(layer, kinds)]
    return max(axes, default=0)


def _shapes_in(inputs: Any) -> list[Shape]:
    shapes = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_nested:
            shapes.append(tuple(tensor.shape))
        return tensor

    map_tensors(inputs, note)
    return shapes
