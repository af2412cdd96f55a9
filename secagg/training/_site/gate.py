"""A training node's own options on what it joins. They are checked beside its party's rules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..._base.errors import PeerError, RuleError
from ..._node.disclosure import Disclosure, disclosure_of
from ..._node.guard import check_plain, check_ranges
from ..._node.node import Node
from ..._node.round import SecaggRound
from ..._node.rules import Rules
from ..._node.task import Task
from ..._parties.responder import Answered, Responder, SpentError, Step
from .._failures import OneRefusalError, RefusalError
from .._wire.messages import TrainingRequest

SecaggPolicy = Literal["off", "allowed", "forced"]


@dataclass(frozen=True, kw_only=True)
class Gate:
    """The options of `TrainingNode` that have the same names, and `Task.count_for_study`."""

    secagg: Node | None
    policy: SecaggPolicy
    min_noise_multiplier: float
    clip: float | None
    max_weight: int | None
    tickets: bytes
    count_for_study: Callable[[], None] | None = None

    @property
    def rules(self) -> Rules | None:
        return None if self.secagg is None else self.secagg.rules

    @property
    def disclosure(self) -> Disclosure:
        return disclosure_of(self.rules)

    def check_channel(self, *, secure: bool) -> None:
        if secure and self.policy == "off":
            raise RefusalError("the node has secure aggregation off; send a plain request")
        if not secure and self.policy == "forced":
            raise RefusalError("the node forces secure aggregation, and sends nothing in the clear")
        if not secure:
            check_plain(self.rules)

    def check_noise(self, request: TrainingRequest) -> None:
        """Only local DP-SGD counts: a share of a sum's noise relies on the other nodes."""
        least, privacy = self.min_noise_multiplier, request.args.privacy
        own_noise = 0.0
        if privacy is not None and request.packing.mode != "joint":
            own_noise = privacy.noise_multiplier
        if request.train and own_noise < least:
            raise RefusalError(
                f"the node trains only with differential privacy, at noise_multiplier={least:g} "
                "or more; set args.privacy to a DifferentialPrivacy"
            )

    def responder(self) -> Responder:
        if self.secagg is None:
            raise RefusalError("the node has no secagg party; send a plain request")
        return Responder(self.secagg)

    def admit(self, request: bytes, task: Task, model: Any, base: Any) -> Step | Answered:
        try:
            step = self.responder().admit(request, task, model=model, base=base)
        except RuleError as error:
            raise RefusalError(str(error)) from error
        except PeerError as error:
            if self.rules is None and not isinstance(error, SpentError):
                raise  # Such a node takes the request for damaged, and not for an attack.
            raise OneRefusalError(str(error)) from error
        if isinstance(step, Step):
            self.check_ranges(step.joined)
        return step

    def check_ranges(self, joined: SecaggRound) -> None:
        clip, max_weight = self.clip, self.max_weight
        if self.rules is not None:
            clip, max_weight = clip or self.rules.clip, max_weight or self.rules.max_weight
        try:
            check_ranges(joined, clip, max_weight, or_wider=True)
        except PeerError as error:
            raise RefusalError(str(error)) from None
