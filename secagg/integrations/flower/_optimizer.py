"""Flower's server optimizers in sized rounds, so that their models travel in narrow words.

The sites get the server's model bit for bit, so that model must be a rounded one. The optimizer's
steps add up in an unrounded model beside it, and what one rounding drops, the next makes good.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp.strategy import FedAdagrad, FedAdam, FedAvgM, FedYogi, Strategy

from ..._values.patch_making import rounded
from ..._values.tensors import wide_dtype
from ._records import Model, as_record

_KINDS = (FedAvgM, FedAdam, FedAdagrad, FedYogi)


def is_optimizer(strategy: Strategy) -> bool:
    """A subclass that aggregates in its own way may rely on its result, which is never rounded."""
    if isinstance(strategy, FedAvgM) and not strategy.server_opt:
        return False
    return type(strategy).aggregate_train in [kind.aggregate_train for kind in _KINDS]


@contextmanager
def starting_from_zero(strategy: Strategy, change: Model) -> Iterator[None]:
    """Within this, an optimizer that is given the mean change as its reply returns its step.

    Each of them looks only at the reply less `current_arrays`, and adds its step to the latter.
    The change so reaches it in float32 or wider, whatever the model's dtype.
    """
    assert isinstance(strategy, _KINDS)
    before = strategy.current_arrays
    set_current(strategy, {name: np.zeros_like(values) for name, values in change.items()})
    try:
        yield
    finally:
        strategy.current_arrays = before


def set_current(strategy: Strategy, model: Model) -> None:
    """Tell an optimizer where the model stands."""
    assert isinstance(strategy, _KINDS)
    if isinstance(strategy, FedAvgM):
        strategy.current_arrays = as_record(model)
    else:
        strategy.current_arrays = dict(model)


class UnroundedModel:
    """The sum of an optimizer's steps, in float32 or wider."""

    def __init__(self) -> None:
        self._unrounded: Model = {}
        self._rounded: Model = {}

    def moved(self, sent: Model, steps: ArrayRecord, bits: int) -> Model:
        """Take the steps for the float tensors in `sent`, and return what replaces them."""
        unrounded = {}
        for name, values in sent.items():
            # The caller may have gone on from another model than the last one that it was given.
            is_ours = name in self._rounded and np.array_equal(values, self._rounded[name])
            start = self._unrounded[name] if is_ours else values
            moved = np.add(start, steps[name].numpy(), dtype=wide_dtype(values.dtype.name))
            unrounded[name] = np.asarray(moved)
        self._unrounded, self._rounded = unrounded, rounded(unrounded, sent, bits)
        return dict(self._rounded)
