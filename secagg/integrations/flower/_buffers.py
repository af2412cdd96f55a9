"""Keeping a server's optimizer off the tensors that no gradient trains."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from logging import WARNING
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import log
from flwr.serverapp.strategy import FedAvg, FedAvgM, Strategy
from flwr.serverapp.strategy.fedopt import FedOpt
from numpy.typing import NDArray

from ..._base.checks import quoted
from ..._base.errors import UsageError
from ._records import Model

# The statistics of normalisation layers and of quantization observers, in torch, Keras and Flax.
_STATISTIC = re.compile(r"(running|moving)_(mean|var)|batch_stats|(^|\.)(min|max)_val$")


def buffers_of(model: Model, strategy: Strategy, patterns: Sequence[str]) -> set[str]:
    """Return the names of the tensors that take the sites' mean, whatever `strategy` makes."""
    buffers = set()
    for pattern in patterns:
        matches = {name for name in model if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise UsageError(f"buffers names {pattern!r}, but the model has {quoted(model)}")
        buffers |= matches
    if type(strategy).aggregate_train is FedAvg.aggregate_train:
        return set(model)  # It would give the same, but for large integers, which it rounds.
    if isinstance(strategy, FedAvgM | FedOpt):
        buffers |= {n for n, a in model.items() if a.dtype.kind != "f" or _STATISTIC.search(n)}
    return buffers


def settled(stepped: ArrayRecord, sent: Model, mean: Model, buffers: set[str]) -> ArrayRecord:
    """Return a strategy's result in the model's dtypes, and with its buffers at their mean."""
    arrays, vectors = {}, {}
    for name, array in stepped.items():
        if name in buffers:
            array = Array(np.asarray(mean[name]))
        elif name in sent:
            if len(array.shape) == 1:
                vectors[name] = array.numpy()
            dtype = sent[name].dtype
            if array.dtype != str(dtype):  # Flower's arithmetic makes floats of integers
                values = array.numpy()
                array = Array(np.asarray(values if dtype.kind == "f" else np.rint(values), dtype))
        arrays[name] = array
    warn_if_turned_negative(vectors, sent, mean)
    return ArrayRecord(arrays)


def warn_if_turned_negative(stepped: Model, sent: Model, mean: Model) -> None:
    flipped = [
        name
        for name, values in stepped.items()
        if values.ndim == 1 and _turned_negative(values, sent[name], mean[name])
    ]
    if flipped:
        log(
            WARNING,
            "secagg: the strategy took %s below zero, though the sites' mean is above; if that is "
            "a variance or another buffer, name it in buffers=",
            quoted(flipped),
        )


def _turned_negative(values: NDArray[Any], before: NDArray[Any], mean: NDArray[Any]) -> bool:
    return bool((values < 0).any() and (before > 0).all() and (mean > 0).all())
