"""The server's connection to the sites, for one session of one stage of a pinned study."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .._aggregator.driver import Collecting
from .._base.errors import DropoutError, PeerError
from .._codec.kinds import Kind, claimed_kind
from .._link.link import Link
from .._link.messages import WORK, NoReplyError, SiteTask
from .._link.remote import RemoteSites
from .._parties.steps import NoReply
from .._protocol.handshake import REPLY_TO as HANDSHAKE_ASKS
from .._protocol.session import Terms
from .._values.result import Result
from .messages import PinnedReply, PinnedTask, StateUpdate
from .state import StudyState, bound_to
from .state_feed import StateFeed

R = TypeVar("R")

_REQUESTS = (Kind.REQUEST, Kind.TRAINING_REQUEST, Kind.SUM_REQUEST)
LACKS_STATE = NoReply("it lacks the study's state, and no other site has signed that")


class PinnedLink(Link):
    """Each request names the stage's state, and brings what its site needs to reach that."""

    def __init__(self, sites: RemoteSites, terms: Terms, stage: str, **options: Any) -> None:
        super().__init__(sites, terms, **options)
        self._stage, self._states = stage, StateFeed(terms, stage)
        self._reasons: dict[str, str] = {}  # why sites are missing from the running sum

    def publish(self, state: StudyState, *, patch: StateUpdate | None = None) -> None:
        self._states.publish(state, needs_signature=True, patch=patch)

    def signatures(self, state: StudyState) -> dict[str, bytes]:
        return self._states.signatures(state.digest)

    def ask_for_states(self) -> None:
        """Before the first `publish`: learn what the sites hold."""
        self._send_states(list(self._attendance.present))

    def exact_sum(
        self, round: int, tag: str, like: Any, *, given: bytes = b""
    ) -> tuple[Result, StateUpdate]:
        """Run a sum that no model takes part in, bound to `given` too. Return it, and its patch."""
        assert self._aggregator is not None
        self._prepare_keys(self._cohort_for_sums())
        cohort = self._cohort_for_sums()  # A site may have dropped out of the handshake.
        tickets = self._tickets_of(cohort)
        collector = self._aggregator.open_round(
            round, like=like, tag=tag, cohort=cohort, model=self._bound(tickets) + given
        )
        return self.run(collector, tickets), StateUpdate(patch=collector.patch(), tickets=tickets)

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

    def _cohort_for_sums(self) -> list[str]:
        return self._attendance.cohort(self._sites.names)

    def _bound(self, tickets: Mapping[str, str]) -> bytes:
        return bound_to(self._states.state, tickets)

    def _send_states(self, names: Sequence[str]) -> None:
        if names:
            list(self._carry(dict.fromkeys(names, b""), self._tickets_of(names)))

    def _ask(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """A site that turns out to lack the state is asked once more, with the whole of it."""
        lacking = []
        for name, reply in super()._ask(names, messages, tickets):
            if isinstance(reply, NoReplyError) and reply.reply is LACKS_STATE:
                lacking.append(name)
            else:
                yield name, reply
        if lacking:
            yield from super()._ask(lacking, messages, tickets)

    def _failed(self, name: str, error: PeerError) -> None:
        self._reasons[name] = str(error)
        super()._failed(name, error)

    def _task(self, name: str, message: bytes, tickets: Mapping[str, str]) -> SiteTask:
        kind = claimed_kind(message)
        if not self._states.has_state:
            message = PinnedTask(self._stage, b"", StateUpdate(), b"").to_bytes()
        elif not message or kind in _REQUESTS:
            update = self._states.update_for(name)
            if update.tickets == tickets:
                update = replace(update, tickets={})
            message = PinnedTask(self._stage, self._states.state.digest, update, message).to_bytes()
        # A session holds the whole study, so it goes only with what may start a site's file.
        may_be_first = kind is None or kind in HANDSHAKE_ASKS
        return SiteTask(WORK, self._session if may_be_first else None, tickets, message)

    def _received(self, name: str, payload: bytes, for_good: bool | None) -> bytes:
        if claimed_kind(payload) is Kind.PINNED_REPLY:
            reply = PinnedReply.from_bytes(payload)
            self._states.note(name, reply)
            if self._states.has_state and not self._states.holds(name):
                raise NoReplyError(self._states.out_of_reach(name) or LACKS_STATE)
            payload = reply.answer
        return super()._received(name, payload, for_good)
