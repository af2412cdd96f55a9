"""Metrics over all of a node's held-out rows: its own figure, and its share of the pooled one."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._failures import PlanError
from . import pooling
from .batches import Labelled
from .scores import POOLED_AUC, Metric, Score


class Figure(NamedTuple):
    """`own` is None where the node's rows cannot tell, as for ROC AUC on one class."""

    own: Score | None
    sums: pooling.Sums | None = None


def regression_figure(metric: Metric, errors: NDArray[Any], rows: int) -> Figure:
    known = errors[~np.isnan(errors)]
    if not len(known):
        return Figure(None)
    value = float(np.mean(np.square(known) if metric.kind == "mse" else np.abs(known)))
    rows = math.ceil(rows * len(known) / len(errors))
    return Figure((value, rows), pooling.mean_sums(metric, rows, value, len(known)))


def class_figure(metric: Metric, batch: Labelled, rows: int) -> Figure:
    """`batch` holds all of the node's labels but the ignored ones."""
    from sklearn import metrics  # A second to import, which a plan with its own metrics is spared.

    labels, classes = batch.labels, batch.scores.shape[1]
    metric.check_label(classes)
    if not len(labels):
        return Figure(None)
    rows = min(rows, len(labels))
    if metric.kind == "roc_auc":
        return Figure(_roc_auc(metric, batch, rows))
    if metric.kind == POOLED_AUC:
        return Figure(_roc_auc(metric, batch, rows), pooling.auc_sums(metric, rows, batch))

    guesses = batch.guesses(metric.threshold)
    if metric.kind == "accuracy":
        value = float(metrics.accuracy_score(labels, guesses))
        return Figure((value, rows), pooling.mean_sums(metric, rows, value, len(labels)))
    function = getattr(metrics, f"{metric.kind}_score")
    average = metric.average or ("binary" if metric.label or classes == 2 else "macro")
    if average != "binary":
        value = float(function(labels, guesses, average=average, zero_division=0))
        return Figure((value, rows), pooling.class_sums(rows, labels, guesses, classes))
    if classes > 2 and not metric.label:
        raise PlanError("average='binary' needs two classes; name one of them with label=")
    true, found = (np.isin(each, metric.label or (1,)) for each in (labels, guesses))
    # Weighted by its own denominator, the mean over the nodes is the figure of all their rows.
    weight = int(pooling.denominator(metric, true.sum(), found.sum()))
    value = float(function(true, found, zero_division=0))
    return Figure((value, weight), pooling.mean_sums(metric, weight, value, weight))


def _roc_auc(metric: Metric, batch: Labelled, rows: int) -> Score | None:
    from scipy.stats import rankdata
    from sklearn.metrics import roc_auc_score

    values = []
    for region in metric.ranked(batch.scores.shape[1]):
        true = np.isin(batch.labels, region)
        if true.any() and not true.all():
            # By rank, since the log-odds of a probability of 0 or 1 are infinite.
            values.append(roc_auc_score(true, rankdata(batch.log_odds(region))))
    return (float(np.mean(values)), rows) if values else None
