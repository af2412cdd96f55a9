"""One training round on a node: a list of named stages.

The first stages check the request against the node's options, rules, plan and state. They read no
row, so whatever stops them is explained to the server. From `split_data` on, the node's row of the
table in `_node/disclosure.py` decides what the server hears of a problem.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..._base.errors import RangeError, RuleError
from ..._node.accounting import Cost
from ..._node.disclosure import FailureIs, MetricsAre, StateIs, UpdateLeaves
from ..._node.key_store import LacksKeysError
from ..._parties.steps import LacksModelError
from ..._protocol.sum_tags import has_sum_tags
from ..._schemes.registry import SCHEMES
from ..._torch.tensors import copies_of, layout_mismatch, views_of
from ..._values.base import Snapshot
from .._dpsgd.steps import JointStep, PrivateTraining, check_private_model
from .._failures import AbortError, PlanError, RefusalError
from .._fitting.corrections import Correction, FedProx, ScaffoldCorrection
from .._fitting.loop import train
from .._fitting.rows import Rows, read_rows, stand_in
from .._plans.plan import borrowed_parameters, build_plan
from .._plans.registry import importable
from .._wire.args import DifferentialPrivacy, JointPrivacy
from .._wire.layout import build_upload, is_noised, uploaded_model
from .._wire.messages import TrainingRequest, binding, plain_id
from .admission import check_bundled, check_packing, check_sum, frozen_names, task_of
from .attempt import Attempt, Stage
from .draws import Draws
from .kept import Kept
from .model_check import ModelCheck
from .own_state import OwnState
from .report import Report
from .resources import Resources
from .row_counts import likely_counts

log = logging.getLogger("secagg.training")

AGGREGATION_STAGES = ("join", "precompute", "protect")
RECEIVE_MODEL = "receive_model"  # A node that stops at this step is to be sent the whole model.
# No node has so many rows that one of them is sampled more rarely than this.
_LEAST_SAMPLE_RATE = 2.0**-32


class NodeRound:
    """`attempt.record` holds what the node learned, once `run` has returned.

    A trial only checks the request. It trains nothing and spends nothing.
    """

    def __init__(self, own: Resources, request: TrainingRequest, *, is_trial: bool) -> None:
        self.attempt = Attempt(own.name, request.round, own.gate, own.runner, request.state_id)
        self._own, self._request, self._args, self._is_trial = own, request, request.args, is_trial
        self._record, self._disclosure = self.attempt.record, own.gate.disclosure
        self._hides_failures = self._disclosure.failure is FailureIs.HIDDEN
        self._privacy = request.args.privacy if request.train else None
        self._report = Report(own, request, self.attempt)
        self._draws = Draws(request, own, self.attempt.cleanup)
        self._model: Snapshot | None = None  # if the request names it by its digest
        self._model_check: ModelCheck | None = None
        party, held = own.gate.secagg, own.held
        if held and not held.is_checked and party and has_sum_tags(party.session):
            self._model_check = ModelCheck(held, party)
        self._rows = Rows(None, None, {})
        self._scaffold: ScaffoldCorrection | None = None
        self._private: PrivateTraining | None = None
        self._joint: JointStep | None = None
        self._cost: Cost | None = None
        self._has_hidden_failure = False
        self._change_nothing()

    def run(self) -> bytes:
        return self.attempt.run(self._stages())

    def _stages(self) -> list[Stage]:
        checks: list[Stage] = [
            ("check_policy", self._check_policy),
            (RECEIVE_MODEL, self._receive_model),
            ("join", self._join),
            ("load_plan", self._load_plan),
            ("load_state", self._load_state),
            ("merge_parameters", self._merge_parameters),
            ("take_aux", self._take_aux),
        ]
        if self._is_trial:
            if self._disclosure.trial_reads_rows:
                checks.append(("split_data", self._split_data))
            return checks
        if not self._request.train and self._disclosure.metrics is MetricsAre.WITHHELD:
            self._report.fields["reason"] = (
                "the node has a privacy budget, and so releases no metrics"
            )
            return [*checks, ("protect", self._protect)]
        scoring: list[Stage] = [
            ("split_data", self._start_reading),
            ("precompute", self._precompute),
            ("validate_global", partial(self._validate, "global")),
        ]
        if not self._request.train:
            return [*checks, *scoring, ("protect", self._protect)]
        return [
            *checks,
            *scoring,
            ("train", self._train),
            ("collect_aux", partial(self._hiding_failure, self._collect_aux)),
            ("validate_local", partial(self._validate, "local")),
            ("protect", self._protect),
        ]

    def _check_policy(self) -> None:
        if self._hides_failures and self._request.train and self._own.runner.device.type == "cuda":
            log.warning(
                "on CUDA a label or an index that is out of range fails every round until the "
                "process restarts, and epsilon does not cover that; check them in __getitem__"
            )
        self._own.gate.check_channel(secure=self._request.secagg is not None)
        self._own.gate.check_noise(self._request)
        if self._request.model_digest is not None and self._own.held is None:
            raise RefusalError("only a study's site holds a model; send the parameters themselves")
        if self._model_check is not None and self._request.parameters:
            # The site would neither check them, nor know that they are new.
            raise RefusalError("under a handshake a study must name its model by a digest")

    def _receive_model(self) -> None:
        request, held = self._request, self._own.held
        if request.secagg is not None:  # Until then, another request could replace the model.
            self.attempt.wait_for_turn()
        if request.model_digest is None or held is None:
            return
        digest = bytes.fromhex(request.model_digest)
        try:
            if self._model_check is None:
                self._model = held.receive(digest, request.patch)
            else:
                self._model = self._model_check.receive(digest, request)
        except LacksModelError as error:
            self.attempt.turn_down(str(error))
            return
        self._request = replace(request, parameters=views_of(self._model), patch=b"")
        self._change_nothing()

    def _join(self) -> None:
        request, gate = self._request, self._own.gate
        if request.secagg is not None:
            task = task_of(request, self._own.name, gate)
            model = binding(request, gate.tickets)
            base = request.packing.base_in(self._model, uploaded_model(request))
            self.attempt.join(request.secagg, task, model, base, is_trial=self._is_trial)
        if not self.attempt.is_over:
            check_sum(request, self.attempt.joined)

    def _load_plan(self) -> None:
        kind, device = self._own.plan_class(self._request), self._own.runner.device
        if self._request.source is not None:
            self.attempt.cleanup.enter_context(importable(self._request.source))
        self._draws.start()
        self._plan = build_plan(kind, self._request.model_args)
        if self._model_check is not None and self._model is not None:
            self._model_check.finish(self._model, self._request, self._plan)
        self._plan.model.to(device)
        if self._privacy is not None:
            check_private_model(self._plan, self._privacy)

    def _load_state(self) -> None:
        tensors = self._own.states.load(self._request.state_id, self._request.plan)
        self._state = OwnState(tensors, self._disclosure)
        if self._privacy is not None:
            self._state.check_fit_for_dp_sgd()

    def _merge_parameters(self) -> None:
        plan, parameters = self._plan, self._request.parameters
        if self._model is not None:  # A plan or a layer may keep what it is given, and write to it.
            parameters = copies_of(self._model)
        plan.load_shared_parameters(parameters)
        self._state.load_persistent(plan)
        check_packing(self._request, plan)
        self._frozen = frozen_names(plan)
        check_bundled(self._request.packing, self._frozen, self._own.gate)

    def _take_aux(self) -> None:
        if self._request.aux and self._request.train:
            self._scaffold = ScaffoldCorrection(self._plan, self._request.aux, self._state.tensors)
        # Noted before any row is read, or a later refusal of this state would depend on the rows.
        is_learned = bool(self._plan.persistent or self._plan.keep_optimizer or self._scaffold)
        is_paid_for = self._disclosure.update is UpdateLeaves.WITH_NOISE
        if is_learned and not (is_paid_for and self._privacy is not None):
            self._state.mark_unnoised()

    def _start_reading(self) -> None:
        self._check_least_cost()
        self.attempt.begin()
        if not self._hides_failures:
            self._split_data()
        elif self._privacy is None:
            self._hiding_failure(self._split_data)
        else:
            self._read_or_stand_in()
            try:
                self._prepare_privacy()
            except (PlanError, RuleError):  # These follow from the count of rows, which is public.
                self.attempt.take_back_begin()
                raise

    def _check_least_cost(self) -> None:
        """Refuse, before any row is read, local DP-SGD that the budget can pay for at no count.

        A count from an earlier round would be closer. But whether the node has one depends on
        whether that round failed, so this refusal would show it.
        """
        if isinstance(self._privacy, DifferentialPrivacy) and self.attempt.step is not None:
            least = Cost("local", self._privacy.noise_multiplier, 1, _LEAST_SAMPLE_RATE)
            self.attempt.step.permit.check_cost(least)

    def _read_or_stand_in(self) -> None:
        """Each row that stands in counts as zero, and the round still gets all its noise."""
        own = self._own
        try:
            self._split_data()
        except (Exception, SystemExit):
            log.exception("%s: the rows cannot be read, so it sends noise alone", own.name)
            counts = own.states.counts(self._request.plan)
            counts = counts or likely_counts(self._plan, own.read_data(), self._args, own.name)
            if counts is None:  # Any count would show the failure, and `max_failures` would not.
                raise
            self._use(stand_in(counts, self._args))

    def _split_data(self) -> None:
        own, is_private, quiet = self._own, self._privacy is not None, self._hides_failures
        data = own.read_data()
        self._use(
            read_rows(self._plan, data, self._args, own.name, is_private, hides_failures=quiet)
        )
        if quiet:
            own.states.keep_counts(self._request.plan, self._rows.counts)

    def _use(self, rows: Rows) -> None:
        self._rows, self._record.samples = rows, int(rows.counts["rows"])

    def _prepare_privacy(self) -> None:
        """Where failures are hidden, this raises only for reasons that follow from the count."""
        plan, rows, quiet = self._plan, self._training_rows(), self._hides_failures
        if isinstance(self._privacy, JointPrivacy):
            self._joint = JointStep(plan, rows, self._privacy, hides_failures=quiet)
            self._cost = Cost("joint", self._privacy.noise_multiplier, 1, self._privacy.sample_rate)
            self._report.fields["rows"] = self._record.samples
        else:
            self._private = PrivateTraining(plan, rows, self._args, hides_failures=quiet)
            self._cost = self._private.cost
            if self.attempt.step is not None:
                self.attempt.step.permit.charge(self._cost)

    def _precompute(self) -> None:
        """Pads are most of their schemes' cost. LOM's masks are cheapest made in one pass."""
        joined, party = self.attempt.joined, self._own.gate.secagg
        if joined is None or party is None:
            return
        if not SCHEMES[party.session.scheme].gains_from_precompute:
            return
        has_ended = threading.Event()

        def stop_with_the_round(*progress: int) -> None:
            if has_ended.is_set():
                raise AbortError("the round has ended")

        pool = self.attempt.cleanup.enter_context(ThreadPoolExecutor(1))
        self.attempt.cleanup.callback(has_ended.set)
        # Should this fail, `protect` does the work itself and reports the cause.
        pool.submit(joined.precompute, progress=stop_with_the_round)

    def _train(self) -> None:
        if self._privacy is not None and not self._hides_failures:
            self._prepare_privacy()
        joined = self.attempt.joined
        if self._privacy is None and joined is not None and joined.noise is not None:
            self._cost = Cost("update", joined.noise.multiplier)
        if self._joint is not None:
            self._hiding_failure(partial(self._sum_gradients, self._joint))
        else:
            self._hiding_failure(self._fit)

    def _sum_gradients(self, step: JointStep) -> None:
        assert isinstance(self._privacy, JointPrivacy)
        self._update |= step.clipped_sum(self._own.runner)
        self._record.samples_seen = round(step.rows * self._privacy.sample_rate)

    def _fit(self) -> None:
        plan, args = self._plan, self._args
        corrections: list[Correction] = []
        if args.fedprox_mu:
            corrections.append(FedProx(plan, args.fedprox_mu))
        if self._scaffold is not None:
            corrections.append(self._scaffold)
        if self._private is None:
            self._draws.before_training(plan, self._training_rows())
        trained = train(
            plan,
            self._training_rows(),
            args,
            self._own.runner,
            corrections=corrections,
            privacy=self._private,
            first_step=self._state.updates,
            round_number=self._request.round,
            kept=self._state.optimizer,
        )
        # Scoring may change some layers, and only a study never reads the record's parameters.
        needs_copy = args.validate_local or self._model is None
        parameters = plan.shared_parameters() if needs_copy else borrowed_parameters(plan)
        if mismatch := layout_mismatch(parameters, self._request.parameters):
            raise PlanError(
                f"training has changed the model's layout: {mismatch}; if a layer takes its shape "
                "from its first batch, run a dummy batch in init_model"
            )
        self._update = self._record.parameters = parameters
        self._record.samples_seen = trained.samples_seen
        if trained.trains_outside_model:
            self._report.doubt(
                "the optimizer trains parameters outside self.model, which are neither averaged "
                "nor kept for the next round; make them part of the model"
            )
        self._report.check_unsent(parameters, self._request.parameters)
        self._report.measure("train/loss", trained.mean_loss, self._record.samples)
        self._state.move_on(plan, trained.kept, trained.updates)

    def _training_rows(self) -> DataLoader[Any]:
        if self._rows.training is None:
            raise PlanError("the node has no training rows; lower validation_ratio or add data")
        return self._rows.training

    def _collect_aux(self) -> None:
        if self._scaffold is not None:
            controls = self._scaffold.controls()
            self._aux = self._scaffold.changes(controls)
            self._state.tensors.update(controls)

    def _validate(self, model: str) -> None:
        if not self._has_hidden_failure:
            self._report.validate(model, self._plan, self._rows.held_out)

    def _protect(self) -> None:
        request = self._request
        if request.train and self._disclosure.update is not UpdateLeaves.WITH_NOISE:
            self._own.ledger.record(self._cost, f"round {request.round} of {request.plan}")
        self._report.tell_epsilon()
        try:
            self._send()
        except RangeError:
            if not self._hides_failures:
                raise
            log.exception("%s: the update is out of range, so none is sent", self._own.name)
            self._change_nothing()
            self._send()

    def _send(self) -> None:
        request, step, report = self._request, self.attempt.step, self._report
        upload = build_upload(
            request, self._update, self._aux, self._record.samples, report.metrics, report.sums
        )
        spoiled = report.spoiled(upload)
        state_id = request.state_id
        if request.train:
            is_shared = step is not None and self._disclosure.state is not StateIs.ANY
            state_id = self._own.states.new_id(state_id, step.id if step and is_shared else None)
        save = partial(self._save, state_id, upload.aux)
        try:
            self.attempt.send(upload, {**self._report.fields, "state_id": state_id}, save, spoiled)
        except LacksKeysError:  # The run has ended meanwhile, so nothing else would remove it.
            self._own.kept.clear()
            raise

    def _save(self, state_id: str | None, aux: dict[str, torch.Tensor]) -> None:
        """Store the model and the new state, and the update if a further sum may need it."""
        request, own, step = self._request, self._own, self.attempt.step
        is_late = step is not None and step.is_late()
        is_held = False
        if not is_late:
            own.kept.clear()  # The last round has ended.
            if self._model is not None and own.held is not None:
                own.held.keep(self._model)
                is_held = True
        if not request.train or state_id is None:
            return
        own.states.save(state_id, self._state.tensors, request.plan)
        # A pinned study may yet keep an earlier try of this round, so its site does this later.
        if not is_late and not (own.held and own.held.is_checked):
            own.states.drop_others(state_id, request.state_id)
        is_sized = step is not None and step.joined.bits is not None
        if is_noised(request) or not (own.sums or is_sized):
            return
        shows_metrics = self._disclosure.metrics is not MetricsAre.WITHHELD
        kept = Kept(
            round=request.round,
            values=self._update,
            model=request.parameters,
            held=self._model if is_held else None,
            packing=request.packing,
            is_uploaded=request.upload_update,
            aux=aux,
            plan=request.plan,
            samples=self._record.samples,
            metrics=self._record.metrics if shows_metrics else {},
            is_private=self._privacy is not None,
            frozen=self._frozen,
        )
        own.kept.save(plain_id(request) if step is None else step.id, kept)

    def _change_nothing(self) -> None:
        """Make the update that of a node that has learned nothing, as a hidden failure sends it."""
        self._update = dict(self._request.parameters)
        if isinstance(self._privacy, JointPrivacy):  # Its update is a sum of gradients.
            self._update = {name: torch.zeros_like(each) for name, each in self._update.items()}
        self._aux = {name: torch.zeros_like(each) for name, each in self._request.aux.items()}

    def _hiding_failure(self, work: Callable[[], None]) -> None:
        """Do some work on the rows. Where failures are hidden, the round goes on without it."""
        if self._has_hidden_failure:
            return
        try:
            work()
        except (Exception, SystemExit) as error:
            if isinstance(error, AbortError) or not self._hides_failures:
                raise
            log.exception("%s: the round failed, and sends zero plus noise", self._own.name)
            self._has_hidden_failure = True
