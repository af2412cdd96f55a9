"""The one way from a request to an upload: past the node's policy, and its rules' enforcer."""

from dataclasses import dataclass
from typing import Any, Literal

from ... import Node, Rules, SecaggRound
from ..._base.errors import PeerError
from ..._node.guard import Task, check_plain, check_ranges
from ..._node.node import Admitted, admit
from .._failures import RefusalError
from .._tensors import Tensors
from .._wire.messages import TrainingRequest

Policy = Literal["off", "allowed", "forced"]


@dataclass(frozen=True, kw_only=True)
class Gate:
    """A `TrainingNode`'s own options, beside the rules that its `secagg` party keeps."""

    secagg: Node | None
    policy: Policy
    min_noise_multiplier: float
    clip: float | None
    max_weight: int | None
    tickets: bytes

    @property
    def rules(self) -> Rules | None:
        return None if self.secagg is None else self.secagg.rules

    @property
    def has_budget(self) -> bool:
        return self.rules is not None and self.rules.budget is not None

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
        is_local = privacy is not None and request.packing.mode != "joint"
        if request.train and (privacy.noise_multiplier if privacy and is_local else 0) < least:
            raise RefusalError(
                f"the node trains only with differential privacy, at noise_multiplier={least:g} "
                "or more; set args.privacy to a DifferentialPrivacy"
            )

    def party(self) -> Node:
        if self.secagg is None:
            raise RefusalError("the node has no secagg party; send a plain request")
        return self.secagg

    def admit(self, request: bytes, task: Task, model: Any, base: Tensors | None) -> Admitted:
        try:
            admitted = admit(self.party(), request, task, model=model, base=base)
        except PeerError as error:
            if self.rules is None:
                raise
            raise RefusalError(str(error)) from error
        self._check_ranges(admitted.joined)
        return admitted

    def _check_ranges(self, joined: SecaggRound) -> None:
        rules = self.rules
        clip = self.clip or (rules.clip if rules else None)
        max_weight = self.max_weight or (rules.max_weight if rules else None)
        try:
            check_ranges(joined, clip, max_weight, or_wider=True)
        except PeerError as error:
            raise RefusalError(str(error)) from None
