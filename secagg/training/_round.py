"""One training round on a node: a list of named steps."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

from .. import SecaggRound
from .._node.accounting import Cost, epsilon_of
from ._corrections import FedProx, ScaffoldCorrection
from ._data import make_loader, row_count, split_rows
from ._failures import AbortError, PlanError, RefusalError, public_reason
from ._layout import build_upload
from ._loop import Runner, train
from ._messages import MAX_REASON, TRAIN_TAG, Outcome, TrainingReply, TrainingRequest, binding
from ._plan import TrainingPlan, build_plan, call_hook, has_batch_norm, has_hook, load_into, tagged
from ._privacy import PrivateTraining
from ._registry import check_approved, run_source
from ._seeds import derive_seed, seeded
from ._state import prefixed, under
from ._tensors import detached
from ._validation import evaluate

if TYPE_CHECKING:
    from ._node import TrainingNode

log = logging.getLogger("secagg.training")

AGGREGATION_STEPS = ("join", "precompute", "protect")


@dataclass(repr=False, eq=False)
class RoundRecord:
    """What a node knows of its last round. None of it leaves the node."""

    parameters: dict[str, torch.Tensor] | None = None
    samples: int = 0
    samples_seen: int = 0
    validated_rows: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    error: BaseException | None = None


class NodeRound:
    def __init__(self, node: "TrainingNode", request: TrainingRequest, runner: Runner) -> None:
        self.record = RoundRecord()
        self._node, self._request, self._args, self._runner = node, request, request.args, runner
        self._cleanup = ExitStack()
        self._secagg: SecaggRound | None = None
        self._scaffold: ScaffoldCorrection | None = None
        self._aux: dict[str, torch.Tensor] = {}
        self._metrics: dict[str, tuple[float, int]] = {}
        self._upload = b""
        self._state_id = request.state_id

    def run(self, *, check_only: bool = False) -> TrainingReply:
        steps: list[Callable[[], None]] = [
            self.check_policy,
            self.join,
            self.load_plan,
            self.load_state,
            self.merge_parameters,
            self.take_aux,
            self.split_data,
        ]
        if not check_only:
            steps += [self.precompute, self.validate_global]
            if self._request.train:
                steps += [self.train, self.collect_aux, self.validate_local]
                steps += [self.protect, self.save_state]
            else:
                steps += [self.protect]
        return self._reply_after(steps)

    def check_policy(self) -> None:
        self._node._check_policy(secure=self._request.secagg is not None)
        least, privacy = self._node.min_noise_multiplier, self._args.privacy
        if self._request.train and (privacy.noise_multiplier if privacy else 0) < least:
            raise RefusalError(
                f"the node trains only with differential privacy, at noise_multiplier={least:g} "
                "or more; set args.privacy"
            )

    def join(self) -> None:
        request = self._request
        if request.secagg is None:
            return
        joined = self._node._join(request.secagg, binding(request))
        # A seeded round repeats its update exactly, and two cohorts' sums would then give it away.
        if joined.round != request.round or (request.train and joined.tag != TRAIN_TAG):
            raise RefusalError(
                f"the sum must have the request's round and, to train, the tag {TRAIN_TAG!r}"
            )
        if joined.spent:
            raise RefusalError("the node has already protected an upload for this round")
        self._secagg = joined

    def load_plan(self) -> None:
        request, node = self._request, self._node
        if request.source is None:
            found: Any = node._plans.get(request.plan)
            if found is None:
                raise RefusalError(f"the node has no plan named {request.plan!r}")
        else:
            if node.require_approval:
                check_approved(node.registry, request.source)
            found = getattr(run_source(request.source), request.plan, None)
            if not (isinstance(found, type) and issubclass(found, TrainingPlan)):
                raise PlanError(f"the source defines no TrainingPlan named {request.plan!r}")
        if self._args.seed is not None:
            seed = derive_seed(self._args.seed, node.name, request.round)
            self._cleanup.enter_context(seeded(seed, self._runner.device))
        self._plan = build_plan(found, request.model_args)
        self._plan.model.to(self._runner.device)

    def load_state(self) -> None:
        self._state = self._node._states.load(self._request.state_id, self._request.plan)

    def merge_parameters(self) -> None:
        self._plan.load_shared_parameters(self._request.parameters)
        if kept := under("persistent/", self._state):
            expected = tagged(self._plan, "persistent")
            load_into(self._plan.model, kept, expected, "the persistent parameters")

    def take_aux(self) -> None:
        if self._request.aux and self._request.train:
            self._scaffold = ScaffoldCorrection(self._plan, self._request.aux, self._state)

    def split_data(self) -> None:
        plan, args, node = self._plan, self._args, self._node
        training = held_out = call_hook(plan, "training_data", node.data)
        rows: tuple[list[int] | None, list[int] | None] = None, []
        if has_hook(plan, "validation_data"):
            held_out, rows = call_hook(plan, "validation_data", node.data), (None, None)
        elif args.validation_ratio:
            rows = split_rows(row_count(training), args.validation_ratio, node.name)
        batch_norm = has_batch_norm(plan.model)  # It may fail on a last batch of one row.
        self._training: DataLoader[Any] | None = make_loader(
            training, args.batch_size, training=True, rows=rows[0], avoid_single_row=batch_norm
        )
        self._held_out = make_loader(held_out, args.batch_size, training=False, rows=rows[1])
        self.record.samples = row_count(self._training)

    def precompute(self) -> None:
        """Joye-Libert's powers are most of its cost. LOM's masks are cheapest made in one pass."""
        if self._secagg is None or self._node.secagg is None:
            return
        if self._node.secagg.session.scheme == "lom":
            return
        wanted = [True]

        def stop_with_the_round(*progress: int) -> None:
            if not wanted:
                raise AbortError("the round has ended")

        pool = self._cleanup.enter_context(ThreadPoolExecutor(1))
        self._cleanup.callback(wanted.clear)
        # Should this fail, `protect` does the work itself and reports the cause.
        pool.submit(self._secagg.precompute, progress=stop_with_the_round)

    def validate_global(self) -> None:
        if self._args.validate_global or not self._request.train:
            self._validate("global")

    def train(self) -> None:
        if self._training is None:
            raise PlanError("the node has no training rows; lower validation_ratio or add data")
        args, state = self._args, self._state
        corrections = [FedProx(self._plan, args.fedprox_mu)] if args.fedprox_mu else []
        privacy = PrivateTraining(self._plan, self._training, args) if args.privacy else None
        earlier_updates = int(state.get("updates", 0))
        trained = train(
            self._plan,
            self._training,
            args,
            self._runner,
            corrections=[*corrections, *filter(None, [self._scaffold])],
            privacy=privacy,
            first_step=earlier_updates,
        )
        self.record.parameters = self._plan.shared_parameters()
        self.record.samples_seen = trained.samples_seen
        self._measure("train/loss", trained.mean_loss, self.record.samples)
        state["updates"] = torch.tensor(earlier_updates + trained.updates)
        if privacy is not None:
            cost, earlier = privacy.cost, state.get("privacy", torch.zeros(0, 3)).tolist()
            history = [*earlier, (cost.multiplier, cost.sample_rate, cost.steps)]
            state["privacy"] = torch.tensor(history, dtype=torch.float64)
            costs = [Cost("local", noise, steps, rate) for noise, rate, steps in history]
            self._measure("privacy/epsilon", epsilon_of(costs, 1e-5), 0)

    def collect_aux(self) -> None:
        if self._scaffold is not None:
            controls = self._scaffold.controls()
            self._aux = self._scaffold.changes(controls)
            self._state.update(controls)

    def validate_local(self) -> None:
        if self._args.validate_local:
            self._validate("local")

    def protect(self) -> None:
        record = self.record
        upload = build_upload(
            self._request, record.parameters or {}, self._aux, record.samples, self._metrics
        )
        self._upload = upload.sealed(self._secagg, self._runner.check_abort)

    def save_state(self) -> None:
        kept = prefixed("persistent/", detached(tagged(self._plan, "persistent")))
        self._state_id = self._node._states.save(
            {**self._state, **kept}, self._request.plan, self._request.state_id
        )

    def _validate(self, model: str) -> None:
        if self._held_out is None:
            return
        try:
            scores, rows = evaluate(self._plan, self._held_out, self._args.metrics, self._runner)
        except Exception as error:
            if isinstance(error, AbortError) or not self._request.train:
                raise
            log.exception("%s: validating the %s model failed", self._node.name, model)
            return
        self.record.validated_rows += rows
        for name, (value, count) in scores.items():
            self._measure(f"{model}/{name}", value, count)

    def _measure(self, name: str, value: float, rows: int) -> None:
        log.info("%s, round %d: %s = %.6g", self._node.name, self._request.round, name, value)
        self.record.metrics[name] = value
        self._runner.report(name, value, self._request.round)
        self._metrics[name] = value, rows

    def _reply_after(self, steps: list[Callable[[], None]]) -> TrainingReply:
        wall, cpu = time.perf_counter(), time.process_time()
        result: dict[str, Any]
        try:
            with self._cleanup:
                for step in steps:
                    start = time.perf_counter()
                    self._runner.check_abort()
                    step()
                    self.record.seconds[step.__name__] = time.perf_counter() - start
            result = {"upload": self._upload, "state_id": self._state_id}
        except (Exception, SystemExit) as error:
            log.exception("%s: step %s failed", self._node.name, step.__name__)
            self.record = RoundRecord(error=error)
            result = {**failure(step.__name__, error), "state_id": self._request.state_id}
        return TrainingReply(
            node=self._node.name,
            round=self._request.round,
            wall_seconds=time.perf_counter() - wall,
            cpu_seconds=time.process_time() - cpu,
            **result,
        )


def failure(step: str, error: BaseException) -> dict[str, Any]:
    """The fields of a failure reply."""
    outcomes: dict[type, Outcome] = {RefusalError: "refused", AbortError: "aborted"}
    reason = "".join(c if c.isprintable() else "?" for c in public_reason(error)[:MAX_REASON])
    return {"outcome": outcomes.get(type(error), "failed"), "step": step, "reason": reason}
