"""A node that trains: its data, its policy and its files."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import torch

from ..._base.checks import instance, real, text, whole
from ..._base.errors import PeerError, UsageError
from ..._base.files import PathLike, as_path, make_folder
from ..._codec.kinds import Kind, claimed_kind
from ..._native.base import Buffer
from ..._node.disclosure import MetricsAre
from ..._node.node import Node
from ..._parties.held_model import CheckedModel, HeldModel
from ..._protocol.handshake import REPLY_TO as HANDSHAKE_ASKS
from ..._torch.tensors import Tensors, detached, tensors
from ..._values.base import Snapshot
from .._failures import RefusalError, is_for_good
from .._fitting.loop import Runner
from .._plans.plan import TrainingPlan
from .._plans.registry import PlanRegistry
from .._streaming.stream import MetricsSender
from .._wire.messages import SumRequest, TrainingReply, TrainingRequest, Upload
from .attempt import NodeRecord, failure
from .gate import Gate, SecaggPolicy
from .kept import KeptStore, NodeFunction, run_name
from .later_sum import NodeSum, answer
from .resources import Resources
from .round import NodeRound
from .spending import UnbudgetedLedger
from .state import StateStore

log = logging.getLogger("secagg.training")

ASKS = (Kind.SIGNATURE_ASK, Kind.SHARES_ASK, Kind.SECOND_SUM_ASK, *HANDSHAKE_ASKS)


class TrainingNode:
    """Runs training requests on its own data. It keeps nothing in memory between calls.

    Its states and kept updates are in the folder `state`, and its replies beside its party's file.

    Args:
        secagg: the party that protects its uploads. The node obeys that party's `Rules`.
        policy: whether it takes secure requests only, plain ones only ("off"), or both.
        plans: the plans that a request may name. One sent as source must be approved in
            `registry`, unless `require_approval` is False.
        sums: the functions that a later sum may name. Each maps a `NodeUpdate` to tensors.
        min_noise_multiplier: it refuses to train with less noise of its own.
        clip, max_weight: it refuses a round that declares less, or declares any without them.
        tickets: anything else that all nodes must have seen alike, as the collector takes it.
        metrics: streams this node's own metrics, unless it has a budget. They go to its log too.

    Raises:
        UsageError: an option is bad, or does not go with the party's name or rules.
        StorageError: the folder cannot be made.
    """

    def __init__(
        self,
        name: str,
        data: Any,
        *,
        state: PathLike,
        secagg: Node | None = None,
        policy: SecaggPolicy = "forced",
        plans: Iterable[type[TrainingPlan]] = (),
        registry: PlanRegistry | None = None,
        require_approval: bool = True,
        sums: Mapping[str, NodeFunction] | None = None,
        min_noise_multiplier: float = 0.0,
        clip: float | None = None,
        max_weight: int | None = None,
        tickets: bytes = b"",
        metrics: MetricsSender | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        if policy not in get_args(SecaggPolicy):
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
        if secagg is not None and secagg.rules is not None and policy != "forced":
            raise UsageError("a node with rules sends nothing in the clear; leave policy out")
        instance("sums", sums or {}, Mapping)
        instance("tickets", tickets, bytes)
        if not all(map(callable, (sums or {}).values())):
            raise UsageError("sums must map names to functions of a NodeUpdate")
        self.name = text("a node's name", name)
        self.data = data
        self.secagg = secagg
        self.policy = policy
        self.registry = registry
        self.require_approval = require_approval
        self.sums = dict(sums or {})
        self.min_noise_multiplier = real("min_noise_multiplier", min_noise_multiplier)
        self.last_round = NodeRecord()
        self._clip = None if clip is None else real("clip", clip, above=True)
        self._max_weight = None if max_weight is None else whole("max_weight", max_weight, 1)
        self._plans = _by_name(plans)
        self._metrics = metrics
        self._device = usable_device(device)
        self._tickets = tickets
        self._folder = as_path(state)
        make_folder(self._folder)
        self._states = StateStore(self._folder)

    def handle(self, message: Buffer, abort: threading.Event | None = None) -> bytes:
        """Reply to any message of a collector (a request, later sum or follow-up) or a `Handshake`.

        Whatever goes wrong comes back as a failure reply. A secure message that the node has
        answered gets the same reply again, until it answers the next request.
        """
        kind = claimed_kind(message)
        if kind is not Kind.SUM_REQUEST and kind not in ASKS:
            return self._run(message, abort, is_trial=False)
        step = "answer" if kind in ASKS else "read_request"
        try:
            if kind in ASKS:
                reply, ended = self.answer(message), NodeRecord()
            else:
                later = NodeSum(self._resources(abort), SumRequest.from_bytes(message))
                reply = later.run()
                ended = later.attempt.record
        except Exception as error:
            for_good = kind in HANDSHAKE_ASKS and is_for_good(error)
            reply = self._failed(step, error)
            ended = NodeRecord(error=error, refused_for_good=for_good)
        # The rest of the record stays that of the round which this message follows.
        self.last_round = replace(
            self.last_round, error=ended.error, refused_for_good=ended.refused_for_good
        )
        return reply

    def run(
        self, request: TrainingRequest | bytes, *, abort: threading.Event | None = None
    ) -> TrainingReply:
        """Do one round. Whatever goes wrong comes back as a failure reply."""
        return TrainingReply.from_bytes(self._run(request, abort, is_trial=False))

    def check(self, request: TrainingRequest | bytes) -> TrainingReply:
        """Try a request against the policy, plan, state and, without rules, the data.

        Nothing is trained or spent.
        """
        return TrainingReply.from_bytes(self._run(request, None, is_trial=True))

    def answer(self, ask: Buffer) -> bytes:
        """As `Node.answer`. The values for a second sum come from the kept update.

        Raises:
            PeerError: the ask is damaged, or an answer could expose an update.
            UsageError: the node has secure aggregation off, or keeps no update for that request. Or
                a handshake needs a later release of `cryptography`.
        """
        return answer(self._resources(None), ask)

    def end_round(self) -> None:
        """Delete the kept update, as the next request would."""
        KeptStore(self._folder, run_name(self.secagg), None).clear()

    def contribute(
        self, secagg_request: bytes | None, values: Tensors, *, weight: int = 1, model: Any = None
    ) -> bytes:
        """The upload of `values` for a further aggregation, on a node without rules.

        Nothing ties it to the request that trained the values; `sums` does.

        Raises:
            UsageError: the node has rules, its policy forbids the request, or the round is spent.
            PeerError: the request is damaged, or is bound to another model.
        """
        gate = self._gate()
        gate.check_channel(secure=secagg_request is not None)
        if gate.rules is not None:
            raise RefusalError(
                "a node with rules joins only sums that are bound to its update; give it the "
                "function by TrainingNode(sums=...), and use TrainingCollector.open_sum"
            )
        own = detached(tensors("a node's values", values))
        if secagg_request is None:
            return Upload(own, weight).to_bytes()
        # No outbox here: the caller brings the values, so a second call is no repeated message.
        joined = gate.responder().node.join(secagg_request, model=model)
        gate.check_ranges(joined)
        return joined.protect(own, weight=weight)

    def trained_model(self) -> Tensors | None:
        """The last trained parameters, to send in the clear.

        Raises:
            UsageError: the node's policy forbids that.
        """
        self._gate().check_channel(secure=False)
        return self.last_round.parameters

    def _run(
        self, request: TrainingRequest | Buffer, abort: threading.Event | None, *, is_trial: bool
    ) -> bytes:
        if not isinstance(request, TrainingRequest):
            try:
                request = TrainingRequest.from_bytes(request)
            except PeerError as error:
                self.last_round = replace(self.last_round, error=error, refused_for_good=False)
                return self._failed("read_request", error)
        node_round = NodeRound(self._resources(abort), request, is_trial=is_trial)
        reply = node_round.run()
        record = node_round.attempt.record
        if record.parameters is None:
            record.parameters = self.last_round.parameters
        self.last_round = record
        return reply

    def _failed(self, step: str, error: Exception) -> bytes:
        log.error("%s: step %s failed", self.name, step, exc_info=error)
        return TrainingReply(node=self.name, round=0, **failure(step, error)).to_bytes()

    def _gate(self) -> Gate:
        return Gate(
            secagg=self.secagg,
            policy=self.policy,
            min_noise_multiplier=self.min_noise_multiplier,
            clip=self._clip,
            max_weight=self._max_weight,
            tickets=self._tickets,
        )

    def _held_model(self) -> HeldModel | None:
        return None

    def _resources(self, abort: threading.Event | None) -> Resources:
        gate, held = self._gate(), self._held_model()
        may_stream = gate.disclosure.metrics is not MetricsAre.WITHHELD
        return Resources(
            name=self.name,
            read_data=lambda: self.data,
            gate=gate,
            runner=Runner(self._device, self._metrics if may_stream else None, abort),
            plans=self._plans,
            registry=self.registry,
            require_approval=self.require_approval,
            sums=self.sums,
            states=self._states,
            held=held,
            kept=KeptStore(self._folder, run_name(self.secagg), held),
            ledger=UnbudgetedLedger(self._folder, self._states),
        )


class StudyNode(TrainingNode):
    """A node that holds its run's last model, so that a request need only bring a patch.

    It holds one for each run in its state folder or, given the folder `models`, one for all there.
    """

    def __init__(self, name: str, data: Any, *, models: Path | None = None, **options: Any) -> None:
        super().__init__(name, data, **options)
        self._models = models

    def hold(self, model: Snapshot) -> None:
        self._held_model().keep(model)

    def _held_model(self) -> HeldModel:
        if self._models is not None:
            make_folder(self._models)
            return HeldModel(self._models, run_name(None))
        return HeldModel(self._folder, run_name(self.secagg))


class PinnedNode(StudyNode):
    """A node of a pinned study, whose caller compares each request with that.

    Args:
        data: a function that reads the rows. It is not called for a request that is refused.
        model: the checked model. Without one, the node takes the server's, as a `StudyNode` does.
    """

    def __init__(
        self, name: str, data: Callable[[], Any], model: Snapshot | None, **options: Any
    ) -> None:
        super().__init__(name, data, **options)
        self._checked = model
        self._count: Callable[[], None] | None = None

    def handle_checked(
        self, request: TrainingRequest | Buffer, count: Callable[[], None], abort: threading.Event
    ) -> bytes:
        """As `handle`, for a request or later sum that follows from the study."""
        self._count = count
        if isinstance(request, TrainingRequest):
            return self._run(request, abort, is_trial=False)
        return self.handle(request, abort)

    def _gate(self) -> Gate:
        return replace(super()._gate(), count_for_study=self._count)

    def _held_model(self) -> HeldModel:
        return super()._held_model() if self._checked is None else CheckedModel(self._checked)

    def _resources(self, abort: threading.Event | None) -> Resources:
        return replace(super()._resources(abort), read_data=self.data, draws_in_secret=True)


def _by_name(plans: Iterable[type[TrainingPlan]]) -> dict[str, type[TrainingPlan]]:
    classes = list(plans) if isinstance(plans, Iterable) else [plans]
    if not all(isinstance(plan, type) and issubclass(plan, TrainingPlan) for plan in classes):
        raise UsageError("a plan must be a subclass of TrainingPlan, not an instance")
    named = {plan.__name__: plan for plan in classes}
    if len(named) < len(set(classes)):
        raise UsageError("two plans have the same class name; requests could not tell them apart")
    return named


def usable_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise UsageError(f"torch cannot use the device {device!r}: {error}") from error
