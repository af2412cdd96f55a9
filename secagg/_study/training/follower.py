"""A site's own working of a study: the request that must come next, and the state after its sum.

Nothing here reads a row, so each refusal can be explained to the server.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch

from ..._base.checks import quoted
from ..._base.errors import PeerError
from ..._native.base import Buffer
from ..._node.node import Node
from ..._parties.checked_mean import CheckedMean, checked_mean
from ..._protocol.request import Request
from ..._torch.tensors import Parameters, Tensors, under, views_of
from ..._values.base import Base, Snapshot
from ..._values.patch import Patch
from ...federation import History, Round, RoundContext
from ...federation._round import AskedSum
from ...federation._steps import TRAINING
from ...federation._strategies import controls_in
from ...training import TrainingRequest, TrainingResult
from ...training._wire.layout import OPTIMIZER, upload_like, uploaded_model
from ...training._wire.messages import TRAIN_TAG, SumRequest, binding, joint_noise
from ...training._wire.origin import SumOrigin
from ...training._wire.packing import Packing
from ..requests import (
    check_binding,
    check_exact_sum,
    check_layout,
    check_name,
    check_width,
    signed_request_in,
)
from ..state import StudyState, bound_to
from .course import MODEL, PREPARE_TAG, STRATEGY, Course, counted_after, snapshot_of
from .settings import CHECKED_STRATEGIES

SCORE_TAG = "validate"
# With `check_model = false`, the server fills in these fields of a request.
_UNCHECKED_FIELDS = ("model_digest", "packing", "state_id", "states")
# These carry the model and the sum, and so are not compared as settings.
_CARRIED_FIELDS = ("parameters", "aux", "secagg", "patch", "origin")
_WEIGHTED_SUMS = ("clipped/mean",)  # of the built-in strategies' later sums


class Follower:
    """`roles` are those of the site's `Consent`. All methods raise `PeerError` to refuse."""

    def __init__(self, course: Course, roles: Mapping[str, Any], node: Node) -> None:
        self._course, self._training, self._node = course, course.training, node
        self._trainable = tuple(roles["trainable"])
        self._roles = Parameters(
            {}, frozen=roles["frozen"], buffers=roles["buffers"], tied=roles["tied"]
        )

    def check_preparation(
        self, state: StudyState, request: Request, tickets: Mapping[str, str]
    ) -> None:
        features = self._course.features
        if features is None or self._course.round_of(state) >= 0:
            raise PeerError("the study has no sum of that kind at this point")
        like, bound = features.sums_like(), bound_to(state, tickets)
        check_exact_sum(request, 0, PREPARE_TAG, like, bound, self._course.default_bits)

    def checked_request(
        self, state: StudyState, given: TrainingRequest, signed: Request, tickets: Mapping[str, str]
    ) -> TrainingRequest:
        """Return the request to run. If models are checked, no part of it is the server's."""
        if not self._training.check_model:
            return self._with_servers_model(state, given, signed)
        own = self._next_request(state, train=given.train)
        _check_settings(given, own, _CARRIED_FIELDS)
        self._check_signed(state, own, signed, tickets)
        return replace(own, secagg=given.secagg)

    def check_later_sum(self, asked: SumRequest) -> None:
        strategy = self._training.strategy_name
        is_its_own = strategy not in CHECKED_STRATEGIES and asked.function.startswith(
            f"{strategy}/"
        )
        if not is_its_own or asked.weighted != (asked.function in _WEIGHTED_SUMS):
            raise PeerError(f"the study has no such sum as {asked.function!r}, with those weights")
        bits = self._training.bits if asked.function.endswith("/mean") else None
        signed = Request.parse(asked.secagg or b"", self._node.session)
        check_width(signed.layout, bits or self._course.default_bits, None)

    def after(self, state: StudyState, message: Buffer, tickets: Mapping[str, str]) -> StudyState:
        """The next state, if the patch is the sum of the very request that this one calls for.

        Raises:
            LacksModelError: the site has no key to check the patch with.
        """
        if not self._training.check_model:
            raise PeerError("in this study, no state follows from a patch")
        patch = Patch(message)
        signed = signed_request_in(patch)
        if self._course.round_of(state) < 0:
            self.check_preparation(state, signed, tickets)
            assert self._course.features is not None
            like = Snapshot.copy_of(self._course.features.sums_like())
            sums = checked_mean(patch, like, self._node).result.sum
            return self._course.after_preparing(state, sums)
        own = self._next_request(state, train=True)
        self._check_signed(state, own, signed, tickets)
        return self._after_training(state, own, patch)

    def _next_request(self, state: StudyState, *, train: bool) -> TrainingRequest:
        model, counted = state.part(MODEL), state.facts["counted"]
        parameters, packing, aux = self._roles.with_values(views_of(model)), Packing(), {}
        if train:
            packing = Packing.agreed(parameters, "sized" if self._training.bits else "noised")
        if train and self._training.strategy_name == "scaffold":
            aux = dict(controls_in(views_of(state.part(STRATEGY)), parameters, self._trainable))
        return replace(
            self._settings(self._course.round_of(state) + train, train=train),
            parameters=parameters,
            model_digest=model.digest.hex(),
            packing=packing,
            aux=aux,
            states=counted,
            state_id=counted.get(self._node.name),
        )

    def _settings(self, round: int, *, train: bool) -> TrainingRequest:
        """A request with all that the study's file fixes."""
        course, training = self._course, self._training
        if not int(train) <= round <= training.rounds:
            raise PeerError(f"the study trains in rounds 1 to {training.rounds}, after any scaling")
        if not train and training.noise is not None:
            raise PeerError("the study has noise, and so no scores")
        args = course.args(round if train else None)
        if training.is_joint:  # The sites send a gradient, and the server takes the step.
            args = replace(args, learning_rate=1.0)
        return TrainingRequest(
            round=round,
            plan=course.plan_name,
            parameters={},
            model_args=course.model_args,
            args=args,
            train=train,
            upload_update=not train or training.strategy_name in CHECKED_STRATEGIES,
            report=True,
            spoilable_metrics=True,
            pooled_metrics=True,
        )

    def _with_servers_model(
        self, state: StudyState, given: TrainingRequest, signed: Request
    ) -> TrainingRequest:
        if self._course.round_of(state) < 0:
            raise PeerError("the study's columns must be scaled first")
        own = self._settings(given.round, train=given.train)
        _check_settings(given, own, (*_CARRIED_FIELDS, *_UNCHECKED_FIELDS))
        if bool(given.aux) != (given.train and self._training.strategy_name == "scaffold"):
            raise PeerError("the request's aux vars are not those of the study's strategy")
        self._check_sum(own, signed)
        return given

    def _check_sum(self, own: TrainingRequest, signed: Request) -> None:
        check_name(signed, own.round, TRAIN_TAG if own.train else SCORE_TAG)
        noise = (joint_noise(own) or self._course.noise) if own.train else None
        bits = self._training.bits if own.train and own.upload_update else None
        check_width(signed.layout, None if noise else bits or self._course.default_bits, noise)

    def _check_signed(
        self, state: StudyState, own: TrainingRequest, signed: Request, tickets: Mapping[str, str]
    ) -> None:
        self._check_sum(own, signed)
        like = upload_like(own)
        base = Base.of(own.packing.base_in(state.part(MODEL), uploaded_model(own)))
        scales = state.facts["scales"].get(TRAINING) if own.train else None
        check_layout(signed.layout, like.values, like.aux or None, base, scales)
        if signed.base_digest != base.digest:
            raise PeerError("the request's base is not the model that this site has checked")
        check_binding(signed, binding(own, bound_to(state, tickets)))

    def _after_training(self, state: StudyState, own: TrainingRequest, patch: Patch) -> StudyState:
        start = state.part(MODEL)
        origin = SumOrigin(start.digest.hex(), own.packing)
        checked = checked_mean(patch, origin.base(patch, start), self._node)
        result = checked.result
        if result.skipped:
            raise PeerError(f"the patch leaves out the second sum of {quoted(result.skipped, 3)}")
        if own.aux and result.aux is None:
            raise PeerError("the patch leaves out the sum of the control variates")
        model = origin.model(checked.model, start)
        strategy: Tensors = {}
        if self._training.strategy_name != "fedavg":
            model, strategy = self._stepped(state, own, _Replay(own, checked, model))
        facts = {
            "scales": {TRAINING: result.scales} if result.scales else {},
            "counted": counted_after(state, result.nodes, result.digest),
        }
        return self._course.after_training(state, model, strategy, facts)

    def _stepped(
        self, state: StudyState, own: TrainingRequest, replay: "_Replay"
    ) -> tuple[Snapshot, dict[str, torch.Tensor]]:
        """Run the very strategy that the server has run. Return the model, and its own tensors."""
        names = tuple(node.name for node in self._node.session.nodes)
        round = Round(
            RoundContext(own.round, names, History(1), {}, self._training.seed),
            replay,
            own,
            cohort=names,
            trainable=self._trainable,
            state=views_of(state.part(STRATEGY)),  # These strategies change no tensor in place.
            bits=self._training.bits,
        )
        model = self._training.strategy(round)
        return snapshot_of(self._roles.with_values(model)), round.state


class _Replay:
    """Gives a strategy the result that the server's collector gave it, from the checked sum."""

    def __init__(self, own: TrainingRequest, checked: CheckedMean, mean: Snapshot) -> None:
        self._own, self._result, self._mean = own, checked.result, mean

    def train(self, request: TrainingRequest) -> TrainingResult:
        own, result, mean = self._own, self._result, views_of(self._mean)
        return TrainingResult(
            parameters=mean,
            change=own.packing.unpack_change(_in_torch(result.change), own.parameters, mean),
            aux=under(OPTIMIZER, _in_torch(result.aux or {})),
            metrics={},
            samples=result.total_weight,
            nodes=result.nodes,
            state_ids={},
        )

    def gather(self, asked: AskedSum) -> Tensors:
        raise NotImplementedError("a strategy that sites can check asks for no later sum")


def _in_torch(arrays: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(np.asarray(each)) for name, each in arrays.items()}


def _check_settings(given: TrainingRequest, own: TrainingRequest, apart: tuple[str, ...]) -> None:
    """Name the first field in which the request departs from the study."""
    for name, asked in asdict(given.args).items():
        if asked != (agreed := asdict(own.args)[name]):
            raise PeerError(f"the request has {name}={asked!r}, and the study has {agreed!r}")
    for name in (each.name for each in fields(own) if each.name not in apart):
        # As texts too, since 1, 1.0 and True are equal, and a plan can tell them apart.
        asked, agreed = getattr(given, name), getattr(own, name)
        if asked != agreed or (name == "model_args" and repr(asked) != repr(agreed)):
            raise PeerError(f"the request's {name} is not what follows from the study")
