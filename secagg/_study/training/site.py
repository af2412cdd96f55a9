"""A site's side of a study's training: it compares each request with its own, and then trains.

So all that the server can still choose is who takes part, which of a round's few tries to keep, and
when to stop.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..._base.errors import PeerError, RuleError
from ..._codec.kinds import Kind, claimed_kind
from ..._native.base import Buffer
from ..._node.task import Task
from ..._protocol.request import Request
from ...federation._functions import BUILT_IN
from ...federation._site import keep_failure
from ...training import TrainingReply, TrainingRequest
from ...training._site.node import PinnedNode
from ...training._site.state import StateStore
from ...training._wire.messages import SumRequest
from ..messages import StateUpdate
from ..record import TooManyTriesError, own_states
from ..refusals import Refusals
from ..site_stage import SiteStage, Visit
from ..state import TRAINING, StudyState, bound_to
from ..statistics.questions import OwnRows
from ..statistics.site import ChainStage
from .calibration import calibration_chain, scored_rows
from .course import MODEL, NO_MORE_SCORES, Course, snapshot_of
from .first_model import check_first_model
from .follower import SCORE_TAG, Follower
from .plan_source import plan_class
from .rows import TableRows, extract_for

log = logging.getLogger("secagg.site")


class TrainingStage(SiteStage):
    """`data` is a rehearsal's, where that is an object and no file."""

    def __init__(
        self, visit: Visit, course: Course, device: Any, data: Any, abort: threading.Event
    ) -> None:
        super().__init__(visit, TRAINING)
        self._course, self._device, self._own_data, self._abort = course, device, data, abort
        self._site, self._node, self._record = visit.site, visit.node, visit.record
        self._follower = Follower(course, visit.consent.roles, visit.node)

    def answer_second_sum(self, ask: Buffer) -> bytes:
        node = self._training_node(self.state(), b"")
        return self._noted(node, node.handle(ask))

    def calibration(self) -> ChainStage:
        """The stage that follows, once this site holds the last model."""
        course, last = self._course, self.state()
        if not course.calibrates:
            raise RuleError("the study has no calibration")
        if last is None or course.round_of(last) < course.training.rounds:
            raise PeerError("this site does not hold the last model")

        def rows() -> OwnRows:
            return scored_rows(course, self._plan(), last, self._table())

        return ChainStage(self._visit, calibration_chain(course, last), rows)

    def _after(self, state: StudyState, patch: Buffer, tickets: Mapping[str, str]) -> StudyState:
        return self._follower.after(state, patch, tickets)

    def _check_whole(self, later: StudyState, update: StateUpdate) -> None:
        course = self._course
        if course.needs_signature(later):
            super()._check_whole(later, update)
            return
        course.check_unsigned(later)
        if course.training.check_model:
            with plan_class(course.training, self._plan()) as kind:
                check_first_model(later.part(MODEL), snapshot_of(course.build(kind).first_model))

    def _keep(self, state: StudyState | None, later: StudyState, update: StateUpdate) -> None:
        super()._keep(state, later, update)
        before, after = self._own_id(state), self._own_id(later)
        if after is not None and after != before:  # Only now is it known which try has counted.
            StateStore(own_states(self._site.state)).drop_others(after, before)
        if self._course.needs_signature(later) and (done := self._course.round_of(later)) > 0:
            how = f"signed by {update.signer!r}" if update.whole else "checked"
            log.info("the model of round %d is %s", done, how)

    def _own_id(self, state: StudyState | None) -> str | None:
        """That of the layers, moments and variates which the site has in that state."""
        counted: dict[str, str] = {} if state is None else state.facts.get("counted", {})
        return counted.get(self._site.name)

    def _answer(self, state: StudyState, message: Buffer, tickets: Mapping[str, str]) -> bytes:
        kind, bound = claimed_kind(message), bound_to(state, tickets)
        if kind is Kind.REQUEST:
            return self._prepare(state, message, tickets)
        if kind is Kind.SUM_REQUEST:
            self._visit.what = "a later sum"
            self._follower.check_later_sum(SumRequest.from_bytes(message))
            node = self._training_node(state, bound)
            # It reads no row, and a node joins each function's sum once for each update.
            return self._noted(node, node.handle_checked(message, lambda: None, self._abort))
        given = TrainingRequest.from_bytes(message)
        self._visit.what = f"{'training' if given.train else 'scoring'} in round {given.round}"
        signed = Request.parse(given.secagg or b"", self._node.session)
        request = self._follower.checked_request(state, given, signed, tickets)
        with plan_class(self._course.training, self._plan()) as plan:
            node = self._training_node(state, bound, plans=[plan])
            reply = node.handle_checked(request, self._counter(signed), self._abort)
        return self._noted(node, reply)

    def _prepare(self, state: StudyState, message: Buffer, tickets: Mapping[str, str]) -> bytes:
        self._visit.what = "scaling the columns"
        signed = Request.parse(message, self._node.session)
        self._follower.check_preparation(state, signed, tickets)
        task = Task(count_for_study=self._counter(signed))
        bound = bound_to(state, tickets)
        return self._send_sums(message, task, bound, lambda: self._table().sums(self._course))

    def _counter(self, signed: Request) -> Callable[[], None]:
        def count() -> None:
            training = self._course.training
            try:
                self._record.count(signed.round, signed.tag, signed.digest.hex(), training.retries)
            except TooManyTriesError as error:
                if signed.tag == SCORE_TAG:
                    raise PeerError(f"{error}; {NO_MORE_SCORES}") from None
                raise RuleError(f"{error}; to go on, all sites must accept new terms") from None
            what = self._visit.what
            log.info("%s", f"{what} of {training.rounds}" if signed.round else what)

        return count

    def _training_node(self, state: StudyState | None, bound: bytes, **options: Any) -> PinnedNode:
        is_checked = state is not None and self._course.training.check_model
        return PinnedNode(
            self._site.name,
            partial(self._data, state),
            state.part(MODEL) if state is not None and is_checked else None,
            state=own_states(self._site.state),
            secagg=self._node,
            sums={} if self._course.training.check_model else BUILT_IN,
            tickets=bound,
            device=self._device,
            **options,
        )

    def _noted(self, node: PinnedNode, reply: bytes) -> bytes:
        """Keep what the operator must know of the node's refusal or failure."""
        record = node.last_round
        keep_failure(self._site, record)
        self._visit.error = record.error or record.validation_error
        self._visit.is_for_good = record.refused_for_good
        if record.error is not None:
            stopped = TrainingReply.from_bytes(reply)
            if stopped.step is not None:  # A failure on the rows names no step.
                Refusals(self._site.state).add(self._visit.what, stopped.reason or "")
        return reply

    def _data(self, state: StudyState | None) -> Any:
        assert state is not None  # No request is answered without one.
        if self._course.features is not None:
            return self._table().scaled(self._course, state)
        path = self._visit.consent.data
        return self._own_data if path is None else Path(path)

    def _table(self) -> TableRows:
        course, consent = self._course, self._visit.consent

        def read() -> TableRows:
            extract = extract_for(course, Path(consent.data or ""), consent.file_options)
            return TableRows.of(course, extract, self._site.name)

        return self._visit.remembered(TRAINING, read)

    def _plan(self) -> bytes | None:
        source = self._record.plan()
        self._course.check_plan(source, "the site's copy of the plan")
        return source
