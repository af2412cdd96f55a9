"""A site's side of a pinned study: move the state on, compare the request, and only then train.

A site moves on in two ways only: by a checked patch of the very request that its state calls for,
or by a later state that another site has signed. It never goes back. So all that the server can
still choose is who takes part, which of a round's few tries to keep, and when to stop.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..._base.errors import PeerError, RuleError, SecaggError, UsageError
from ..._codec.kinds import Kind, claimed_kind
from ..._link.messages import END, HELLO, SiteTask, error_reply, work_reply
from ..._link.site_ends import end_run, greeting
from ..._native.base import Buffer
from ..._node.site_folder import SiteFolder
from ..._node.task import Task
from ..._parties.outbox import Outbox
from ..._parties.responder import Answered, Contribution, Responder
from ..._parties.run_files import erase_updates, run_of
from ..._parties.site_steps import refusal_for
from ..._parties.steps import LacksModelError
from ..._protocol.agreement import study_of
from ..._protocol.identity import has_signed
from ..._protocol.request import Request
from ...federation._functions import BUILT_IN
from ...federation._site import keep_failure
from ...training import TrainingReply, TrainingRequest
from ...training._site.node import ASKS, PinnedNode, usable_device
from ...training._site.state import StateStore
from ...training._wire.messages import SumRequest
from ..messages import PinnedReply, PinnedTask, StateUpdate
from ..record import Consent, StudyRecord, TooManyTriesError
from ..refusals import Refusals
from ..state import StudyState, statement
from .course import MODEL, NO_MORE_SCORES, Course, bound_to, snapshot_of
from .first_model import check_first_model
from .follower import SCORE_TAG, Follower
from .plan_source import plan_class
from .rows import TableRows, extract_for

log = logging.getLogger("secagg.site")


class PinnedWorker:
    """It reads its files anew for each message, and keeps only the parsed study and table.

    A rehearsal `fixes_seeds`, and may give its `data` as an object.

    Attributes:
        last_error: what stopped the last message, if anything did.
    """

    def __init__(
        self,
        config: Path,
        device: torch.device | str,
        *,
        fixes_seeds: bool = False,
        data: Any = None,
    ) -> None:
        self.config, self.device, self.fixes_seeds, self.data = config, device, fixes_seeds, data
        self.abort = threading.Event()
        self.last_error: BaseException | None = None
        self._one_at_a_time = threading.Lock()
        self._course: Course | None = None
        self._rows: tuple[object, TableRows] | None = None

    def handle(self, message: bytes) -> bytes:
        with self._one_at_a_time:
            self.abort, self.last_error = threading.Event(), None
            visit = None
            try:
                visit = Visit(self, SiteFolder.load(self.config))
                return visit.reply_to(message)
            except Exception as error:  # The node catches all that the plan's code raises.
                self.last_error, refusal = error, refusal_for(error)
                if visit is not None:
                    visit.note_refusal(refusal.reason)
                return error_reply(refusal)

    def check_ready(self, site: SiteFolder) -> None:
        """So that a mistake in the set-up is the operator's error, and no refusal to the server."""
        if (terms := site.accepted_terms()) is None or study_of(terms) is None:
            raise UsageError(
                f"{site.name!r} has accepted no study; run `secagg accept` with terms that hold one"
            )
        usable_device(self.device)

    def course(self, site: SiteFolder) -> Course:
        if self._course is None or self._course.terms.fingerprint != site.config.terms:
            if (terms := site.accepted_terms()) is None:
                raise RuleError("this site has accepted no study; its operator must do so first")
            self._course, self._rows = Course(terms, fixes_seeds=self.fixes_seeds), None
        return self._course

    def rows(self, course: Course, consent: Consent, site: str) -> TableRows:
        if self._rows is None or self._rows[0] != consent:
            extract = extract_for(course, Path(consent.data or ""), consent.file_options)
            self._rows = consent, TableRows.of(course, extract, site)
        return self._rows[1]


class Visit:
    """One message at one site."""

    def __init__(self, worker: PinnedWorker, site: SiteFolder) -> None:
        self._worker, self._site = worker, site
        self._what = "a message"  # for the list of refusals
        self._is_for_good = False

    def note_refusal(self, reason: str) -> None:
        Refusals(self._site.state).add(self._what, reason)

    def reply_to(self, message: bytes) -> bytes:
        if not isinstance(message, bytes | bytearray | memoryview):
            raise PeerError("a study's message must be bytes")
        site, task = self._site, SiteTask.from_bytes(message)
        if task.step == END:
            return end_run(site, task, self._states())
        self._course = self._worker.course(site)
        self._record = StudyRecord(site.state, self._course.terms.fingerprint)
        with self._record.locked():
            self._consent = self._record.checked_consent()
            if task.step == HELLO:
                self._what = "a greeting"
                return greeting(site, task, BUILT_IN)
            self._node = site.node(task.tickets.get(site.name, ""), task.session)
            self._follower = Follower(self._course, self._consent.roles, self._node)
            payload = self._work(task.payload, task.tickets)
            self._check_data_again()
        return work_reply(payload, for_good=self._is_for_good)

    def _check_data_again(self) -> None:
        """If they have changed while they were read, nothing that was made of them may leave."""
        try:
            self._record.checked_consent()
        except SecaggError:
            Outbox(self._node).replies.keep_only(())
            erase_updates(self._states(), run_of(self._node))
            raise

    def _work(self, payload: Buffer, tickets: Mapping[str, str]) -> bytes:
        state, kind = self._record.state(), claimed_kind(payload)
        if kind is Kind.PINNED_TASK:
            return self._pinned(state, PinnedTask.from_bytes(payload), tickets).to_bytes()
        self._what = f"a {kind.label}" if kind else self._what
        if kind not in ASKS:  # those of a handshake, and follow-ups
            raise PeerError("under a pinned study, a request must name the study's state")
        node = self._training_node(state, b"")
        return self._noted(node, node.handle(payload))

    def _pinned(
        self, state: StudyState | None, task: PinnedTask, tickets: Mapping[str, str]
    ) -> PinnedReply:
        if state is None or state.digest != task.state:
            state = self._moved_on(state, task, tickets) or state
        if state is None:
            return PinnedReply()
        answer = b""
        if task.request and state.digest == task.state:
            answer = self._answer(state, task.request, tickets)
        signature = self._site.sign(statement(self._course.terms, state.digest))
        return PinnedReply(state.step, state.digest, signature, answer)

    def _moved_on(
        self, state: StudyState | None, task: PinnedTask, tickets: Mapping[str, str]
    ) -> StudyState | None:
        """None if the site cannot get there with what it was sent, through nobody's fault."""
        update = task.update
        if update.whole:
            self._what = "a whole state"
            later = self._checked_whole(state, update)
        elif update.patch and state is not None:
            self._what = "a patch"
            try:
                later = self._follower.after(state, update.patch, update.tickets or tickets)
            except LacksModelError:
                return None
        else:
            return None
        if later.digest != task.state:
            raise PeerError("the server's state is not the one that follows from what it has sent")
        self._record.keep_state(later)
        before, after = self._own_id(state), self._own_id(later)
        if after is not None and after != before:  # Only now is it known which try has counted.
            StateStore(self._states()).drop_others(after, before)
        if self._course.needs_signature(later) and (done := self._course.round_of(later)) > 0:
            how = f"signed by {update.signer!r}" if update.whole else "checked"
            log.info("the model of round %d is %s", done, how)
        return later

    def _own_id(self, state: StudyState | None) -> str | None:
        """That of the layers, moments and variates which the site has in that state."""
        counted: dict[str, str] = {} if state is None else state.facts.get("counted", {})
        return counted.get(self._site.name)

    def _checked_whole(self, state: StudyState | None, update: StateUpdate) -> StudyState:
        course, later = self._course, StudyState.from_bytes(update.whole)
        if state is not None and later.step <= state.step:
            raise PeerError(
                f"the state is of step {later.step}, and the site is at step {state.step}; it "
                "never goes back or sideways"
            )
        if course.needs_signature(later):
            others = {key.name: key for key in course.terms.nodes if key != self._site.public}
            said, signer = statement(course.terms, later.digest), others.get(update.signer)
            if signer is None or not has_signed(signer, bytes(update.signature), said):
                raise PeerError("no other site has signed that state under these terms")
            return later
        course.check_unsigned(later)
        if course.training.check_model:
            with plan_class(course.training, self._plan()) as kind:
                check_first_model(later.part(MODEL), snapshot_of(course.build(kind).first_model))
        return later

    def _answer(self, state: StudyState, message: Buffer, tickets: Mapping[str, str]) -> bytes:
        kind, bound = claimed_kind(message), bound_to(state, tickets)
        if kind is Kind.REQUEST:
            return self._prepare(state, message, tickets)
        if kind is Kind.SUM_REQUEST:
            self._what = "a later sum"
            self._follower.check_later_sum(SumRequest.from_bytes(message))
            node = self._training_node(state, bound)
            # It reads no row, and a node joins each function's sum once for each update.
            return self._noted(node, node.handle_checked(message, lambda: None, self._worker.abort))
        given = TrainingRequest.from_bytes(message)
        self._what = f"{'training' if given.train else 'scoring'} in round {given.round}"
        signed = Request.parse(given.secagg or b"", self._node.session)
        request = self._follower.checked_request(state, given, signed, tickets)
        with plan_class(self._course.training, self._plan()) as plan:
            node = self._training_node(state, bound, plans=[plan])
            reply = node.handle_checked(request, self._counter(signed), self._worker.abort)
        return self._noted(node, reply)

    def _prepare(self, state: StudyState, message: Buffer, tickets: Mapping[str, str]) -> bytes:
        self._what = "scaling the columns"
        signed = Request.parse(message, self._node.session)
        self._follower.check_preparation(state, signed, tickets)
        task = Task(count_for_study=self._counter(signed))
        step = Responder(self._node).admit(message, task, model=bound_to(state, tickets))
        if isinstance(step, Answered):
            return step.reply()
        step.permit.begin()
        return step.send(Contribution(values=self._table().sums(self._course)))

    def _counter(self, signed: Request) -> Callable[[], None]:
        def count() -> None:
            training = self._course.training
            try:
                self._record.count(signed.round, signed.tag, signed.digest.hex(), training.retries)
            except TooManyTriesError as error:
                if signed.tag == SCORE_TAG:
                    raise PeerError(f"{error}; {NO_MORE_SCORES}") from None
                raise RuleError(f"{error}; to go on, all sites must accept new terms") from None
            log.info("%s", f"{self._what} of {training.rounds}" if signed.round else self._what)

        return count

    def _training_node(self, state: StudyState | None, bound: bytes, **options: Any) -> PinnedNode:
        is_checked = state is not None and self._course.training.check_model
        return PinnedNode(
            self._site.name,
            partial(self._data, state),
            state.part(MODEL) if state is not None and is_checked else None,
            state=self._states(),
            secagg=self._node,
            sums={} if self._course.training.check_model else BUILT_IN,
            tickets=bound,
            device=self._worker.device,
            **options,
        )

    def _noted(self, node: PinnedNode, reply: bytes) -> bytes:
        """Keep what the operator must know of the node's refusal or failure."""
        record = node.last_round
        keep_failure(self._site, record)
        self._worker.last_error = record.error or record.validation_error
        self._is_for_good = record.refused_for_good
        if record.error is not None:
            stopped = TrainingReply.from_bytes(reply)
            if stopped.step is not None:  # A failure on the rows names no step.
                self.note_refusal(stopped.reason or "")
        return reply

    def _data(self, state: StudyState | None) -> Any:
        assert state is not None  # No request is answered without one.
        if self._course.features is not None:
            return self._table().scaled(self._course, state)
        return self._worker.data if self._consent.data is None else Path(self._consent.data)

    def _table(self) -> TableRows:
        return self._worker.rows(self._course, self._consent, self._site.name)

    def _plan(self) -> bytes | None:
        source = self._record.plan()
        self._course.check_plan(source, "the site's copy of the plan")
        return source

    def _states(self) -> Path:
        return self._site.state / "training"
