"""The metrics that give each image a score of its own."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._failures import PlanError
from .batches import IGNORED, Labelled, Shape, logit
from .scores import Metric

Masks = tuple[NDArray[Any], NDArray[Any]]  # what is true, and what was found


def score_classes(metric: Metric, batch: Labelled, image: Shape) -> list[float]:
    """Each image's mean over the classes but 0, for the images in which one is true or found."""
    if math.prod(image) == 1:
        raise PlanError(f"{metric.kind} scores images, and these rows have one label each; try f1")
    classes = batch.scores.shape[1]
    metric.check_label(classes)
    is_ignored = batch.labels == IGNORED
    if metric.kind == "hausdorff95" and is_ignored.any():
        raise PlanError("hausdorff95 cannot leave pixels out, as they would cut the surfaces")
    guesses = np.where(is_ignored, IGNORED, batch.guesses(metric.threshold))
    regions = [metric.label] if metric.label else [(each,) for each in range(1, classes)]
    cases = []
    for true, found in zip(
        batch.labels.reshape(-1, *image), guesses.reshape(-1, *image), strict=True
    ):
        cases += _score(metric, ((np.isin(true, each), np.isin(found, each)) for each in regions))
    return cases


def score_regions(
    metric: Metric, output: torch.Tensor, target: torch.Tensor, probabilities: bool
) -> list[float]:
    """As `score_classes`, where each channel is a mask of its own, and none is the background."""
    if output.shape != target.shape or output.ndim < 3 or not ((target == 0) | (target == 1)).all():
        raise PlanError(
            "regions=True needs targets of 0 and 1 in the outputs' shape, with channels on axis 1"
        )
    channels = output.shape[1]
    metric.check_label(channels)
    limit = metric.threshold if probabilities else logit(metric.threshold)
    regions = [list(metric.label)] if metric.label else [[each] for each in range(channels)]
    cases = []
    for true, found in zip((target == 1).numpy(), (output > limit).numpy(), strict=True):
        cases += _score(metric, ((true[each].any(0), found[each].any(0)) for each in regions))
    return cases


def _score(metric: Metric, masks: Iterable[Masks]) -> list[float]:
    """One image's mean over its masks, or nothing if all of them are empty."""
    measure = _dice if metric.kind == "dice" else _hausdorff95
    values = [measure(metric, true, found) for true, found in masks if true.any() or found.any()]
    return [float(np.mean(values))] if values else []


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
