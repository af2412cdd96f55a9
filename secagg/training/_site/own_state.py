"""What one of a node's states holds, and how a round uses it. `state.py` stores the states."""

import logging

import torch

from ..._node.disclosure import Disclosure, StateIs
from ..._torch.tensors import Tensors, detached, prefixed, under
from .._failures import PlanError, RefusalError
from .._plans.plan import TrainingPlan, tagged
from .._plans.state_dicts import load_into

log = logging.getLogger("secagg.training")

_PERSISTENT, _OPTIMIZER = "persistent/", "optimizer/"
_UPDATES = "updates"
_UNNOISED = "unnoised"  # present if the state has learned from rows without DP-SGD under a budget


class OwnState:
    """The layers, the optimizer's moments and the control variates that stay on a node."""

    def __init__(self, tensors: Tensors, disclosure: Disclosure) -> None:
        self.tensors = dict(tensors)
        self._is_opaque = disclosure.state is StateIs.SHARED_AND_OPAQUE

    @property
    def updates(self) -> int:
        """The optimizer's steps in all earlier rounds."""
        return int(self.tensors.get(_UPDATES, 0))

    @property
    def optimizer(self) -> Tensors:
        return under(_OPTIMIZER, self.tensors)

    def mark_unnoised(self) -> None:
        self.tensors[_UNNOISED] = torch.tensor(True)

    def check_fit_for_dp_sgd(self) -> None:
        if self._is_opaque and _UNNOISED in self.tensors:
            raise RefusalError(
                "the state holds layers or moments that were trained without DP-SGD or before the "
                "budget, through which one row could move every gradient; start afresh, with no "
                "state_ids"
            )

    def load_persistent(self, plan: TrainingPlan) -> None:
        """Put the persistent layers into the plan's model."""
        kept = under(_PERSISTENT, self.tensors)
        if not kept:
            return
        try:
            load_into(plan.model, kept, tagged(plan, "persistent"), "the persistent parameters")
        except PlanError:
            if not self._is_opaque:
                raise
            # A round that failed in secret stored no layers, so a refusal would show which it was.
            log.exception("the state does not fit this request, so its layers start afresh")
            self._forget(_PERSISTENT, _OPTIMIZER)

    def move_on(self, plan: TrainingPlan, optimizer: Tensors, updates: int) -> None:
        """Take in a round's training, of so many further steps."""
        self._forget(_OPTIMIZER)
        self.tensors |= prefixed(_OPTIMIZER, optimizer)
        self.tensors |= prefixed(_PERSISTENT, detached(tagged(plan, "persistent")))
        self.tensors[_UPDATES] = torch.tensor(self.updates + updates)

    def _forget(self, *prefixes: str) -> None:
        self.tensors = {n: each for n, each in self.tensors.items() if not n.startswith(prefixes)}
