"""A strategy's calls, carried out: on the sites, or in a rehearsal that reaches none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .._base.errors import UsageError
from .._torch.tensors import Tensors, detached, shapes, wide_dtype
from .._values.noise import Noise
from ..training import JointPrivacy, TrainingRequest, TrainingResult
from ..training._api import ServerPlan
from ._checkpoint import Checkpoint
from ._network import Network, OpenRequest, remote_name
from ._round import AskedSum

TRAINING = ""  # its key among the scales; no tag is empty


class SiteSteps:
    """One round on the sites. `scales` and `optimizer_state` are what the next round needs."""

    def __init__(
        self,
        network: Network,
        cohort: tuple[str, ...],
        state: Checkpoint,
        plan: ServerPlan,
        bits: int | None,
        noise: Noise | None,
    ) -> None:
        self.trained: TrainingResult | None = None
        self.scales = dict(state.scales)  # A sum that this round leaves out keeps its own.
        self.optimizer_state = state.optimizer_state
        self._network, self._cohort, self._state, self._plan = network, cohort, state, plan
        self._bits, self._noise = bits, noise
        self._functions: set[str] = set()
        self._opened: OpenRequest
        self._is_noised = False

    def train(self, request: TrainingRequest) -> TrainingResult:
        network, args = self._network, request.args
        is_joint = isinstance(args.privacy, JointPrivacy)
        self._is_noised = is_joint or self._noise is not None
        if self._is_noised and (request.aux or not request.upload_update):
            raise _noise_refuses()
        if is_joint:  # Only the gradient is used: the plan's own optimizer takes the step.
            request = replace(request, args=replace(args, learning_rate=1.0))
        options = self._sizing(TRAINING, request.upload_update and not self._is_noised)
        if self._noise is not None:
            options["noise"] = self._noise
        self._opened = opened = network.open(
            request, self._cohort, self._state.state_ids, **options
        )
        trained = network.run(opened.collector, opened.tickets, network.dropouts())
        if is_joint:
            stepped, change, self.optimizer_state = self._plan.step(
                request.parameters, trained.gradient, args, self.optimizer_state
            )
            trained = replace(trained, parameters=stepped, change=change)
        self._keep(TRAINING, trained.scales)
        self.trained = trained
        return trained

    def gather(self, asked: AskedSum) -> Tensors:
        if self._is_noised:
            raise _noise_refuses()
        name = self._network.function_name(asked.function, asked.tag)
        # Under rules a sum's tag is its function's name, so each function runs once.
        tag = f"again/{asked.tag}" if name in self._functions else None
        self._functions.add(name)
        # Statistics stay exact: only a mean of whole models is worth rounding to `bits`.
        like_model = asked.like is None or shapes(asked.like) == shapes(self._state.parameters)
        with self._network.aggregating():
            collector = self._opened.collector.open_sum(
                name,
                tag=tag,
                like=asked.like,
                send=asked.send,
                weighted=asked.weighted,
                **self._sizing(asked.tag, like_model and asked.as_mean),
            )
        result = self._network.run(collector, self._opened.tickets)
        self._keep(asked.tag, result.scales)
        return result.mean if asked.as_mean else result.sum

    def _sizing(self, key: str, rounded: bool) -> dict[str, Any]:
        """Scales can come without `bits`: a lattice round is always sized."""
        return {"bits": self._bits if rounded else None, "scales": self._state.scales.get(key)}

    def _keep(self, key: str, scales: Mapping[str, float] | None) -> None:
        if scales:
            self.scales[key] = dict(scales)


class Rehearsal:
    """Notes which functions a strategy would have the sites run, and makes up the results."""

    def __init__(self, cohort: tuple[str, ...]) -> None:
        self.functions: list[str] = []
        self._cohort = cohort
        self._model: Tensors

    def train(self, request: TrainingRequest) -> TrainingResult:
        self._model = request.parameters
        scores = [
            f"{model}/{name}" for model in ("global", "local") for name in request.args.metrics
        ]
        model = self._model if request.upload_update else {}
        return TrainingResult(
            parameters=detached(model),
            change={n: torch.zeros_like(each, dtype=wide_dtype(each)) for n, each in model.items()},
            aux=detached(request.aux),
            metrics=dict.fromkeys([*scores, "train/loss"], 1.0),
            samples=len(self._cohort),
            nodes=self._cohort,
            state_ids={},
        )

    def gather(self, asked: AskedSum) -> Tensors:
        self.functions.append(remote_name(asked.function, asked.tag))
        like = self._model if asked.like is None else asked.like
        return {name: torch.ones_like(each) for name, each in like.items()}


def _noise_refuses() -> UsageError:
    return UsageError(
        "with noise inside the sum only the noised mean may leave the nodes, and this strategy "
        "asks for more; use fedavg, fedavgm, fedadam or fedyogi"
    )
