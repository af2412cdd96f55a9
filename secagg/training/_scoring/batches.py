"""What a batch's outputs and targets stand for. Shapes that could mean two things are refused."""

import math
import operator
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._failures import PlanError

IGNORED = -100  # the label that torch's losses leave out
# How many times longer than the other a side of a 2-D image can be, before the short one may as
# well hold channels.
_MOST_STRETCH = 4

Shape = tuple[int, ...]


class Clues(NamedTuple):
    """What can tell an axis of channels from one of the image, besides the targets themselves."""

    inputs: Collection[Shape]  # the shapes of the tensors that the model was given
    kernel_axes: int  # the most that one of its convolutions has, or 0 if it has none


class Labelled(NamedTuple):
    """`scores` has a line for each of the `labels`, and a column for each class."""

    scores: NDArray[Any]
    labels: NDArray[Any]
    are_probabilities: bool

    def without_ignored(self) -> "Labelled":
        known = self.labels != IGNORED
        return Labelled(self.scores[known], self.labels[known], self.are_probabilities)

    def guesses(self, threshold: float) -> NDArray[Any]:
        """The class that the model gives for each label."""
        if threshold == 0.5:
            return np.asarray(self.scores.argmax(1))
        if self.scores.shape[1] > 2:
            raise PlanError("a metric's threshold needs two classes")
        if self.are_probabilities:
            return np.asarray(self.scores[:, 1] > threshold, int)
        return np.asarray(self.scores[:, 1] - self.scores[:, 0] > logit(threshold), int)

    def log_odds(self, region: Sequence[int]) -> NDArray[Any]:
        """Of the union of some classes. They keep their order where probabilities round to 1."""
        inside = np.isin(np.arange(self.scores.shape[1]), region)
        if self.are_probabilities:
            return np.asarray(logit(self.scores[:, inside].sum(1).clip(0, 1)))
        own, rest = (np.logaddexp.reduce(self.scores[:, each], 1) for each in (inside, ~inside))
        return np.asarray(own - rest)


def logit(probability: Any) -> Any:
    with np.errstate(divide="ignore"):
        return np.log(probability) - np.log1p(-probability)


def unsqueezed(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """With its first axis back, if `predict` has squeezed a batch of one row."""
    if len(target) > 1 or len(output) == 1 or _has_classes(output, target):
        return output
    is_flattened = output.shape == (target.numel(),)
    return output if is_flattened else output[None]


def regression_errors(output: torch.Tensor, target: torch.Tensor) -> NDArray[Any]:
    """The output less the target, for each value. It is NaN where the target is."""
    if not _in_same_order(output.shape, target.shape):
        raise PlanError("mse and mae need one output for each target value, in the same order")
    return (output.ravel() - target.ravel()).numpy()


def read_classes(
    output: torch.Tensor, target: torch.Tensor, probabilities: bool, clues: Clues
) -> tuple[Labelled, Shape]:
    """The batch's scores and labels, and the shape that the labels of one row have."""
    if output.shape == target.shape and output.ndim > 2 and output.shape[1] > 1:
        target = _without_channels(target, clues)

    if _in_same_order(output.shape, target.shape):
        single = output.reshape(-1, 1)  # It stands for class 1.
        other = 1 - single if probabilities else torch.zeros_like(single)
        scores = torch.cat([other, single], dim=1)
        image = _image_shape(max(output.shape, target.shape, key=len))
    elif _has_classes(output, target):
        scores = output.movedim(1, -1).reshape(target.numel(), -1)
        image = tuple(output.shape[2:]) or _image_shape(target.shape)
    else:
        raise PlanError("the outputs do not fit the targets; give one output per class on axis 1")

    labels, classes = target.ravel(), scores.shape[1]
    is_class = (labels == labels.round()) & (labels >= 0) & (labels < classes)
    if not (is_class | (labels == IGNORED)).all():
        raise PlanError(
            f"the targets must be class numbers from 0 to {classes - 1}, or {IGNORED} for one to "
            'leave out; have batch_target make them so, or for regression set metrics=["mse"]'
        )
    return Labelled(scores.numpy(), labels.long().numpy(), probabilities), image


def _in_same_order(one: Sequence[int], other: Sequence[int]) -> bool:
    """Whether one shape is the other with some axes merged. A transposed one is not."""
    ends, other_ends = ({1, *accumulate(shape, operator.mul)} for shape in (one, other))
    return math.prod(one) == math.prod(other) and (ends <= other_ends or other_ends <= ends)


def _has_classes(output: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether axis 1 of the outputs holds the classes' scores for each target."""
    return output.ndim > 1 and _in_same_order((len(output), *output.shape[2:]), target.shape)


def _image_shape(batch: Sequence[int]) -> Shape:
    has_one_channel = len(batch) > 2 and batch[1] == 1
    return tuple(batch[2:] if has_one_channel else batch[1:])


def _is_one_hot(target: torch.Tensor, axis: int) -> bool:
    is_binary = ((target == 0) | (target == 1)).all()
    return target.shape[axis] > 1 and bool(is_binary and (target.sum(axis) == 1).all())


def _without_channels(target: torch.Tensor, clues: Clues) -> torch.Tensor:
    """Class numbers, from targets whose axis 1 may be the image's own or may hold channels."""
    image = tuple(target.shape[1:])
    if any(each[2:] == image for each in clues.inputs):  # The input is that image, with channels.
        return target
    if _is_one_hot(target, axis=1):
        return target.argmax(1)
    if _is_one_image(image, clues) and not _is_one_hot(target, axis=-1):
        return target
    raise PlanError(
        "the targets may have a channel for each class or region, and are not one-hot on axis 1. "
        "If each channel is a mask of its own, ask for 'dice(regions=True)'. If there are no "
        "channels, have predict add an axis for one, with [:, None]"
    )


def _is_one_image(shape: Shape, clues: Clues) -> bool:
    """Whether a row of this shape is one mask, and not a stack of masks with an axis less."""
    for given in clues.inputs:
        last = given[1:][-len(shape) :]
        if last[1:] == shape[1:] and last != shape:  # Only channels change in number like that.
            return False
    if clues.kernel_axes:
        return clues.kernel_axes == len(shape)
    sides = [length for length in shape if length > 1]
    return len(shape) == 2 and max(sides) < _MOST_STRETCH * min(sides)
