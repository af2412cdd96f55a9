"""Ways to make the next global model from sums alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._base.checks import real
from ..training._corrections import zero_controls_like
from ..training._plain import cast_like
from ..training._tensors import Tensors
from ._percentile import secure_percentiles
from ._round import NodeUpdate, Round

Strategy = Callable[[Round], Tensors]

SIMILARITY_EPSILON = 1e-5


@dataclass(frozen=True)
class FedAvg:
    """The mean of the nodes' models, weighted by their training rows."""

    def __call__(self, round: Round) -> Tensors:
        return round.train().parameters


@dataclass(frozen=True, kw_only=True)
class FedAvgM:
    """FedAvg with server momentum. Buffers take the plain mean, so no variance turns negative."""

    learning_rate: float = 1.0
    momentum: float = 0.9

    def __post_init__(self) -> None:
        real("learning_rate", self.learning_rate, above=True)
        real("momentum", self.momentum, 0, 1)

    def __call__(self, round: Round) -> Tensors:
        model = round.train().parameters
        for name in round.trainable:
            previous = round.previous[name].double()
            velocity = self.momentum * round.state.get(name, 0.0) + previous - model[name]
            round.state[name] = velocity
            model[name] = cast_like(previous - self.learning_rate * velocity, model[name])
        return model


@dataclass(frozen=True, kw_only=True)
class Scaffold:
    """SCAFFOLD's server: its control variate stays the mean of all nodes' own."""

    learning_rate: float = 1.0

    def __post_init__(self) -> None:
        real("learning_rate", self.learning_rate, above=True)

    def __call__(self, round: Round) -> Tensors:
        controls = round.state
        if not controls:
            controls.update(zero_controls_like({n: round.previous[n] for n in round.trainable}))
        result = round.train(aux=controls)
        for name, change in result.aux.items():
            controls[name] = controls[name] + len(result.nodes) / len(round.nodes) * change
        model = result.parameters
        for name in round.trainable:
            step = round.previous[name].double().lerp(model[name].double(), self.learning_rate)
            model[name] = cast_like(step, model[name])
        return model


@dataclass(frozen=True, kw_only=True)
class Clipped:
    """FedAvg after each node clips its changes, per tensor, at a percentile of everyone's."""

    percentile: float = 80.0

    def __post_init__(self) -> None:
        real("percentile", self.percentile, 0, 100, above=True)

    def __call__(self, round: Round) -> Tensors:
        round.train(upload_update=False)
        names = [name for name, each in round.previous.items() if each.is_floating_point()]
        limits = secure_percentiles(
            round, lambda update, name: _change(update, name).abs(), names, self.percentile
        )
        return round.mean(_clip, tag="clipped", send=limits)


@dataclass(frozen=True)
class RegSimAgg:
    """Per tensor, a node's weight is its share of the samples plus its share of similarity.

    With `u_i = sum(d) / (d_i + eps)`, the factor `sum(d)` cancels from `u_i / sum(u)`, so it is
    never revealed, and nodes that all agree get equal shares rather than 0 / 0.
    """

    def __call__(self, round: Round) -> Tensors:
        samples = round.train(upload_update=False).samples
        per_tensor = {"totals": torch.zeros(len(round.previous), dtype=torch.float64)}
        order = list(round.previous)

        def totals(update: NodeUpdate) -> Tensors:
            return {"totals": torch.stack([update.parameters[n].double().sum() for n in order])}

        def closeness(update: NodeUpdate) -> Tensors:
            distance = (update.received["centre"] - totals(update)["totals"]).abs()
            return {"totals": 1 / (distance + SIMILARITY_EPSILON)}

        def weighted_change(update: NodeUpdate) -> Tensors:
            similarity = closeness(update)["totals"] / update.received["closeness"]
            weights = (update.samples / update.received["samples"] + similarity) / 2
            # Times the cohort's size, for a mean: small terms would lose bits in the encoding.
            return {
                name: (len(round.cohort) * weight * _change(update, name)).to(like[name].dtype)
                for name, weight in zip(order, weights, strict=True)
            }

        like = {
            name: each.to(torch.promote_types(each.dtype, torch.float32))
            for name, each in round.previous.items()
        }
        sent = {
            "centre": round.mean(totals, tag="centre", like=per_tensor, weighted=False)["totals"]
        }
        sent["closeness"] = round.sum(closeness, tag="closeness", like=per_tensor, send=sent)[
            "totals"
        ]
        sent["samples"] = torch.tensor(samples, dtype=torch.float64)
        change = round.mean(weighted_change, tag="model", like=like, send=sent, weighted=False)
        return {n: cast_like(each.double() + change[n], each) for n, each in round.previous.items()}


STRATEGIES: dict[str, Callable[..., Strategy]] = {
    kind.__name__.lower(): kind for kind in (FedAvg, FedAvgM, Scaffold, Clipped, RegSimAgg)
}


def _change(update: NodeUpdate, name: str) -> torch.Tensor:
    return update.parameters[name].double() - update.previous[name].double()


def _clip(update: NodeUpdate) -> Tensors:
    clipped = {
        name: cast_like(
            update.previous[name].double() + _change(update, name).clamp(-limit, limit),
            update.previous[name],
        )
        for name, limit in update.received.items()
    }
    return {**update.parameters, **clipped}
