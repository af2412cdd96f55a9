"""Training plans for `secagg train`: the built-in one, or a class from the user's file."""

import os
import runpy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import TensorDataset

from .._base.errors import UsageError
from .._base.files import read_file
from .._tables.columns import Floats
from .._tables.recipe import Recipe
from ..training import TrainingPlan
from ..training._api import call_hook

_HIDDEN_UNITS = 32
_PLAN_MODULE = "secagg_plan"
_BATCH_ROWS = 4096
_MADE_UP_ROWS = 256


class SiteRows(TensorDataset):
    """A site's training rows as (features, label); `held_out` has the others."""

    def __init__(self, features: NDArray[Any], labels: NDArray[Any], train: NDArray[Any]) -> None:
        x, y = torch.tensor(features, dtype=torch.float32), torch.tensor(labels)
        if y.is_floating_point():
            y = y.float()[:, None]  # shaped as the model's one output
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


class _LinearModel(nn.Module):
    """Under differential privacy every weight gets noise, and a hidden layer's cost too much."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, classes)
        for each in self.parameters():
            nn.init.zeros_(each)

    def forward(self, rows: torch.Tensor) -> Any:
        return self.linear(rows)


class TablePlan(_SiteData):
    """With one class, the label is a number."""

    output_kind = "logits"

    def init_model(self) -> nn.Module:
        kind = _LinearModel if self.model_args.get("private") else _TableModel
        return kind(self.model_args["features"], self.model_args["classes"])

    def init_optimizer(self) -> torch.optim.Optimizer:
        is_number = self.model_args["classes"] == 1
        if self.model_args.get("private"):  # few steps, and each is clipped
            rate = 0.3 if is_number else 1.0
        else:  # squared errors curve by as much as there are features
            rate = min(0.05, 1 / self.model_args["features"]) if is_number else 0.1
        return torch.optim.SGD(self.model.parameters(), lr=rate)

    def training_step(self, batch: Any) -> torch.Tensor:
        features, labels = batch
        if self.model_args["classes"] == 1:  # squared, but for errors that could blow a step up
            return nn.functional.huber_loss(self.model(features), labels, delta=3)
        return nn.functional.cross_entropy(self.model(features), labels)


def model_args(recipe: Recipe) -> dict[str, Any]:
    private = {"private": True} if recipe.private else {}
    return {"features": len(recipe.mean), "classes": recipe.outputs, **private}


def unscored(plan: type[TrainingPlan]) -> type[TrainingPlan]:
    """The plan without held-out rows: an experiment's scores carry no noise."""

    def validation_data(self: TrainingPlan, data: SiteRows) -> TensorDataset:
        return TensorDataset(*(each[:0] for each in data.tensors))

    return type(plan.__name__, (plan,), {"validation_data": validation_data})


def takes_table_rows(plan: TrainingPlan) -> bool:
    """Whether the shared model is all of it, and is scored on the features as we make them."""
    has_own_rows = type(plan).validation_data is not _SiteData.validation_data
    return not (has_own_rows or plan.local or plan.persistent)


class Predictor:
    """Gives each row's log-odds for each class, or its standardised number.

    What kind of outputs a plan gives is found from `made_up` rows, so no real row sways it.
    """

    def __init__(self, plan: TrainingPlan, recipe: Recipe, note: Callable[[str], None]) -> None:
        self._plan, self._classes = plan, len(recipe.classes)
        rows = np.random.default_rng(0).normal(size=(_MADE_UP_ROWS, len(recipe.mean)))
        try:
            outputs = self._outputs(rows)
        except Exception as error:
            raise UsageError(
                f"the plan's predict fails on a batch of features ({type(error).__name__}: {error})"
            ) from error
        self._width = outputs.shape[1]
        if self._width != recipe.outputs and (self._width, self._classes) != (1, 2):
            raise UsageError(f"the plan gives {self._width} outputs, and not {recipe.outputs}")
        self._gives_probabilities = plan.output_kind == "probabilities"
        if self._classes and plan.output_kind is None and outputs.min() >= 0 and outputs.max() <= 1:
            self._gives_probabilities = self._width == 1 or np.allclose(
                outputs.sum(1), 1, atol=0.01
            )
            if self._gives_probabilities:
                note("guessed that the plan gives probabilities; say so with its output_kind")
        self.made_up = self(rows)

    def __call__(self, features: NDArray[Any]) -> Floats:
        if not len(features):
            return np.zeros((0, self._classes or 1))
        outputs = self._outputs(features)
        if not self._classes:
            return outputs
        if self._width == 1:
            other = 1 - outputs if self._gives_probabilities else 0 * outputs
            outputs = np.hstack([other, outputs])
        with np.errstate(all="ignore"):
            logits = np.log(outputs) if self._gives_probabilities else outputs
            weights = np.exp(logits - logits.max(1, keepdims=True))
            # Summed without the class itself: a subtraction would lose what is left of the rest.
            return np.asarray(np.log(weights / (weights @ (1 - np.eye(self._classes)))))

    @torch.no_grad()
    def _outputs(self, features: NDArray[Any]) -> Floats:
        self._plan.model.eval()
        batches = torch.split(torch.tensor(features, dtype=torch.float32), _BATCH_ROWS)
        outputs = [
            call_hook(self._plan, "predict", rows).reshape(len(rows), -1) for rows in batches
        ]
        return torch.cat(outputs).double().numpy()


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
