"""The server's connection to the sites of a pinned study, for one session."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..._aggregator.collector import patch_without_aux
from ..._aggregator.driver import Collecting
from ..._base.errors import DropoutError, PeerError
from ..._codec.kinds import Kind, claimed_kind
from ..._link.messages import WORK, NoReplyError, NoWordError, SiteTask, no_reply
from ..._parties.steps import NoReply
from ..._protocol.handshake import REPLY_TO as HANDSHAKE_ASKS
from ..._values.result import Result, sums_of
from ...federation import RemoteSites
from ...federation._network import Network, OpenRequest
from ...training import TrainingCollector, TrainingRequest
from ...training._server.study import PinnedCollector
from ..messages import PinnedReply, PinnedTask, StateUpdate
from ..state import StudyState
from ..state_feed import StateFeed
from .course import MODEL, NO_MORE_SCORES, PREPARE_TAG, Course, bound_to

R = TypeVar("R")

_REQUESTS = (Kind.REQUEST, Kind.TRAINING_REQUEST, Kind.SUM_REQUEST)
_LACKS_STATE = NoReply("it lacks the study's state, and no other site has signed that")


class PinnedNetwork(Network):
    """Each request names the study's state, and brings what its site needs to reach that.

    `count_try` is called for each request to train, just before any site can get it.
    """

    def __init__(self, sites: RemoteSites, course: Course, count_try: Callable[[], None]) -> None:
        super().__init__(sites, course.terms, course.training.bits)
        self._course, self._states = course, StateFeed(course.terms)
        self._count_try = count_try
        self._last_opened: OpenRequest
        self._reasons: dict[str, str] = {}  # why sites are missing from the running sum

    def publish(
        self,
        state: StudyState,
        *,
        patch: StateUpdate | None = None,
        signatures: Mapping[str, bytes] | None = None,
    ) -> None:
        shared = self._course.shared(state)
        needs_signature = self._course.needs_signature(shared)
        self._states.publish(
            shared, needs_signature=needs_signature, patch=patch, signatures=signatures
        )

    def signatures(self, state: StudyState) -> dict[str, bytes]:
        return self._states.signatures(state.digest)

    def ask_for_states(self) -> None:
        """Before the first `publish`: learn what the sites hold."""
        self._send_states(list(self._attendance.present))

    def share(self) -> None:
        """Bring the state to the sites that lack it, where no request carries it."""
        present = self._attendance.present
        self._send_states([name for name in present if not self._states.holds(name)])

    def share_with_all(self, number: int) -> list[str]:
        """As `share`, to resting sites too. Return those that still lack the state."""
        self._attendance.end_rests()
        self.begin_round(number)
        self.share()
        return [name for name in self._sites.names if not self._states.holds(name)]

    def check_enough(self) -> None:
        """Raises `DropoutError`, with the sites' reasons, if too few are left for a sum."""
        self._attendance.cohort(self._sites.names)

    def begin_round(self, number: int) -> None:
        self.has_stopped_site = False
        super().begin_round(number)

    def round_lost(self, number: int, error: DropoutError) -> None:
        """A pinned study skips no round."""
        raise error

    def prepare(self) -> tuple[Result, StateUpdate]:
        """Run the sum that scales a table's columns. Return it, and its patch."""
        assert self._aggregator is not None
        assert self._course.features is not None
        self._prepare_keys(self._attendance.cohort(self._sites.names))
        cohort = self._attendance.cohort(self._sites.names)
        tickets = self._tickets_of(cohort)
        collector = self._aggregator.open_round(
            0,
            like=self._course.features.sums_like(),
            tag=PREPARE_TAG,
            cohort=cohort,
            model=self._bound(tickets),
        )
        return self.run(collector, tickets), StateUpdate(patch=collector.patch(), tickets=tickets)

    def open(
        self,
        request: TrainingRequest,
        selected: Sequence[str],
        state_ids: Mapping[str, str],
        **options: Any,
    ) -> OpenRequest:
        self._last_opened = super().open(request, selected, state_ids, **options)
        if request.train:
            self._count_try()
        return self._last_opened

    def run(
        self,
        collector: Collecting[R],
        tickets: Mapping[str, str],
        skip: frozenset[str] = frozenset(),
    ) -> R:
        """A lost sum's error gives only the sites' reasons. The core's advice fits no study."""
        self._reasons = {}
        try:
            return super().run(collector, tickets, skip)
        except DropoutError as error:
            if not self._reasons:
                raise
            reasons = "; ".join(f"{name}: {reason}" for name, reason in self._reasons.items())
            raise DropoutError(f"too few sites completed a sum: {reasons}", error.pending) from None

    def last_training(self) -> tuple[Result, StateUpdate]:
        """The sum of the round that has just trained, and its patch. Models must be checked."""
        opened = self._last_opened
        assert isinstance(opened.collector, PinnedCollector)
        collector, result = opened.collector.finished
        needs_aux = self._course.training.strategy_name == "scaffold"
        if needs_aux and sums_of(result)[0].is_aux_spoiled:
            self.has_stopped_site = True
            raise DropoutError("a site's loss is NaN or too large, so no variates can be checked")
        patch = collector.patch() if needs_aux else patch_without_aux(collector)
        return result, StateUpdate(patch=patch, tickets=opened.tickets)

    def _bound(self, tickets: Mapping[str, str]) -> bytes:
        return bound_to(self._states.state, tickets)

    def _collector_by_digest(
        self, request: TrainingRequest, options: Mapping[str, Any]
    ) -> TrainingCollector:
        if not self._course.training.check_model:
            return super()._collector_by_digest(request, options)
        model = self._states.state.part(MODEL)
        return PinnedCollector(request, self._aggregator, model, **options)

    def _send_states(self, names: Sequence[str]) -> None:
        if names:
            with self.aggregating():
                list(self._carry(dict.fromkeys(names, b""), self._tickets_of(names)))

    def _ask(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """A site that turns out to lack the state is asked once more, with the whole of it."""
        lacking = []
        for name, reply in super()._ask(names, messages, tickets):
            if isinstance(reply, NoReplyError) and reply.reply is _LACKS_STATE:
                lacking.append(name)
            else:
                yield name, reply
        if lacking:
            yield from super()._ask(lacking, messages, tickets)

    def _is_a_stop(self, error: PeerError) -> bool:
        """Whether only the site's operator can mend it."""
        if isinstance(error, NoWordError):
            return False
        reply = no_reply(error)
        return reply is not _LACKS_STATE and NO_MORE_SCORES not in reply.reason

    def _failed(self, name: str, error: PeerError) -> None:
        self._reasons[name] = str(error)
        super()._failed(name, error)

    def _task(self, name: str, message: bytes, tickets: Mapping[str, str]) -> SiteTask:
        kind = claimed_kind(message)
        if not self._states.has_state:
            message = PinnedTask(b"", StateUpdate(), b"").to_bytes()
        elif not message or kind in _REQUESTS:
            update = self._states.update_for(name)
            if update.tickets == tickets:
                update = replace(update, tickets={})
            message = PinnedTask(self._states.state.digest, update, message).to_bytes()
        # A session holds the whole study, so it goes only with what may start a site's file.
        may_be_first = kind is None or kind in HANDSHAKE_ASKS
        return SiteTask(WORK, self._session if may_be_first else None, tickets, message)

    def _received(self, name: str, payload: bytes, for_good: bool | None) -> bytes:
        if claimed_kind(payload) is Kind.PINNED_REPLY:
            reply = PinnedReply.from_bytes(payload)
            self._states.note(name, reply)
            if self._states.has_state and not self._states.holds(name):
                raise NoReplyError(self._states.out_of_reach(name) or _LACKS_STATE)
            payload = reply.answer
        return super()._received(name, payload, for_good)
