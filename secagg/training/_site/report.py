"""What a node measures in a round, and how much of that goes into its reply."""

import logging
from typing import Any

from torch.utils.data import DataLoader

from .._dpsgd.snapshot import Snapshot
from .._failures import AbortError, PlanError
from .._plans.plan import TrainingPlan
from .._scoring.validation import evaluate
from .._wire.args import JointPrivacy
from .._wire.messages import TrainingRequest
from .resources import Resources
from .steps import NodeRecord, reason

log = logging.getLogger("secagg.training")


class Report:
    """`metrics` are for the upload, and `fields` for the reply. The node's `record` gets all."""

    def __init__(self, own: Resources, request: TrainingRequest, record: NodeRecord) -> None:
        self.metrics: dict[str, tuple[float, int]] = {}
        self.fields: dict[str, Any] = {}
        self._own, self._request, self._record = own, request, record

    def validate(self, model: str, plan: TrainingPlan, held_out: DataLoader[Any] | None) -> None:
        """Score the "global" or the "local" model, if the request wants that."""
        request, args = self._request, self._request.args
        privacy = args.privacy if request.train else None
        if model == "global":
            is_wanted = args.validate_global or not request.train
        else:  # Under joint DP-SGD only the aggregator changes the model.
            is_wanted = args.validate_local and not isinstance(privacy, JointPrivacy)
        if not is_wanted:
            return
        if held_out is None:
            log.info("%s has no held-out rows, so it is missing from the scores", self._own.name)
            self._unscored("the node has no held-out rows")
            return
        # Some layers adapt while they are scored, and would carry held-out rows into the model.
        snapshot = Snapshot(plan) if privacy else None
        try:
            scores, rows = evaluate(plan, held_out, args.metrics, self._own.runner)
        except (Exception, SystemExit) as error:
            # Without a report, nothing else could tell the aggregator of a mistyped metric.
            is_mistake = isinstance(error, PlanError) and not (request.train or request.report)
            if is_mistake or isinstance(error, AbortError):
                raise
            log.exception("%s: validating the %s model failed", self._own.name, model)
            self._record.validation_error = error
            self._unscored(f"its validation failed: {reason(error)[:1000]}")
            return
        finally:
            if snapshot is not None:
                snapshot.restore()
        self._record.validated_rows += rows
        for name, (value, defined) in scores.items():
            self.measure(f"{model}/{name}", value, defined)

    def tell_epsilon(self) -> None:
        rules, privacy = self._own.gate.rules, self._request.args.privacy
        budget = rules.budget if rules else None
        delta = privacy.delta if privacy else None
        epsilon = budget.spent if budget else self._own.spending.epsilon(delta)
        if epsilon is None:
            return
        if self._request.train:
            self.measure("privacy/epsilon", epsilon, 0)
        if self._request.report or budget:
            self.fields["epsilon"] = epsilon

    def measure(self, name: str, value: float, rows: int) -> None:
        log.info("%s, round %d: %s = %.6g", self._own.name, self._request.round, name, value)
        self._record.metrics[name] = value
        self._own.runner.report(name, value, self._request.round)
        if not self._own.gate.has_budget:
            self.metrics[name] = value, rows

    def _unscored(self, why: str) -> None:
        # Under rules a failure must not be free to read.
        if self._request.report and self._own.gate.rules is None:
            self.fields.setdefault("reason", why)
