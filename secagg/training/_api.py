"""What a study needs of this package beyond its public names.

A study's server never trains, but it must know the plan's model, and it uses the plan to step and
to predict. These classes do that for it, so that a study calls none of a plan's hooks itself.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._base.checks import instance, quoted
from .._base.errors import UsageError
from .._torch.seeds import seeded
from .._torch.tensors import Parameters, Tensors, detached, difference, wide_dtype
from ._dpsgd.steps import check_private_model
from ._fitting.corrections import zero_controls_like
from ._fitting.optimizer import apply_gradient
from ._plans.plan import TrainingPlan, build_plan, call_hook, has_hook, shared_trainable
from ._scoring.pooling import needs_sums as needs_sums
from ._scoring.scores import POOLED_AUC as POOLED_AUC
from ._scoring.scores import metric_direction
from ._scoring.validation import predict_rows
from ._server.study import StudyCollector as StudyCollector
from ._server.study import StudyFeed as StudyFeed
from ._site.attempt import NodeRecord
from ._site.kept import NodeFunction as NodeFunction
from ._site.node import StudyNode as StudyNode
from ._site.round import AGGREGATION_STAGES
from ._site.round import RECEIVE_MODEL as RECEIVE_MODEL
from ._wire.args import JointPrivacy, TrainingArgs

_REMAINDER = "rounded_off/"  # in the optimizer's state: the float32 parameter less the cast one


class JointlyStepped(NamedTuple):
    model: dict[str, torch.Tensor]
    change: dict[str, torch.Tensor]  # before the cast to the model's dtypes
    optimizer_state: dict[str, torch.Tensor]


class ServerPlan:
    """The server's own build of a plan. It never sees a row.

    Attributes:
        name: what requests call the plan.
        first_model: the shared tensors as `seed` makes them, with which are frozen or tied.
        trainable: the names of those that get gradients.
        has_validation_rows: whether the plan brings its own, so that no ratio splits them off.
    """

    def __init__(self, kind: type[TrainingPlan], model_args: Mapping[str, Any], seed: int) -> None:
        with seeded(seed):
            self._plan = build_plan(kind, model_args)
        self.name = kind.__name__
        shared = self._plan.shared_parameters()  # A plan's own version may return a plain dict.
        self.first_model = shared if isinstance(shared, Parameters) else Parameters(shared)
        self.trainable = tuple(shared_trainable(self._plan))
        self.has_validation_rows = has_hook(self._plan, "validation_data")

    def direction(self, metric: str) -> tuple[bool, bool]:
        """Whether a higher value is better, and whether that is a guess from the name."""
        return metric_direction(self._plan, metric)

    def check_private(self, privacy: JointPrivacy) -> None:
        """Refuse a model that the sites' DP-SGD would refuse."""
        check_private_model(self._plan, privacy)

    def step(
        self, model: Tensors, gradient: Tensors, args: TrainingArgs, optimizer_state: Tensors
    ) -> JointlyStepped:
        """One step of joint DP-SGD with the plan's optimizer.

        A 16-bit parameter takes it in float32, and what the cast rounds off is kept for the next
        step. Otherwise steps of under half a unit in the last place would never add up.
        """
        plan, kept = self._plan, detached(optimizer_state)
        plan.load_shared_parameters(model)
        narrow = {n: p for n, p in shared_trainable(plan).items() if p.dtype != wide_dtype(p)}
        for name, parameter in narrow.items():
            parameter.data = parameter.data.float() + kept.pop(_REMAINDER + name, 0.0)
        before = plan.shared_parameters()
        state = apply_gradient(plan, gradient, args, kept=kept)
        if thawed := sorted(shared_trainable(plan).keys() & set(self.first_model.frozen)):
            raise UsageError(
                f"init_optimizer unfreezes {quoted(thawed, 3)}, but joint DP-SGD trains only what "
                "init_model leaves trainable; unfreeze it there"
            )
        after = plan.shared_parameters()
        change = {n: difference(after[n], each).to(wide_dtype(each)) for n, each in before.items()}
        for name, parameter in narrow.items():
            parameter.grad, parameter.data = None, parameter.data.to(model[name].dtype)
            state[_REMAINDER + name] = difference(after[name], parameter.data).float()
        return JointlyStepped(plan.shared_parameters(), change, state)


class TrainedPlan:
    """A plan with a trained model in it, from its tensors or from their file."""

    def __init__(self, plan: TrainingPlan, model: Tensors | Path) -> None:
        instance("plan", plan, TrainingPlan)
        if plan.local or plan.persistent:
            raise UsageError(
                "this plan's local layers never left the nodes, so it cannot predict here"
            )
        if isinstance(model, Path):
            plan.import_model(model)
        else:
            plan.load_shared_parameters(model)
        self._plan = plan
        self.writes_subjects = has_hook(plan, "write_prediction")

    def outputs(self, inputs: Any) -> torch.Tensor:
        """The outputs of the plan's `predict` for each row, in order."""
        return predict_rows(self._plan, inputs)

    def write_subject(self, name: str, data: Any, folder: Path) -> None:
        self._plan.model.eval()
        call_hook(self._plan, "write_prediction", name, data, folder)


def first_controls(model: Tensors, trainable: tuple[str, ...]) -> dict[str, torch.Tensor]:
    """The aux vars that start SCAFFOLD, as nodes expect them."""
    return zero_controls_like({name: model[name] for name in trainable})


def aggregation_seconds(record: NodeRecord) -> float:
    """How much of a node's last round went into secure aggregation."""
    return sum(record.seconds.get(stage, 0.0) for stage in AGGREGATION_STAGES)
