"""A site's side of a series of sums: it answers only the question that its own state calls for."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..._base.errors import AnalysisError, PeerError, RuleError
from ..._native.base import Buffer
from ..._node.task import Task
from ..._parties.checked_mean import checked_mean
from ..._protocol.request import Request
from ..._values.base import Snapshot
from ..._values.patch import Patch
from ..requests import check_exact_sum, signed_request_in
from ..site_stage import SiteStage, Visit
from ..state import StudyState, bound_to
from .chain import TOTALS, Chain, digest_of_given, like
from .questions import OwnRows, Question

log = logging.getLogger("secagg.site")


class ChainStage(SiteStage):
    """`rows` reads the site's rows. It is not called for a request that is refused."""

    def __init__(self, visit: Visit, chain: Chain[Any], rows: Callable[[], OwnRows]) -> None:
        super().__init__(visit, chain.stage)
        self._chain, self._rows = chain, rows

    def state(self) -> StudyState:
        return super().state() or self._chain.first

    def _after(self, state: StudyState, patch: Buffer, tickets: Mapping[str, str]) -> StudyState:
        opened, node = Patch(patch), self._visit.node
        question = self._checked_question(state, signed_request_in(opened), tickets)
        result = checked_mean(opened, Snapshot.copy_of(like(question)), node).result
        if len(result.nodes) < len(node.session.nodes):
            raise PeerError("statistics need every site, and the sum leaves some out")
        return self._chain.after(state, result.sum)

    def _answer(self, state: StudyState, message: Buffer, tickets: Mapping[str, str]) -> bytes:
        self._visit.what = f"sum {state.step + 1} of the {self.name}"
        signed = Request.parse(message, self._visit.node.session)
        question = self._checked_question(state, signed, tickets)
        # The same rows give the same sum, so repeating it shows nothing, and needs no limit.
        task = Task(count_for_study=self._begin, needs_whole_cohort=True)
        bound = bound_to(state, tickets) + digest_of_given(question)
        return self._send_sums(message, task, bound, partial(self._own_sums, question))

    def _checked_question(
        self, state: StudyState, signed: Request, tickets: Mapping[str, str]
    ) -> Question:
        try:
            question = self._chain.next(state)
        except AnalysisError as error:
            raise RuleError(str(error)) from None
        if not isinstance(question, Question):
            raise RuleError(f"the study has no further sum of the {self.name}")
        if len(signed.cohort) < len(self._visit.node.session.nodes):
            raise PeerError("statistics need every site, and the request leaves some out")
        bound = bound_to(state, tickets) + digest_of_given(question)
        check_exact_sum(signed, state.step, self.name, like(question), bound)
        return question

    def _begin(self) -> None:
        self._visit.record.hold_to_data(self.name, self._visit.consent)
        log.info("%s", self._visit.what)

    def _own_sums(self, question: Question) -> dict[str, Any]:
        return {TOTALS: np.asarray(question.answer(self._rows()), np.float64).ravel()}
