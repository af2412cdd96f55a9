"""Ways to make the next global model from sums alone.

The sites of a pinned study run the strategies from `FedAvg` to `Scaffold` too, and must get the
server's bits on any machine. So each operation in those is one that IEEE 754 rounds correctly. Use
no fused or reducing operation there, and no power.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from .._base.checks import instance, real
from .._torch.tensors import Tensors, cast_like
from .._values.advice import ErasedChangeWarning, warn_that_dither_adds_up
from .._values.statistics import is_named_variance
from ..training import NodeUpdate, TrainingResult
from ..training._api import first_controls
from ._functions import built_in, change, number
from ._percentile import secure_percentiles
from ._round import Round
from ._settings import LATER_FIELD

Strategy = Callable[[Round], Tensors]

SIMILARITY_EPSILON = 1e-5


@dataclass(frozen=True)
class FedAvg:
    """The mean of the nodes' models, weighted by their training rows."""

    def __call__(self, round: Round) -> Tensors:
        return round.train().parameters


@dataclass(frozen=True, kw_only=True)
class FedAvgM:
    """FedAvg with server momentum. Buffers take the plain mean, so no variance turns negative.

    With `nesterov` it is `torch.optim.SGD(nesterov=True)`, which is DiLoCo's outer step.

    Raises:
        UsageError: a setting is out of its range.
    """

    learning_rate: float = 1.0
    momentum: float = 0.9
    nesterov: bool = field(default=False, metadata={LATER_FIELD: True})

    def __post_init__(self) -> None:
        real("learning_rate", self.learning_rate, above=True)
        real("momentum", self.momentum, 0, 1)
        instance("nesterov", self.nesterov, bool)

    def __call__(self, round: Round) -> Tensors:
        trained = _train_for_optimizer(round)
        model = trained.parameters
        for name in round.trainable:
            gradient = -trained.change[name].double()
            velocity = round.state[name] = self.momentum * round.state.get(name, 0.0) + gradient
            direction = gradient + self.momentum * velocity if self.nesterov else velocity
            model[name] = round.previous[name].double() - self.learning_rate * direction
        return round.rounded(model)


@dataclass(frozen=True, kw_only=True)
class FedAdam:
    """Adam on the server, with the mean change as its gradient (Reddi et al. 2021).

    As in the paper there is no bias correction, and the second moment starts at `tau ** 2`.
    Buffers take the plain mean, so no variance turns negative.

    Raises:
        UsageError: a setting is out of its range.
    """

    learning_rate: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def __post_init__(self) -> None:
        real("learning_rate", self.learning_rate, above=True)
        real("beta1", self.beta1, 0, 1)
        real("beta2", self.beta2, 0, 1)
        real("tau", self.tau, above=True)

    def __call__(self, round: Round) -> Tensors:
        trained = _train_for_optimizer(round)
        model, state = trained.parameters, round.state
        for name in round.trainable:
            moved = trained.change[name].double()
            first = self.beta1 * state.get(f"first/{name}", 0.0) + (1 - self.beta1) * moved
            second = state.get(f"second/{name}", torch.full_like(moved, self.tau * self.tau))
            second = second + (1 - self.beta2) * self._pull(second, moved * moved)
            state[f"first/{name}"], state[f"second/{name}"] = first, second
            step = self.learning_rate * first / (_root(second) + self.tau)
            model[name] = round.previous[name].double() + step
        return round.rounded(model)

    def _pull(self, second: torch.Tensor, square: torch.Tensor) -> torch.Tensor:
        return square - second


@dataclass(frozen=True, kw_only=True)
class FedYogi(FedAdam):
    """As `FedAdam`, but small changes lower the second moment only slowly."""

    def _pull(self, second: torch.Tensor, square: torch.Tensor) -> torch.Tensor:
        return square * (square - second).sign()


@dataclass(frozen=True, kw_only=True)
class Scaffold:
    """SCAFFOLD's server: its control variate stays the mean of all nodes' own.

    Raises:
        UsageError: a setting is out of its range.
    """

    learning_rate: float = 1.0

    def __post_init__(self) -> None:
        real("learning_rate", self.learning_rate, above=True)

    def __call__(self, round: Round) -> Tensors:
        controls = controls_in(round.state, round.previous, round.trainable)
        trained = _train_for_optimizer(round, aux=controls)
        for name, moved in trained.aux.items():
            round.state[name] = controls[name] + len(trained.nodes) / len(round.nodes) * moved
        model = trained.parameters
        for name in round.trainable:
            step = self.learning_rate * trained.change[name].double()
            model[name] = round.previous[name].double() + step
        return round.rounded(model)


def controls_in(state: Tensors, model: Tensors, trainable: tuple[str, ...]) -> Tensors:
    """The aux vars that `Scaffold` sends from this state."""
    zeros = first_controls(model, trainable)
    return {name: state.get(name, zero) for name, zero in zeros.items()}


def _root(values: torch.Tensor) -> torch.Tensor:
    """Torch may take its roots from a library that is off by a bit now and then."""
    return torch.as_tensor(np.sqrt(values.numpy()))


def _train_for_optimizer(round: Round, aux: Tensors | None = None) -> TrainingResult:
    """An optimizer steps from the change before any cast, so no cast can erase that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ErasedChangeWarning)
        trained = round.train(aux=aux)
    if trained.scales and not round.state:  # the optimizer's first step, in a sized round
        halves = (name for name in round.trainable if round.previous[name].element_size() == 2)
        warn_that_dither_adds_up(list(halves))
    return trained


@dataclass(frozen=True, kw_only=True)
class Clipped:
    """FedAvg after each node clips its changes, per tensor, at a percentile of everyone's.

    A trainable tensor of which few entries move gets half that percentile of the changes that are
    not 0, so that it still trains, but at most twice the highest limit of the other trainable ones.

    Raises:
        UsageError: a setting is out of its range.
    """

    percentile: float = 80.0

    def __post_init__(self) -> None:
        real("percentile", self.percentile, 0, 100, above=True)

    def __call__(self, round: Round) -> Tensors:
        round.train(upload_update=False)
        return round.mean(_clip, send=secure_percentiles(round, self.percentile))


@built_in("clipped/mean")
def _clip(update: NodeUpdate) -> Tensors:
    model = dict(update.parameters)
    for name, previous in update.previous.items():
        if previous.is_floating_point():
            limit = abs(number(update, name))
            clipped = previous.double() + change(update, name).clamp(-limit, limit)
            model[name] = cast_like(clipped, previous)
    return model


@dataclass(frozen=True)
class RegSimAgg:
    """Per tensor, a node's weight is its share of the samples plus its share of similarity.

    Similarity is the sum of all nodes' distances from the mean, over the node's own. That sum
    cancels from the shares, so it is never revealed, and nodes that all agree get equal shares.
    """

    def __call__(self, round: Round) -> Tensors:
        samples = round.train(upload_update=False).samples
        per_tensor = {"totals": torch.zeros(len(round.previous), dtype=torch.float64)}
        sent = {"centre": round.mean(_totals, like=per_tensor, weighted=False)["totals"]}
        sent["closeness"] = round.sum(_closeness, like=per_tensor, send=sent)["totals"]
        sent["samples"] = torch.tensor(samples, dtype=torch.float64)
        sent["nodes"] = torch.tensor(len(round.cohort))
        like = {name: each.to(_wide(each)) for name, each in round.previous.items()}
        mean = round.mean(_weighted_change, like=like, send=sent, weighted=False)
        model = {name: _moved(each, mean[name]) for name, each in round.previous.items()}
        # The sum is of changes, so only here does it show that rounding took a variance below 0.
        for name in filter(is_named_variance, model):
            if name not in round.trainable and not (round.previous[name] < 0).any():
                model[name] = model[name].clamp(min=0)
        return round.rounded(model)


@built_in("regsimagg/centre")
def _totals(update: NodeUpdate) -> Tensors:
    """Each tensor's sum, in the order of their names. A mask's constant infinities count as 0."""
    pairs = ((update.parameters[name], update.previous[name]) for name in sorted(update.previous))
    totals = [own.double().where(previous.isfinite(), 0.0).sum() for own, previous in pairs]
    return {"totals": torch.stack(totals)}


@built_in("regsimagg/closeness")
def _closeness(update: NodeUpdate) -> Tensors:
    distance = (update.received["centre"] - _totals(update)["totals"]).abs()
    return {"totals": 1 / (distance + SIMILARITY_EPSILON)}


@built_in("regsimagg/mean")
def _weighted_change(update: NodeUpdate) -> Tensors:
    similarity = _closeness(update)["totals"] / update.received["closeness"]
    # Times the cohort's size, for a mean: small terms would lose bits in the encoding.
    weights = (
        number(update, "nodes") * (update.samples / number(update, "samples") + similarity) / 2
    )
    return {
        name: (weight * change(update, name)).to(_wide(update.previous[name]))
        for name, weight in zip(sorted(update.previous), weights.tolist(), strict=True)
    }


def _moved(tensor: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    """In float64, unless it is an int64: a large one, such as a hash's key, would lose digits."""
    if tensor.dtype == torch.int64:
        return tensor + change.round().long()
    return tensor.double() + change


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


STRATEGIES: dict[str, Callable[..., Strategy]] = {
    kind.__name__.lower(): kind
    for kind in (FedAvg, FedAvgM, FedAdam, FedYogi, Scaffold, Clipped, RegSimAgg)
}
