"""The sums from which the server works out a built-in metric for all nodes' rows together.

A mean of the nodes' figures is not that: an AUC and a macro average are not linear in the rows, and
rows may differ in their number of labels. So a node sends sums in place of its figure. They begin
with its rows, a total and that total's weight, and some metrics go on with counts.

| metric                             | what the server learns, of all nodes together              |
| ---------------------------------- | ---------------------------------------------------------- |
| accuracy, mse, mae                 | the figure, and how many labels or values are behind it    |
| precision, recall, f1: two classes | the figure, and its denominator                            |
| the same, averaged over classes    | for each class, how many labels are true, found, and both  |
| pooled_roc_auc                     | for each ranked class, the two histograms of `secagg._auc` |

The size of a metric's sums follows from its name alone, so it tells nothing of the rows.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import _auc
from .._failures import PlanError
from .batches import Labelled
from .scores import POOLED_AUC, Metric, built_in_metric

Sums = NDArray[np.float64]

MOST_CLASSES = 1024  # With more, a node sends its own average.
_HEAD = 3  # the rows, the total and its weight
_BINS = len(_auc.FINE_EDGES) + 1
# Names of figures that are no mean over rows, so that no mean over batches or nodes gives them.
_NEVER_A_MEAN = re.compile(
    r"(?<![a-z])(auc|auroc|auprc|average_precision|balanced_accuracy|c_index|kappa|mcc|macro"
    r"|r2|rmse)(?![a-z])"
)


class Pooled(NamedTuple):
    """It is not exact if it is a mean of several figures, for different nodes' rows."""

    value: float
    is_exact: bool
    most_error: float = 0.0


def sums_size(name: str) -> int:
    """0 for a metric that has no sums."""
    metric = _built_in(name)
    return 0 if metric is None else _size(metric)


def needs_sums(name: str) -> bool:
    """Whether the metric has no meaning as a mean of the nodes' figures."""
    return name.partition("(")[0] == POOLED_AUC


def mean_may_mislead(name: str) -> bool:
    """Whether the mean of the nodes' figures can be far from the figure for all their rows."""
    if (metric := _built_in(name)) is None:
        return bool(_NEVER_A_MEAN.search(name.lower()))
    if metric.kind in ("roc_auc", POOLED_AUC):
        return True
    return metric.may_average_classes and metric.average != "micro"


def denominator(metric: Metric, true: Any, found: Any) -> Any:
    """Of a precision, a recall or an F1, given how many labels are true and how many are found."""
    return {"precision": found, "recall": true, "f1": true + found}[metric.kind]


def mean_sums(metric: Metric, rows: int, mean: float, weight: int) -> Sums | None:
    if not (size := _size(metric)):
        return None
    sums = np.zeros(size)
    sums[:_HEAD] = rows, mean * weight, weight
    return sums


def class_sums(rows: int, labels: NDArray[Any], guesses: NDArray[Any], classes: int) -> Sums | None:
    if classes > MOST_CLASSES:
        return None
    both = labels[labels == guesses]
    counts = [np.bincount(each, minlength=MOST_CLASSES) for each in (labels, guesses, both)]
    return np.concatenate([[rows, 0, 0], *counts], dtype=np.float64)


def auc_sums(metric: Metric, rows: int, batch: Labelled) -> Sums:
    classes = batch.scores.shape[1]
    if not metric.label and classes != metric.classes:
        raise PlanError(
            f"the model has {classes} classes, and the server must know that beforehand; ask for "
            f"'{POOLED_AUC}(classes={classes})', or name one class with label="
        )
    counts = [
        _auc.histograms(batch.log_odds(region), np.isin(batch.labels, region), _auc.FINE_EDGES)
        for region in metric.ranked(classes)
    ]
    return np.concatenate([[rows, 0, 0], np.ravel(counts)], dtype=np.float64)


def pooled_figure(name: str, own: Sums, sums: Sums) -> Pooled | None:
    """From the sums over all nodes, or their means. None if undefined, as an AUC on one class is.

    `own` is from the nodes that have no sums: their figures times their rows, and those rows.
    """
    metric = built_in_metric(name)
    (rows, total, weight), counts = sums[:_HEAD], sums[_HEAD:]
    figures, error = [], 0.0  # each with its rows
    if metric.kind == POOLED_AUC:
        if area := _mean_area(counts.reshape(-1, 2, _BINS)):
            figures.append((area[0], rows))
            error = area[1]
    elif counts.any():
        # A node whose model has just two classes sends a total, and its weight as its rows.
        figures.append((_class_average(metric, *counts.reshape(3, MOST_CLASSES)), rows - weight))
        if weight:
            figures.append((total / weight, weight))
    elif weight:
        figures.append((total / weight, rows))
    if own[1]:
        figures.append((own[0] / own[1], own[1]))
    if not figures:
        return None
    if len(figures) == 1:
        return Pooled(float(figures[0][0]), is_exact=not own[1], most_error=error)
    values, weights = zip(*figures, strict=True)
    return Pooled(float(np.average(values, weights=weights)), is_exact=False)


def _mean_area(histograms: Sums) -> tuple[float, float] | None:
    """The mean AUC of the ranked classes, and the most that the bins can have moved it."""
    areas, errors = [], []
    for others, members in histograms:
        if area := _auc.area(others, members):
            areas.append(area[0])
            errors.append(_auc.most_error(others, members))
    return (float(np.mean(areas)), float(np.mean(errors))) if areas else None


def _class_average(metric: Metric, true: Sums, found: Sums, both: Sums) -> float:
    """As scikit-learn has it: over the classes that are true or found, with 0 for 0 / 0."""
    above = 2 * both if metric.kind == "f1" else both
    below = denominator(metric, true, found)
    if metric.average == "micro":
        return float(above.sum() / below.sum())
    by_class = np.divide(above, below, out=np.zeros(MOST_CLASSES), where=below > 0)
    weights = true if metric.average == "weighted" else true + found > 0
    return float(np.average(by_class, weights=weights))


def _size(metric: Metric) -> int:
    if metric.kind == POOLED_AUC:
        return _HEAD + len(metric.ranked(metric.classes)) * 2 * _BINS
    if metric.may_average_classes:
        return _HEAD + 3 * MOST_CLASSES
    return _HEAD if metric.kind == "accuracy" or metric.is_regression else 0


def _built_in(name: str) -> Metric | None:
    """None for a plan's own metric, and for a mistyped one, which the nodes will name."""
    try:
        return built_in_metric(name)
    except PlanError:
        return None
