"""FedProx and SCAFFOLD, as corrections to the gradient just before the optimizer's step.

There they work with any optimizer, and see only noised gradients under differential privacy.
Both cover the shared, trainable parameters: not frozen layers, and not local ones.
"""

from typing import Protocol

import torch

from ..._torch.tensors import Tensors, layout_mismatch, prefixed, under, wide_dtype
from .._failures import PlanError
from .._plans.plan import TrainingPlan, shared_trainable
from .._plans.state_dicts import check_training_is_named

SCAFFOLD = "scaffold/"


def zero_controls(plan: TrainingPlan) -> dict[str, torch.Tensor]:
    """The aux vars that start SCAFFOLD: a zero control variate per shared, trainable tensor.

    Raises:
        UsageError: The model's `state_dict` does not show which of its entries are parameters.
    """
    check_training_is_named(plan.model, "SCAFFOLD")
    return zero_controls_like(shared_trainable(plan))


def zero_controls_like(parameters: Tensors) -> dict[str, torch.Tensor]:
    zeros = {n: torch.zeros(each.shape, dtype=wide_dtype(each)) for n, each in parameters.items()}
    return prefixed(SCAFFOLD, zeros)


class Correction(Protocol):
    def apply(self, *, counts: bool) -> None:
        """Correct the gradients. `counts` is false for the further ones of a line search."""

    def loss(self) -> float:
        """The term whose gradient is added, for optimizers that compare losses."""


class FedProx:
    """Adds the gradient of `mu / 2 * |w - w_global|^2`."""

    def __init__(self, plan: TrainingPlan, mu: float) -> None:
        check_training_is_named(plan.model, "FedProx")
        self._mu = mu
        self._anchors = [(each, each.detach().clone()) for each in shared_trainable(plan).values()]

    def apply(self, *, counts: bool) -> None:
        for parameter, anchor in self._anchors:
            if parameter.requires_grad:
                pull = self._mu * (parameter.detach() - anchor)
                parameter.grad = pull if parameter.grad is None else pull + parameter.grad

    def loss(self) -> float:
        squares = (float((each.detach() - anchor).square().sum()) for each, anchor in self._anchors)
        return self._mu / 2 * sum(squares)


class ScaffoldCorrection:
    """Adds `c - c_i` to each gradient (Karimireddy et al., 2020).

    The new `c_i` is the mean of the round's uncorrected gradients. Under plain SGD that is the
    paper's option II, `c_i - c + (x - y) / (K * lr)`.
    """

    def __init__(self, plan: TrainingPlan, aux: Tensors, state: Tensors) -> None:
        zeros = zero_controls(plan)
        if mismatch := layout_mismatch(aux, zeros):
            raise PlanError(f"the aux vars are not this plan's control variates: {mismatch}")
        self._parameters = shared_trainable(plan)
        self._own = under(SCAFFOLD, {name: state.get(name, zero) for name, zero in zeros.items()})
        self._corrections = {
            name: (aux[SCAFFOLD + name] - self._own[name]).to(each.device, each.dtype)
            for name, each in self._parameters.items()
        }
        self._sums = {
            name: zeros[SCAFFOLD + name].to(each.device, copy=True)
            for name, each in self._parameters.items()
        }
        self._steps = 0

    def apply(self, *, counts: bool) -> None:
        if counts:
            self._steps += 1
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                if counts:
                    self._sums[name] += parameter.grad
                parameter.grad = self._corrections[name] + parameter.grad

    def loss(self) -> float:
        return sum(
            float((self._corrections[name] * each.detach()).sum())
            for name, each in self._parameters.items()
            if each.requires_grad
        )

    def controls(self) -> dict[str, torch.Tensor]:
        """The new `c_i`, which stays on the node."""
        means = {name: total.cpu() / self._steps for name, total in self._sums.items()}
        return prefixed(SCAFFOLD, means)

    def changes(self, controls: Tensors) -> dict[str, torch.Tensor]:
        """The change from the old `c_i` to `controls`, which is aggregated."""
        old = prefixed(SCAFFOLD, self._own)
        return {name: new - old[name] for name, new in controls.items()}
