"""The built-in metrics: their names, arguments and directions, and how outputs become a score."""

import ast
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..._base.checks import real, whole
from ..._base.errors import UsageError
from .._failures import PlanError
from .._plans.plan import TrainingPlan

Score = tuple[float, int]  # a value, and its weight in the pooled figure
AVERAGES = ("binary", "macro", "micro", "weighted")
MAX_LABEL = 2**31
_LIKELY_AN_ERROR = re.compile(
    r"loss|error|distance|hausdorff|perplexity|deviance|entropy|brier"
    r"|(?<![a-z])(err|dist|hd|assd|r?msl?e|mae|s?mape|nll|ppl|[wce]er|ece|fid)(?![a-z])"
)


class _MetricTraits(NamedTuple):
    higher_is_better: bool
    arguments: tuple[str, ...] = ()


_BUILT_IN = {
    "accuracy": _MetricTraits(True, ("threshold",)),
    "precision": _MetricTraits(True, ("threshold", "label", "average")),
    "recall": _MetricTraits(True, ("threshold", "label", "average")),
    "f1": _MetricTraits(True, ("threshold", "label", "average")),
    "roc_auc": _MetricTraits(True, ("label",)),
    "mse": _MetricTraits(False),
    "mae": _MetricTraits(False),
    "dice": _MetricTraits(True, ("threshold", "label")),
    "hausdorff95": _MetricTraits(False, ("threshold", "label", "spacing")),
}
_REGRESSION = {"mse": "mean_squared_error", "mae": "mean_absolute_error"}


@dataclass(frozen=True)
class Metric:
    """A built-in metric with its arguments. Several labels stand for their union."""

    kind: str
    threshold: float = 0.5
    label: tuple[int, ...] | None = None
    average: str | None = None
    spacing: tuple[float, ...] | None = None

    @property
    def is_by_case(self) -> bool:
        """Whether each row is an image with a score of its own."""
        return self.kind in ("dice", "hausdorff95")

    @property
    def is_regression(self) -> bool:
        return self.kind in _REGRESSION


def metric_direction(plan: TrainingPlan | type[TrainingPlan], name: str) -> tuple[bool, bool]:
    """Whether higher is better, and whether that had to be guessed from the name."""
    if name in plan.higher_is_better:
        return plan.higher_is_better[name], False
    if kind := _BUILT_IN.get(name.partition("(")[0]):
        return kind.higher_is_better, False
    return not _LIKELY_AN_ERROR.search(name.lower()), True


def built_in_metric(name: str) -> Metric:
    """Read a name such as `f1(average='weighted')`. Its arguments are parsed, and never run."""
    kind = name.partition("(")[0]
    if kind not in _BUILT_IN:
        raise PlanError(
            f"metric {name!r} is neither returned by testing_step nor one of {', '.join(_BUILT_IN)}"
        )
    if name == kind:
        return Metric(kind)
    allowed = _BUILT_IN[kind].arguments
    try:
        call = ast.parse(name, mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
            raise ValueError
        given = {str(each.arg): _literal(each.value) for each in call.keywords}
        if not given.keys() <= set(allowed):
            raise ValueError
        if {"label", "average"} <= given.keys():
            raise UsageError("give label or average, not both")
        return Metric(kind, **{key: _ARGUMENTS[key](value) for key, value in given.items()})
    except UsageError as error:
        raise PlanError(f"in the metric {name!r}, {error}") from None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        takes = ", ".join(f"{each}=" for each in allowed) or "no argument"
        raise PlanError(f"cannot read the metric {name!r}; {kind} takes {takes}") from None


def _literal(node: ast.expr) -> Any:
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) and value else [value]


def _average(value: Any) -> Any:
    if value not in AVERAGES:
        raise UsageError(f"average must be one of {', '.join(AVERAGES)}")
    return value


_ARGUMENTS: dict[str, Callable[[Any], Any]] = {
    "threshold": lambda value: real("threshold", value, 0, 1 - 1e-15, above=True),
    "label": lambda value: tuple(whole("label", each, 0, MAX_LABEL) for each in _several(value)),
    "spacing": lambda value: tuple(real("spacing", each, above=True) for each in _several(value)),
    "average": _average,
}


def score_rows(
    metric: Metric, output: torch.Tensor, target: torch.Tensor, rows: int, probabilities: bool
) -> Score | None:
    """A node's score over all its rows. None where they cannot tell, as ROC AUC on one class."""
    from sklearn import metrics  # A second to import, which a plan with its own metrics is spared.

    if not output.isfinite().all():
        return math.nan, rows
    if metric.is_regression:
        if output.numel() != target.numel():
            raise PlanError(f"{metric.kind} needs one output for each target value")
        known = ~target.ravel().isnan()
        if not known.any():
            return None
        function = getattr(metrics, _REGRESSION[metric.kind])
        value = float(function(target.ravel()[known], output.ravel()[known]))
        return value, math.ceil(rows * int(known.sum()) / len(known))
    if output.numel() == target.numel() and output.ndim == 2 and output.shape[1] > 1:
        raise PlanError("built-in metrics take class numbers, not one-hot or multiple labels")
    scores, labels = _class_scores(metric, output, target, probabilities)
    if metric.kind == "roc_auc":
        return _roc_auc(metric, scores, labels, rows, probabilities)
    guesses = _guesses(metric, scores, probabilities)
    if metric.kind == "accuracy":
        return float(metrics.accuracy_score(labels, guesses)), rows
    function = getattr(metrics, f"{metric.kind}_score")
    average = metric.average or ("binary" if metric.label or scores.shape[1] == 2 else "macro")
    if average != "binary":
        return float(function(labels, guesses, average=average, zero_division=0)), rows
    if scores.shape[1] > 2 and not metric.label:
        raise PlanError("average='binary' needs two classes; name one of them with label=")
    true, found = (np.isin(each, metric.label or (1,)) for each in (labels, guesses))
    # Weighted by its own denominator, the mean over the nodes is the figure of all their rows.
    weights = {"precision": found.sum(), "recall": true.sum(), "f1": found.sum() + true.sum()}
    return float(function(true, found, zero_division=0)), int(weights[metric.kind])


def score_cases(
    metric: Metric, output: torch.Tensor, target: torch.Tensor, probabilities: bool
) -> list[float]:
    """Each image's mean over the labels, for the images in which some label is true or found."""
    if not output.isfinite().all():
        return [math.nan] * len(target)
    shape = target.shape[2:] if target.ndim == output.ndim > 2 else target.shape[1:]
    if output.shape == target.shape and output.ndim > 2 and output.shape[1] > 1:
        shape = target.shape[1:]  # one output for each pixel, without a channel axis
    scores, labels = _class_scores(metric, output, target, probabilities)
    guesses = _guesses(metric, scores, probabilities)
    regions = [metric.label] if metric.label else [(each,) for each in range(1, scores.shape[1])]
    measure = _dice if metric.kind == "dice" else _hausdorff95
    cases = []
    for true, found in zip(labels.reshape(-1, *shape), guesses.reshape(-1, *shape), strict=True):
        masks = ((np.isin(true, region), np.isin(found, region)) for region in regions)
        if values := [measure(metric, a, b) for a, b in masks if a.any() or b.any()]:
            cases.append(float(np.mean(values)))
    return cases


def _dice(metric: Metric, true: NDArray[Any], found: NDArray[Any]) -> float:
    from scipy.spatial import distance

    return 1 - float(distance.dice(true.ravel(), found.ravel()))


def _hausdorff95(metric: Metric, true: NDArray[Any], found: NDArray[Any]) -> float:
    """The larger 95th percentile of the distances from one surface to the other."""
    from scipy import ndimage

    spacing = metric.spacing or (1.0,)
    if len(spacing) not in (1, true.ndim) or not true.ndim:
        raise PlanError("hausdorff95 needs images, and one spacing for each of their axes")
    steps = np.broadcast_to(spacing, true.ndim)
    if not (true.any() and found.any()):  # Skipping it would reward a model that finds nothing.
        return float(np.linalg.norm(steps * true.shape))
    (box,) = ndimage.find_objects((true | found).astype(np.int8))
    one, other = (mask[box] & ~ndimage.binary_erosion(mask[box]) for mask in (true, found))
    return max(
        float(np.percentile(ndimage.distance_transform_edt(~to, sampling=steps)[start], 95))
        for start, to in ((one, other), (other, one))
    )


def _roc_auc(
    metric: Metric, scores: NDArray[Any], labels: NDArray[Any], rows: int, probabilities: bool
) -> Score | None:
    from sklearn.metrics import roc_auc_score

    if not probabilities:
        scores = _log_probabilities(scores)
    if metric.label:
        regions = [metric.label]
    elif scores.shape[1] == 2:
        regions = [(1,)]
    else:
        regions = [(int(each),) for each in np.unique(labels)]
    values = []
    for region in regions:
        true, columns = np.isin(labels, region), scores[:, list(region)]
        if true.any() and not true.all():
            joined = columns.sum(1) if probabilities else np.logaddexp.reduce(columns, axis=1)
            values.append(roc_auc_score(true, joined))
    return (float(np.mean(values)), rows) if values else None


def _log_probabilities(logits: NDArray[Any]) -> NDArray[Any]:
    """Or, for two classes, their odds, which keep their order where probabilities round to 1."""
    if logits.shape[1] == 2:
        return np.asarray(logits - logits[:, ::-1])
    return np.asarray(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))


def _guesses(metric: Metric, scores: NDArray[Any], probabilities: bool) -> NDArray[Any]:
    if metric.threshold == 0.5:
        return np.asarray(scores.argmax(1))
    if scores.shape[1] > 2:
        raise PlanError("a metric's threshold needs two classes")
    if probabilities:
        return np.asarray(scores[:, 1] > metric.threshold, int)
    odds = metric.threshold / (1 - metric.threshold)
    return np.asarray(scores[:, 1] - scores[:, 0] > math.log(odds), int)


def _class_scores(
    metric: Metric, output: torch.Tensor, target: torch.Tensor, probabilities: bool
) -> tuple[NDArray[Any], NDArray[Any]]:
    """One row per label and one column per class. A single output stands for class 1."""
    if output.numel() == target.numel():
        single = output.reshape(-1, 1)
        other = 1 - single if probabilities else torch.zeros_like(single)
        scores = torch.cat([other, single], dim=1)
    elif output.ndim > 1 and output.numel() == target.numel() * output.shape[1]:
        scores = output.movedim(1, -1).reshape(target.numel(), -1)
    else:
        raise PlanError("the outputs do not fit the targets; give one output per class on axis 1")
    labels, classes = target.ravel(), scores.shape[1]
    if not ((labels == labels.round()) & (labels >= 0) & (labels < classes)).all():
        raise PlanError(
            f"the targets must be class numbers from 0 to {classes - 1}; "
            'for regression set metrics=["mse"]'
        )
    if max(metric.label or (0,)) >= classes:
        raise PlanError(f"a metric's label must be a class number from 0 to {classes - 1}")
    return scores.numpy(), labels.long().numpy()
