"""A model's figures over all sites' held-out rows together, from one secure sum."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _auc
from .columns import Floats
from .sums import ExactSums, NoisySums

Figures = dict[str, float | None]

_NOISY_BINS = 6
_LARGEST_NOISY_ERROR = 4.0  # in the label's scales


class Scored(NamedTuple):
    """One site's held-out rows: their log-odds for each class, or their predicted numbers."""

    outputs: Floats
    labels: NDArray[Any]


def class_figures(
    sites: Sequence[Scored], sums: ExactSums | NoisySums, made_up: Floats
) -> tuple[Figures, Figures]:
    """Accuracy, that of the commonest class, and AUC; and the deviation of any noise in each.

    Under noise the bins must be few. Their edges come from the outputs for `made_up` rows.
    """
    classes, rows = made_up.shape[1], sum(len(site.labels) for site in sites)
    ranked = [1] if classes == 2 else list(range(classes))
    edges = dict.fromkeys(ranked, _auc.FINE_EDGES)
    if isinstance(sums, NoisySums):
        shares = np.arange(1, _NOISY_BINS) / _NOISY_BINS
        edges = {each: np.quantile(made_up[:, each], shares) for each in ranked}
    per_site = [_class_counts(site, classes, edges) for site in sites]
    if isinstance(sums, NoisySums):
        totals, noise = sums.total(per_site, math.sqrt(2 + len(ranked)), sums.left)
    else:
        totals, noise = sums.total(per_site), 0.0
    margin, sizes = totals[0], totals[1 : classes + 1]
    histograms = totals[classes + 1 :].reshape(len(ranked), 2, -1)
    areas = [area for sides in histograms if (area := _auc.area(sides[0], sides[1], noise))]
    figures = {
        "accuracy": _share((1 + margin / rows) / 2),
        "baseline_accuracy": _share(sizes.max() / rows),
        "auc": _share(np.mean([area for area, _ in areas])) if areas else None,
    }
    of_auc = math.hypot(*(each for _, each in areas)) / len(areas) if areas else None
    deviations = dict(zip(figures, (noise / rows / 2, noise / rows, of_auc), strict=True))
    return figures, deviations if noise else {}


def _class_counts(site: Scored, classes: int, edges: dict[int, Floats]) -> Floats:
    """A row adds 1 or -1 to the first entry, 1 to its class, and 1 to each histogram."""
    right = site.outputs.argmax(1) == site.labels
    parts = [np.array([2 * right.sum() - len(right)]), np.bincount(site.labels, minlength=classes)]
    for each, own in edges.items():
        parts.extend(_auc.histograms(site.outputs[:, each], site.labels == each, own))
    return np.concatenate(parts).astype(np.float64)


def _share(value: Any) -> float:
    return min(max(float(value), 0.0), 1.0)


def number_figures(
    sites: Sequence[Scored], sums: ExactSums | NoisySums, scale: float
) -> tuple[Figures, Figures]:
    """Errors of the model, and of the training rows' mean, given standardised labels.

    Also returns the deviation of any noise in each.
    """
    rows = sum(len(site.labels) for site in sites)
    errors = [np.stack([site.labels - site.outputs[:, 0], site.labels]) for site in sites]
    if isinstance(sums, NoisySums):
        half = _LARGEST_NOISY_ERROR / 2
        centred = [np.fmin(np.abs(each), 2 * half).sum(1) - half * each.shape[1] for each in errors]
        totals, noise = sums.total(centred, half * math.sqrt(2), sums.left)
        mae, baseline = (np.maximum(totals / rows + half, 0) * scale).tolist()
        figures: Figures = {"mae": mae, "baseline_mae": baseline}
        return figures, dict.fromkeys(figures, noise / rows * scale)
    powers = [np.stack([e.sum(1), np.abs(e).sum(1), np.square(e).sum(1)]) for e in errors]
    means, sizes, squares = (sums.total(powers) / rows).tolist()
    variance = squares[1] - means[1] ** 2
    return {
        "mae": sizes[0] * scale,
        "baseline_mae": sizes[1] * scale,
        "rmse": math.sqrt(squares[0]) * scale,
        "r2": 1 - squares[0] / variance if variance > 1e-12 else None,
    }, {}
