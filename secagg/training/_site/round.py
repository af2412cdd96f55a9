"""One training round on a node: a list of named steps."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._node.accounting import Cost
from ..._schemes.registry import SCHEMES
from .._dpsgd.statistics import StatisticError
from .._dpsgd.steps import JointStep, PrivateTraining, check_private_model
from .._failures import AbortError, PlanError, RefusalError
from .._fitting.corrections import FedProx, ScaffoldCorrection
from .._fitting.loop import train
from .._fitting.rows import Rows, read_rows, stand_in
from .._plans.plan import build_plan, load_into, tagged
from .._plans.seeds import derive_seed, seeded
from .._tensors import detached, layout_mismatch, prefixed, under
from .._wire.args import JointPrivacy
from .._wire.layout import build_upload, is_noised, uploaded_model
from .._wire.messages import TrainingReply, TrainingRequest, binding, plain_id
from .admission import check_bundled, check_packing, check_sum, frozen_names, task_of
from .kept import Kept
from .report import Report
from .resources import Resources
from .steps import Attempt, Step

log = logging.getLogger("secagg.training")

AGGREGATION_STEPS = ("join", "precompute", "protect")
PERSISTENT, KEPT_OPTIMIZER = "persistent/", "optimizer/"  # in a state


class NodeRound:
    """`attempt.record` holds what the node learned, once `run` has returned."""

    def __init__(self, own: Resources, request: TrainingRequest) -> None:
        self.attempt = Attempt(own.name, request.round, own.gate, own.runner)
        self._own, self._request, self._args = own, request, request.args
        self._record = self.attempt.record
        self._privacy = request.args.privacy if request.train else None
        self._rows = Rows(None, None, {})
        self._scaffold: ScaffoldCorrection | None = None
        self._private: PrivateTraining | None = None
        self._joint: JointStep | None = None
        self._update: dict[str, torch.Tensor] = {}
        self._aux: dict[str, torch.Tensor] = {}
        self._report = Report(own, request, self._record)
        self._cost: Cost | None = None
        self._has_failed = False  # and under a budget nobody may know
        self._reply: dict[str, Any] = {"state_id": request.state_id}

    def run(self, *, check_only: bool = False) -> TrainingReply:
        failed = {"state_id": self._request.state_id}
        return self.attempt.run(
            self._steps(check_only), lambda ok: self._reply | self._report.fields if ok else failed
        )

    def _steps(self, check_only: bool) -> list[Step]:
        gate = self._own.gate
        checks: list[Step] = [
            ("check_policy", self._check_policy),
            ("join", self._join),
            ("load_plan", self._load_plan),
            ("load_state", self._load_state),
            ("merge_parameters", self._merge_parameters),
            ("take_aux", self._take_aux),
        ]
        if check_only:  # It costs nothing, so under rules it must show nothing of the data.
            return checks if gate.rules else [*checks, ("split_data", self._split_data)]
        if gate.has_budget and not self._request.train:
            self._reply["reason"] = "the node has a privacy budget, and so releases no metrics"
            return [*checks, ("protect", self._protect)]
        scoring: list[Step] = [
            ("split_data", self._start),
            ("precompute", self._precompute),
            ("validate_global", partial(self._validate, "global")),
        ]
        if not self._request.train:
            return [*checks, *scoring, ("protect", self._protect)]
        return [
            *checks,
            *scoring,
            ("train", self._train),
            ("collect_aux", self._collect_aux),
            ("validate_local", partial(self._validate, "local")),
            ("protect", self._protect),
            ("save_state", self._save_state),
        ]

    def _check_policy(self) -> None:
        self._own.gate.check_channel(secure=self._request.secagg is not None)
        self._own.gate.check_noise(self._request)

    def _join(self) -> None:
        request, gate = self._request, self._own.gate
        if request.secagg is not None:
            task = task_of(request, self._own.name, gate)
            base = request.packing.base(uploaded_model(request))
            self.attempt.join(request.secagg, task, binding(request, gate.tickets), base)
        check_sum(request, self.attempt.joined)

    def _load_plan(self) -> None:
        kind, device = self._own.plan_class(self._request), self._own.runner.device
        if self._args.seed is not None:
            seed = derive_seed(self._args.seed, self._own.name, self._request.round)
            self.attempt.cleanup.enter_context(seeded(seed, device))
        self._plan = build_plan(kind, self._request.model_args)
        self._plan.model.to(device)
        if self._privacy is not None:
            check_private_model(self._plan, self._privacy)

    def _load_state(self) -> None:
        state = self._state = self._own.states.load(self._request.state_id, self._request.plan)
        if "unnoised" in state and self._privacy is not None and self._own.gate.has_budget:
            raise RefusalError(
                "the state holds layers or moments that were trained without DP-SGD or before the "
                "budget, through which one row could move every gradient; start afresh, with no "
                "state_ids"
            )

    def _merge_parameters(self) -> None:
        plan = self._plan
        plan.load_shared_parameters(self._request.parameters)
        if kept := under(PERSISTENT, self._state):
            load_into(plan.model, kept, tagged(plan, "persistent"), "the persistent parameters")
        check_packing(self._request, plan)
        self._frozen = frozen_names(plan)
        check_bundled(self._request.packing, self._frozen, self._own.gate)

    def _take_aux(self) -> None:
        if self._request.aux and self._request.train:
            self._scaffold = ScaffoldCorrection(self._plan, self._request.aux, self._state)

    def _start(self) -> None:
        self._own.kept.clear()  # The last round has ended.
        if not self._own.gate.has_budget:
            self.attempt.begin()
            self._split_data()
            return
        # A budget takes the count of rows as public, so a refusal that rests on it is no failure.
        self._hiding_failure(self._split_data)
        if not self._has_failed:
            self._own.states.keep_counts(self._request.plan, self._rows.counts)
        elif self._privacy is not None:
            self._stand_in()
        if self._privacy is not None:
            self._prepare_privacy()
        self.attempt.begin()

    def _split_data(self) -> None:
        own, is_private = self._own, self._privacy is not None
        quiet = own.gate.has_budget
        self._use(
            read_rows(self._plan, own.data, self._args, own.name, is_private, hides_failures=quiet)
        )

    def _stand_in(self) -> None:
        counts = self._own.states.counts(self._request.plan)
        if counts is None:  # A count of 0 would tell as much, and `max_failures` would miss it.
            self.attempt.begin()
            raise PlanError("the plan has never read this node's rows, so their count is unknown")
        self._use(stand_in(counts, self._args))

    def _use(self, rows: Rows) -> None:
        self._rows, self._record.samples = rows, int(rows.counts["rows"])

    def _prepare_privacy(self) -> None:
        plan, rows, quiet = self._plan, self._training(), self._own.gate.has_budget
        if isinstance(self._privacy, JointPrivacy):
            self._joint = JointStep(plan, rows, self._privacy, hides_failures=quiet)
        else:
            self._private = PrivateTraining(plan, rows, self._args, hides_failures=quiet)
            self._cost = self._private.cost
            if self.attempt.admitted is not None:
                self.attempt.admitted.charge(self._cost)

    def _precompute(self) -> None:
        """Pads are most of their schemes' cost. LOM's masks are cheapest made in one pass."""
        if (joined := self.attempt.joined) is None:
            return
        if not SCHEMES[self._own.gate.party().session.scheme].gains_from_precompute:
            return
        wanted = [True]

        def stop_with_the_round(*progress: int) -> None:
            if not wanted:
                raise AbortError("the round has ended")

        pool = self.attempt.cleanup.enter_context(ThreadPoolExecutor(1))
        self.attempt.cleanup.callback(wanted.clear)
        # Should this fail, `protect` does the work itself and reports the cause.
        pool.submit(joined.precompute, progress=stop_with_the_round)

    def _train(self) -> None:
        privacy, joined = self._privacy, self.attempt.joined
        self._update = dict(self._request.parameters)  # A hidden failure changes nothing.
        if privacy is not None and not self._own.gate.has_budget:
            self._prepare_privacy()
        if self._learns_state() and (privacy is None or not self._own.gate.has_budget):
            # Marked first, or a later refusal of this state would show whether training failed.
            self._state["unnoised"] = torch.tensor(True)
        if isinstance(privacy, JointPrivacy) and self._joint is not None:
            self._cost = Cost("joint", privacy.noise_multiplier, 1, privacy.sample_rate)
            self._sum_gradients(self._joint, privacy)
        elif joined is not None and joined.noise is not None:
            self._cost = Cost("update", joined.noise.multiplier)
            self._hiding_failure(self._fit)
        else:
            self._fit()

    def _learns_state(self) -> bool:
        return bool(self._plan.persistent or self._plan.keep_optimizer or self._scaffold)

    def _sum_gradients(self, step: JointStep, privacy: JointPrivacy) -> None:
        self._update = {name: torch.zeros_like(each) for name, each in self._update.items()}
        self._update |= step.clipped_sum(self._own.runner)
        self._record.samples_seen = round(step.rows * privacy.sample_rate)
        self._reply["rows"] = self._record.samples

    def _fit(self) -> None:
        plan, args, state, loader = self._plan, self._args, self._state, self._training()
        corrections = [FedProx(plan, args.fedprox_mu)] if args.fedprox_mu else []
        earlier_updates = int(state.get("updates", 0))
        trained = train(
            plan,
            loader,
            args,
            self._own.runner,
            corrections=[*corrections, *filter(None, [self._scaffold])],
            privacy=self._private,
            first_step=earlier_updates,
            kept=under(KEPT_OPTIMIZER, state),
        )
        parameters = plan.shared_parameters()
        if mismatch := layout_mismatch(parameters, self._request.parameters):
            raise PlanError(f"training has changed the model's layout: {mismatch}")
        self._update = self._record.parameters = parameters
        self._record.samples_seen = trained.samples_seen
        self._report.measure("train/loss", trained.mean_loss, self._record.samples)
        self._state = {
            **{name: each for name, each in state.items() if not name.startswith(KEPT_OPTIMIZER)},
            **prefixed(KEPT_OPTIMIZER, trained.kept),
            **prefixed(PERSISTENT, detached(tagged(plan, "persistent"))),
            "updates": torch.tensor(earlier_updates + trained.updates),
        }

    def _training(self) -> DataLoader[Any]:
        if self._rows.training is None:
            raise PlanError("the node has no training rows; lower validation_ratio or add data")
        return self._rows.training

    def _collect_aux(self) -> None:
        if self._scaffold is not None:
            controls = self._scaffold.controls()
            self._aux = self._scaffold.changes(controls)
            self._state.update(controls)

    def _validate(self, model: str) -> None:
        if not self._has_failed:
            self._report.validate(model, self._plan, self._rows.held_out)

    def _protect(self) -> None:
        request, gate = self._request, self._own.gate
        metrics = self._report.metrics
        self._upload = build_upload(request, self._update, self._aux, self._record.samples, metrics)
        if request.train and not gate.has_budget:
            self._own.spending.record(self._cost, f"round {request.round} of {request.plan}")
        self._reply["upload"] = self._upload.sealed(
            self.attempt.joined, self._own.runner.check_abort
        )
        self._report.tell_epsilon()

    def _save_state(self) -> None:
        request, own, admitted = self._request, self._own, self.attempt.admitted
        common = admitted.id if admitted and own.gate.rules else None
        self._reply["state_id"] = own.states.save(
            self._state, request.plan, request.state_id, common
        )
        is_sized = admitted is not None and admitted.joined.bits is not None
        if (own.sums or is_sized) and not is_noised(request):
            own.kept.save(admitted.id if admitted else plain_id(request), self._kept())

    def _kept(self) -> Kept:
        request = self._request
        return Kept(
            round=request.round,
            values=self._update,
            model=request.parameters,
            packing=request.packing,
            is_uploaded=request.upload_update,
            aux=self._upload.aux,
            plan=request.plan,
            samples=self._record.samples,
            metrics={} if self._own.gate.has_budget else self._record.metrics,
            is_private=self._privacy is not None,
            frozen=self._frozen,
        )

    def _hiding_failure(self, step: Callable[[], None]) -> None:
        """Under a budget a failure could show that some row exists, so the round goes on."""
        try:
            if not self._has_failed:
                step()
        except (Exception, SystemExit) as error:
            if isinstance(error, AbortError | StatisticError) or not self._own.gate.has_budget:
                raise
            log.exception("%s: the round failed, and sends zero plus noise", self._own.name)
            self._has_failed = True
