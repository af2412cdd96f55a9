"""A site's work on each message of a pinned study, up to the stage that the message is for."""

import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._base.errors import PeerError, RuleError, SecaggError, UsageError
from .._codec.kinds import Kind, claimed_kind
from .._link.messages import END, HELLO, SiteTask, error_reply, work_reply
from .._link.site_ends import end_run, greeting
from .._native.base import Buffer
from .._node.site_folder import SiteFolder
from .._parties.outbox import Outbox
from .._parties.run_files import erase_updates, run_of
from .._parties.site_steps import refusal_for
from .._protocol.agreement import study_of
from .._protocol.handshake import REPLY_TO as HANDSHAKE_ASKS
from .agreed import AgreedStudy
from .messages import PinnedTask
from .record import Consent, StudyRecord, own_states
from .refusals import Refusals
from .site_stage import SiteStage, Visit
from .state import ANALYSES, CALIBRATION, TRAINING

if TYPE_CHECKING:
    from .training.site import TrainingStage

_ASKS_OF_THE_CORE = (*HANDSHAKE_ASKS, Kind.SIGNATURE_ASK, Kind.SHARES_ASK)  # They read no row.


class PinnedWorker:
    """It reads its files anew for each message, and keeps only the parsed study and table.

    A rehearsal `fixes_seeds`, and may give its `data` as an object.

    Attributes:
        last_error: what stopped the last message, if anything did.
    """

    def __init__(
        self, config: Path, device: Any, *, fixes_seeds: bool = False, data: Any = None
    ) -> None:
        self._config, self._device, self._fixes_seeds = config, device, fixes_seeds
        self._data = data
        self.abort = threading.Event()
        self.last_error: BaseException | None = None
        self._one_at_a_time = threading.Lock()
        self._study: AgreedStudy | None = None
        self._memory: dict[str, Any] = {}
        self._memory_is_for: tuple[str, Consent] | None = None

    def handle(self, message: bytes) -> bytes:
        with self._one_at_a_time:
            self.abort, visit = threading.Event(), None
            try:
                visit = Visit(SiteFolder.load(self._config))
                reply = self._reply_to(visit, message)
            except Exception as error:  # The node catches all that the plan's training raises.
                self.last_error, refusal = error, refusal_for(error)
                if visit is not None:
                    Refusals(visit.site.state).add(visit.what, refusal.reason)
                return error_reply(refusal)
            self.last_error = visit.error
            return reply

    def check_ready(self, site: SiteFolder) -> None:
        """So that a mistake in the set-up is the operator's error, and no refusal to the server."""
        if (terms := site.accepted_terms()) is None or study_of(terms) is None:
            raise UsageError(
                f"{site.name!r} has accepted no study; run `secagg accept` with terms that hold one"
            )
        if self._agreed(site).course is not None:
            from ..training._site.node import usable_device

            usable_device(self._device)

    def _agreed(self, site: SiteFolder) -> AgreedStudy:
        if self._study is None or self._study.terms.fingerprint != site.config.terms:
            if (terms := site.accepted_terms()) is None:
                raise RuleError("this site has accepted no study; its operator must do so first")
            self._study = AgreedStudy(terms, fixes_seeds=self._fixes_seeds)
        return self._study

    def _reply_to(self, visit: Visit, message: bytes) -> bytes:
        if not isinstance(message, bytes | bytearray | memoryview):
            raise PeerError("a study's message must be bytes")
        site, task = visit.site, SiteTask.from_bytes(message)
        if task.step == END:
            return end_run(site, task, own_states(site.state))
        study = self._agreed(site)
        visit.terms, visit.record = study.terms, StudyRecord(site.state, study.terms.fingerprint)
        with visit.record.locked():
            visit.consent = visit.record.checked_consent()
            if task.step == HELLO:
                visit.what = "a greeting"
                return greeting(site, task, ())
            visit.node = site.node(task.tickets.get(site.name, ""), task.session)
            visit.memory = self._memory_for(study.terms.fingerprint, visit.consent)
            payload = self._work(study, visit, task.payload, task.tickets)
            _check_data_again(visit)
        return work_reply(payload, for_good=visit.is_for_good)

    def _memory_for(self, fingerprint: str, consent: Consent) -> dict[str, Any]:
        if self._memory_is_for != (fingerprint, consent):
            self._memory, self._memory_is_for = {}, (fingerprint, consent)
        return self._memory

    def _work(
        self, study: AgreedStudy, visit: Visit, payload: Buffer, tickets: Mapping[str, str]
    ) -> bytes:
        kind = claimed_kind(payload)
        if kind is Kind.PINNED_TASK:
            task = PinnedTask.from_bytes(payload)
            return self._stage(study, visit, task.stage).reply_to(task, tickets).to_bytes()
        if kind is not None:
            visit.what = f"a {kind.label}"
        if kind in _ASKS_OF_THE_CORE:
            return visit.node.answer(payload)
        if kind is Kind.SECOND_SUM_ASK:
            return self._training(study, visit).answer_second_sum(payload)
        raise PeerError("under a pinned study, a request must name the study's state")

    def _stage(self, study: AgreedStudy, visit: Visit, name: str) -> SiteStage:
        if name == TRAINING:
            return self._training(study, visit)
        if name == CALIBRATION:
            return self._training(study, visit).calibration()
        if name != ANALYSES or study.analyses is None:
            raise RuleError(f"the study has no stage {name!r}")
        from .statistics.site import ChainStage

        consent = visit.consent
        read = partial(study.analyses.rows, Path(consent.data or ""), consent.file_options)
        return ChainStage(visit, study.analyses.chain(), partial(visit.remembered, ANALYSES, read))

    def _training(self, study: AgreedStudy, visit: Visit) -> "TrainingStage":
        if study.course is None:
            raise RuleError("the study trains no model")
        from .training.site import TrainingStage

        return TrainingStage(visit, study.course, self._device, self._data, self.abort)


def _check_data_again(visit: Visit) -> None:
    """If they have changed while they were read, nothing that was made of them may leave."""
    try:
        visit.record.checked_consent()
    except SecaggError:
        visit.memory.clear()
        Outbox(visit.node).replies.keep_only(())
        erase_updates(own_states(visit.site.state), run_of(visit.node))
        raise
