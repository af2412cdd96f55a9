"""All that a node brings to a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..._parties.held_model import HeldModel
from .._failures import PlanError, RefusalError
from .._fitting.loop import Runner
from .._plans.plan import TrainingPlan
from .._plans.registry import PlanRegistry, check_approved, run_source
from .._wire.messages import TrainingRequest
from .gate import Gate
from .kept import KeptStore, NodeFunction
from .spending import UnbudgetedLedger
from .state import StateStore


@dataclass(frozen=True, kw_only=True, repr=False)
class Resources:
    """With `draws_in_secret`, a request without a seed gets its draws from the operating system."""

    name: str
    read_data: Callable[[], Any]
    gate: Gate
    runner: Runner
    plans: Mapping[str, type[TrainingPlan]]
    registry: PlanRegistry | None
    require_approval: bool
    sums: Mapping[str, NodeFunction]
    states: StateStore
    held: HeldModel | None
    kept: KeptStore
    ledger: UnbudgetedLedger
    draws_in_secret: bool = False

    def plan_class(self, request: TrainingRequest) -> type[TrainingPlan]:
        if request.source is None:
            if request.plan not in self.plans:
                raise RefusalError(f"the node has no plan named {request.plan!r}")
            return self.plans[request.plan]
        if self.require_approval:
            check_approved(self.registry, request.source)
        found = getattr(run_source(request.source), request.plan, None)
        if not (isinstance(found, type) and issubclass(found, TrainingPlan)):
            raise PlanError(f"the source defines no TrainingPlan named {request.plan!r}")
        return found
