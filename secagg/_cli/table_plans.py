"""Training plans for `secagg train`: the built-in one, or a class from the user's file."""

import os
import runpy
import sys
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import TensorDataset

from .._base.errors import UsageError
from .._base.files import read_file
from ..training import TrainingPlan

_HIDDEN_UNITS = 32
_PLAN_MODULE = "secagg_plan"


class SiteRows(TensorDataset):
    """A site's training rows as (features, class number); `held_out` has the others."""

    def __init__(self, features: NDArray[Any], labels: NDArray[Any], train: NDArray[Any]) -> None:
        x, y = torch.tensor(features, dtype=torch.float32), torch.tensor(labels)
        mask = torch.tensor(train)
        super().__init__(x[mask], y[mask])
        self.held_out = TensorDataset(x[~mask], y[~mask])


class _SiteData(TrainingPlan):
    def training_data(self, data: SiteRows) -> TensorDataset:
        return data

    def validation_data(self, data: SiteRows) -> TensorDataset:
        return data.held_out


class _TableModel(nn.Module):
    """Logistic regression, plus one hidden layer for what a line cannot separate."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, classes)
        self.hidden = nn.Linear(features, _HIDDEN_UNITS)
        self.output = nn.Linear(_HIDDEN_UNITS, classes, bias=False)

    def forward(self, rows: torch.Tensor) -> Any:
        return self.linear(rows) + self.output(self.hidden(rows).relu())


class TablePlan(_SiteData):
    def init_model(self) -> nn.Module:
        return _TableModel(self.model_args["features"], self.model_args["classes"])

    def init_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def training_step(self, batch: Any) -> torch.Tensor:
        features, labels = batch
        return nn.functional.cross_entropy(self.model(features), labels)


def load_plan(place: str) -> tuple[type[TrainingPlan], bytes]:
    """Run FILE or FILE:CLASS, and return its plan, with default data hooks, and its source."""
    path, _, name = place.rpartition(":")
    if os.path.exists(place) or not (path and name.isidentifier()):
        path, name = place, ""
    source = read_file(path)
    sys.path.append(os.path.dirname(os.path.abspath(path)))  # for the modules beside it
    try:
        defined = runpy.run_path(path, run_name=_PLAN_MODULE)
    except Exception as error:
        raise UsageError(f"cannot run {path}: {type(error).__name__}: {error}") from error
    plans = {
        key: value
        for key, value in defined.items()
        if isinstance(value, type) and issubclass(value, TrainingPlan)
        if (key == name if name else value.__module__ == _PLAN_MODULE)
    }
    if not plans:
        raise UsageError(f"{path} defines no subclass of TrainingPlan{name and ' named ' + name}")
    if len(plans) > 1:
        raise UsageError(f"{path} defines {', '.join(plans)}; choose one with {path}:CLASS")
    (plan,) = plans.values()
    return type(plan.__name__, (plan, _SiteData), {}), source
