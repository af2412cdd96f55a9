"""A node that trains: its data, its policy and its files."""

import logging
import threading
from collections.abc import Iterable
from typing import Any, Literal, get_args

import torch

from .. import Node, SecaggRound
from .._base.checks import instance, real, text, whole
from .._base.errors import PeerError, UsageError
from .._base.files import PathLike
from ._failures import RefusalError
from ._loop import Runner
from ._messages import TrainingReply, TrainingRequest, Upload
from ._metrics import MetricsSender
from ._plan import TrainingPlan
from ._registry import PlanRegistry
from ._round import NodeRound, RoundRecord, failure
from ._state import StateStore
from ._tensors import Tensors, detached, tensors

log = logging.getLogger("secagg.training")

Policy = Literal["off", "allowed", "forced"]


class TrainingNode:
    """Runs training requests on its own data, and keeps its state in the folder `state`.

    `secagg` is the party that protects its uploads. `metrics` streams this node's own metrics;
    without it they go to its log only. It refuses to train with less noise than
    `min_noise_multiplier`, and to join a round that declares less than `clip` or `max_weight`.
    """

    def __init__(
        self,
        name: str,
        data: Any,
        *,
        state: PathLike,
        secagg: Node | None = None,
        policy: Policy = "forced",
        plans: Iterable[type[TrainingPlan]] = (),
        registry: PlanRegistry | None = None,
        require_approval: bool = True,
        min_noise_multiplier: float = 0.0,
        clip: float | None = None,
        max_weight: int | None = None,
        metrics: MetricsSender | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if policy not in get_args(Policy):
            raise UsageError('policy must be "off", "allowed" or "forced"')
        if secagg is None and policy != "off":
            raise UsageError('pass secagg=Node.open(...), or policy="off" to send plain updates')
        for option, value, kind in (
            ("secagg", secagg, Node),
            ("registry", registry, PlanRegistry),
            ("metrics", metrics, MetricsSender),
        ):
            if value is not None:
                instance(option, value, kind)
        instance("require_approval", require_approval, bool)
        if secagg is not None and secagg.name != name:
            raise UsageError(f"the node is named {name!r}, but its secagg party {secagg.name!r}")
        self.name = text("a node's name", name)
        self.data = data
        self.secagg = secagg
        self.policy = policy
        self.registry = registry
        self.require_approval = require_approval
        self.min_noise_multiplier = real("min_noise_multiplier", min_noise_multiplier)
        self.last_round = RoundRecord()
        self._clip = None if clip is None else real("clip", clip, above=True)
        self._max_weight = None if max_weight is None else whole("max_weight", max_weight, 1)
        self._plans = _by_name(plans)
        self._metrics = metrics
        self._device = _usable(device)
        self._states = StateStore(state)

    def run(
        self, request: TrainingRequest | bytes, *, abort: threading.Event | None = None
    ) -> TrainingReply:
        """Do one round. Whatever goes wrong comes back as a failure reply."""
        return self._run(request, abort, check_only=False)

    def check(self, request: TrainingRequest | bytes) -> TrainingReply:
        """Try the policy, plan, state and data against a request. Nothing is trained or spent."""
        return self._run(request, None, check_only=True)

    def contribute(
        self, secagg_request: bytes | None, values: Tensors, *, weight: int = 1, model: Any = None
    ) -> bytes:
        """The upload of `values` for a further aggregation, under the node's policy."""
        self._check_policy(secure=secagg_request is not None)
        joined = None if secagg_request is None else self._join(secagg_request, model)
        return Upload(detached(tensors("a node's values", values)), weight).sealed(joined)

    def _run(
        self, request: TrainingRequest | bytes, abort: threading.Event | None, check_only: bool
    ) -> TrainingReply:
        if not isinstance(request, TrainingRequest):
            try:
                request = TrainingRequest.from_bytes(request)
            except PeerError as error:
                log.exception("%s: the request cannot be read", self.name)
                return TrainingReply(node=self.name, round=0, **failure("read_request", error))
        node_round = NodeRound(self, request, Runner(self._device, self._metrics, abort))
        reply = node_round.run(check_only=check_only)
        if node_round.record.parameters is None:
            node_round.record.parameters = self.last_round.parameters
        self.last_round = node_round.record
        return reply

    def _join(self, secagg_request: bytes, model: Any) -> SecaggRound:
        if self.secagg is None:
            raise RefusalError("the node has no secagg party; send a plain request")
        joined = self.secagg.join(secagg_request, model=model)
        # Before any data counts: whether an upload fits a range tells the weight's or value's size.
        clips = [each.clip for each in joined.encoding.values() if each.clip is not None]
        for name, asked, agreed in (
            ("max_weight", joined.max_weight, self._max_weight),
            ("clip", min(clips, default=None), self._clip),
        ):
            if asked is not None and (agreed is None or asked < agreed):
                raise RefusalError(
                    f"the node has not agreed to {name}={asked}; open the round without it, or "
                    f"have the node's operator pass TrainingNode({name}=...)"
                )
        return joined

    def _check_policy(self, *, secure: bool) -> None:
        if secure and self.policy == "off":
            raise RefusalError("the node has secure aggregation off; send a plain request")
        if not secure and self.policy == "forced":
            raise RefusalError("the node forces secure aggregation, and sends nothing in the clear")


def _by_name(plans: Iterable[type[TrainingPlan]]) -> dict[str, type[TrainingPlan]]:
    classes = list(plans) if isinstance(plans, Iterable) else [plans]
    if not all(isinstance(plan, type) and issubclass(plan, TrainingPlan) for plan in classes):
        raise UsageError("a plan must be a subclass of TrainingPlan, not an instance")
    named = {plan.__name__: plan for plan in classes}
    if len(named) < len(set(classes)):
        raise UsageError("two plans have the same class name; requests could not tell them apart")
    return named


def _usable(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise UsageError(f"torch cannot use the device {device!r}: {error}") from error
