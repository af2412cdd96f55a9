"""The built-in training plan for tables, and the rows that a site gives to any plan."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import TensorDataset

from ..._tables.columns import Booleans, Floats
from ..._tables.preprocessing import Preprocessing
from ...training import TrainingPlan

_HIDDEN_UNITS = 32


class SiteRows(TensorDataset):
    """A site's training rows as (features, label); `held_out` has the others."""

    def __init__(self, features: Floats, labels: NDArray[Any], is_training: Booleans) -> None:
        x, y = torch.tensor(features, dtype=torch.float32), torch.tensor(labels)
        if y.is_floating_point():
            y = y.float()[:, None]  # shaped as the model's one output
        chosen = torch.tensor(is_training)
        super().__init__(x[chosen], y[chosen])
        self.held_out = TensorDataset(x[~chosen], y[~chosen])


def site_rows(
    features: Floats, labels: NDArray[Any], is_training: Booleans, preprocessing: Preprocessing
) -> SiteRows:
    """From features as `feature_matrix` gives them, and labels that are classes or numbers."""
    if not preprocessing.classes:
        labels = (labels - preprocessing.label_mean) / preprocessing.label_scale
    return SiteRows(preprocessing.standardised(features), labels, is_training)


class SiteRowsPlan(TrainingPlan):
    """The data hooks of a plan whose sites each hold `SiteRows`."""

    def training_data(self, data: SiteRows) -> TensorDataset:
        return data

    def validation_data(self, data: SiteRows) -> TensorDataset:
        return data.held_out


def _layer(inputs: int, outputs: int, *, bias: bool = True) -> nn.Module:
    """A linear layer with torch's usual draws, rounded in the same way on every machine.

    `uniform_` fuses its multiplication and addition on some systems and not on others. A weight
    near zero then differs by thousands of units in its last place, and sites refuse the model.
    """
    layer: nn.Module = nn.utils.skip_init(nn.Linear, inputs, outputs, bias=bias)  # type: ignore[no-untyped-call]
    for each in layer.parameters():
        each.data = (2 * torch.rand_like(each) - 1) * (1 / math.sqrt(inputs))
    return layer


class _TableModel(nn.Module):
    """Logistic regression, plus one hidden layer for what a line cannot separate."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.linear = _layer(features, classes)
        self.hidden = _layer(features, _HIDDEN_UNITS)
        self.output = _layer(_HIDDEN_UNITS, classes, bias=False)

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


class TablePlan(SiteRowsPlan):
    """With one class, the label is a number. Stored checkpoints hold this class's name."""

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


def with_table_rows(plan: type[TrainingPlan]) -> type[TrainingPlan]:
    """A user's plan, with default data hooks."""
    return type(plan.__name__, (plan, SiteRowsPlan), {})


def table_model_args(features: int, classes: int, is_private: bool) -> dict[str, Any]:
    """Without classes the label is a number, and the model has one output."""
    model_args = {"features": features, "classes": classes or 1}
    if is_private:
        model_args["private"] = True
    return model_args


def model_args_for(preprocessing: Preprocessing) -> dict[str, Any]:
    features, classes = len(preprocessing.mean), len(preprocessing.classes)
    own = preprocessing.model_args or {}
    return own | table_model_args(features, classes, preprocessing.private)


def unscored(plan: type[TrainingPlan]) -> type[TrainingPlan]:
    """The plan without held-out rows: an experiment's scores carry no noise."""

    def validation_data(self: TrainingPlan, data: SiteRows) -> TensorDataset:
        return TensorDataset(*(each[:0] for each in data.tensors))

    return type(plan.__name__, (plan,), {"validation_data": validation_data})


def takes_table_rows(plan: TrainingPlan) -> bool:
    """Whether the shared model is all of it, and is scored on the features as we make them."""
    has_own_rows = type(plan).validation_data is not SiteRowsPlan.validation_data
    return not (has_own_rows or plan.local or plan.persistent)
