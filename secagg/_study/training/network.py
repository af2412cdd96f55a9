"""The server's connection to the sites, for one session of a pinned study's training."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..._aggregator.collector import patch_without_aux
from ..._base.errors import DropoutError, PeerError
from ..._link.messages import NoWordError, no_reply
from ..._values.result import Result, sums_of
from ...federation import RemoteSites
from ...federation._network import Network, OpenRequest
from ...training import TrainingCollector, TrainingRequest
from ...training._server.study import PinnedCollector
from ..link import LACKS_STATE, PinnedLink
from ..messages import StateUpdate
from ..state import TRAINING, StudyState
from .course import MODEL, NO_MORE_SCORES, PREPARE_TAG, Course


class PinnedNetwork(PinnedLink, Network):
    """A pinned link that carries training requests, as an experiment's network does.

    `PinnedLink` comes first, so it wraps each request in the study's state and unwraps each reply.
    It hands `bits`, and all that is about models and costs, on to `Network`.

    `count_try` is called for each request to train, just before any site can get it.
    """

    def __init__(self, sites: RemoteSites, course: Course, count_try: Callable[[], None]) -> None:
        super().__init__(sites, course.terms, TRAINING, bits=course.training.bits)
        self._course, self._count_try = course, count_try
        self._last_opened: OpenRequest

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
        assert self._course.features is not None
        return self.exact_sum(0, PREPARE_TAG, self._course.features.sums_like())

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

    def _collector_by_digest(
        self, request: TrainingRequest, options: Mapping[str, Any]
    ) -> TrainingCollector:
        if not self._course.training.check_model:
            return super()._collector_by_digest(request, options)
        model = self._states.state.part(MODEL)
        return PinnedCollector(request, self._aggregator, model, **options)

    def _send_states(self, names: Sequence[str]) -> None:
        with self.aggregating():
            super()._send_states(names)

    def _is_a_stop(self, error: PeerError) -> bool:
        """Whether only the site's operator can mend it."""
        if isinstance(error, NoWordError):
            return False
        reply = no_reply(error)
        return reply is not LACKS_STATE and NO_MORE_SCORES not in reply.reason
