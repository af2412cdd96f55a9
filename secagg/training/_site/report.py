"""What a node measures in a round, and how much of that goes into its reply."""

import logging
import math
from typing import Any

from torch.utils.data import DataLoader

from ..._base.checks import quoted
from ..._node.disclosure import FailureIs, MetricsAre
from ..._torch.tensors import Tensors, difference
from .._dpsgd.snapshot import PlanSnapshot
from .._failures import AbortError, PlanError
from .._plans.modes import keeping_modes
from .._plans.plan import TrainingPlan
from .._scoring.pooling import Sums
from .._scoring.scores import unknown_metric
from .._scoring.validation import evaluate
from .._wire.args import JointPrivacy
from .._wire.layout import (
    MAX_METRIC_TOTAL,
    fits_in_sum,
    is_noised,
    metric_names,
    metrics_tensors,
    sum_sizes,
    unused_parts,
)
from .._wire.messages import TrainingRequest, Upload
from .attempt import Attempt, reason
from .draws import seed_for_scoring
from .resources import Resources

log = logging.getLogger("secagg.training")


class Report:
    """`metrics` and `sums` go into the upload, `fields` into the reply, and all into the record."""

    def __init__(self, own: Resources, request: TrainingRequest, attempt: Attempt) -> None:
        self.metrics: dict[str, tuple[float, int]] = {}
        self.sums: dict[str, Sums] = {}
        self.fields: dict[str, Any] = {}
        self._own, self._request, self._attempt = own, request, attempt
        self._record, self._disclosure = attempt.record, own.gate.disclosure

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
        snapshot = PlanSnapshot(plan) if privacy else None
        # Without a report, nothing else could tell the aggregator of a mistyped metric.
        must_tell_mistakes = not (request.train or request.report)
        try:
            must_score = self._disclosure.metrics is MetricsAre.SPOILED_IF_MISSING
            seed_for_scoring(plan, held_out, request, self._own.name)
            with keeping_modes(plan.model):
                found = evaluate(
                    plan, held_out, args.metrics, self._own.runner, must_score=must_score
                )
            if found.unknown and must_tell_mistakes:
                raise unknown_metric(found.unknown[0])
        except (Exception, SystemExit) as error:
            is_mistake = isinstance(error, PlanError) and must_tell_mistakes
            if is_mistake or isinstance(error, AbortError):
                raise
            log.exception("%s: validating the %s model failed", self._own.name, model)
            self._record.validation_error = error
            self._unscored(f"its validation failed: {reason(error)[:1000]}")
            return
        finally:
            if snapshot is not None:
                snapshot.restore()
        self._record.validated_rows += found.rows
        self._record.doubt = self._record.doubt or found.doubt
        for name, (value, defined) in found.scores.items():
            self.measure(f"{model}/{name}", value, defined)
        for name, sums in found.sums.items():
            self._pool(f"{model}/{name}", sums)
        if found.unknown:
            why = str(unknown_metric(found.unknown[0]))
            log.warning("%s: %s", self._own.name, why)
            self._unscored(why[:1000])

    def measure(self, name: str, value: float, rows: int) -> None:
        log.info("%s, round %d: %s = %.6g", self._own.name, self._request.round, name, value)
        self._record.metrics[name] = value
        self._own.runner.report(name, value, self._request.round)
        if self._disclosure.metrics is not MetricsAre.WITHHELD:
            self.metrics[name] = value, rows

    def check_unsent(self, trained: Tensors, received: Tensors) -> None:
        """Warn of tensors that training has moved, and that a sum with noise leaves unchanged."""
        if not is_noised(self._request):
            return
        fixed, unsent = set(self._request.packing.fixed), []
        for name, before in received.items():
            # BatchNorm counts its batches, but by default never reads that count.
            is_whole = not before.is_floating_point() and not name.endswith("num_batches_tracked")
            if (name in fixed or is_whole) and difference(trained[name], before).any():
                unsent.append(name)
        if unsent:
            self.doubt(
                f"training moves {quoted(unsent, 3)}, but a round with noise keeps integers, and "
                "what init_model freezes, as they were; make those trainable floats, or persistent"
            )

    def doubt(self, warning: str) -> None:
        """For the node's operator. The server is not told."""
        self._record.doubt = warning
        log.warning("%s: %s", self._own.name, warning)

    def spoiled(self, upload: Upload) -> list[str]:
        """The upload's aux vars that must go as random words."""
        if self._must_spoil():
            return metrics_tensors(upload)
        if self._disclosure.metrics is MetricsAre.SPOILED_IF_MISSING:
            return unused_parts(self._request, upload, self.metrics, self.sums)
        return []

    def tell_epsilon(self) -> None:
        """A budget's total is always told. A node without one tells its own count if asked."""
        step, privacy = self._attempt.step, self._request.args.privacy
        epsilon = None if step is None else step.permit.epsilon_with_upload()
        is_told = epsilon is not None or self._request.report
        if epsilon is None:
            epsilon = self._own.ledger.epsilon(privacy.delta if privacy else None)
        if epsilon is None:
            return
        if self._request.train:
            self.measure("privacy/epsilon", epsilon, 0)
        if is_told:
            self.fields["epsilon"] = epsilon

    def _must_spoil(self) -> bool:
        """Whether the upload's metrics must go as random words, because a score is missing."""
        asked, step = metric_names(self._request), self._attempt.step
        if not asked or step is None:
            return False
        unfit = [n for n in asked if n in self.metrics and not fits_in_sum(*self.metrics[n])]
        if not unfit and self._record.validation_error is None:
            return False
        if not step.must_spoil(has_zero_words=self._request.spoilable_metrics):
            return False
        if self._record.validation_error is None:
            self._record.validation_error = PlanError(f"{unfit[0]!r} is NaN or too large to sum")
        log.error(
            "%s: its metrics are spoiled, which counts as a failure: %s",
            self._own.name,
            self._record.validation_error,
        )
        return True

    def _pool(self, name: str, sums: Sums) -> None:
        """Send sums in place of the node's own figure. Both would be two equations about it."""
        if self._disclosure.metrics is MetricsAre.WITHHELD or name not in sum_sizes(self._request):
            return
        rows = int(sums[0])
        if sums.max() < MAX_METRIC_TOTAL:
            self.metrics[name], self.sums[name] = (0.0, rows), sums
        else:
            self.metrics[name] = math.inf, rows

    def _unscored(self, why: str) -> None:
        if self._request.report and self._disclosure.failure is FailureIs.EXPLAINED:
            self.fields.setdefault("reason", why)
