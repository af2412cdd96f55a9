"""The server's side of a series of sums: each needs every site, and is saved before it goes out."""

import logging
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from ..._base.checks import quoted
from ..._base.errors import DropoutError, PeerError
from ..._link.remote import RemoteSites
from ..._protocol.session import Terms
from ..link import PinnedLink
from ..progress import Progress
from ..state import StudyState
from .chain import Chain, digest_of_given, like
from .questions import Question

log = logging.getLogger("secagg.study")

T = TypeVar("T")

LATEST = "latest"  # the role of the saved state


def run_chain(chain: Chain[T], terms: Terms, sites: RemoteSites, out: Path) -> T:
    """Take the sums that `out` does not hold yet. If it holds all, no site is asked anything."""
    progress = Progress(out, terms, chain.stage)
    with progress.locked():
        progress.load()
        state = progress.state(LATEST) or chain.first
        if not isinstance(result := chain.next(state), Question):
            return result
        try:
            with _RosterLink(sites, terms, chain.stage) as link:
                return _run_session(chain, state, link, progress)
        except DropoutError as error:
            advice = "Mend that, and run the study again"
            raise DropoutError(f"{error}. {advice}", error.pending) from None


def _run_session(chain: Chain[T], state: StudyState, link: "_RosterLink", progress: Progress) -> T:
    link.greet_everyone()
    if state.step:
        # No site can check a sum of the last session now. If none took it then, it is made again.
        link.ask_for_states()
        while state.step and not link.signatures(state):
            state = chain.earlier(state, state.step - 1)
    link.publish(state)
    while isinstance(question := chain.next(state), Question):
        result, patch = link.exact_sum(
            state.step, chain.stage, like(question), given=digest_of_given(question)
        )
        state = chain.after(state, result.sum)
        progress.save({LATEST: state})
        link.publish(state, patch=patch)
        log.info("sum %d of the %s is done", state.step, chain.stage)
    return question


class _RosterLink(PinnedLink):
    """Whatever the terms' threshold: a sum less the same sum without one site is that site's."""

    def greet_everyone(self) -> None:
        self._attendance.greet(0, self._sites.addresses(), self._greeted)
        self._check_everyone()

    def _cohort_for_sums(self) -> list[str]:
        self._check_everyone()
        return list(self._sites.names)

    def _check_everyone(self) -> None:
        attendance = self._attendance
        if absent := [name for name in self._sites.names if name not in attendance.present]:
            reasons = "".join(f"; {at}: {why.reason}" for at, why in attendance.reasons.items())
            raise DropoutError(
                f"statistics need every site, and lack {quoted(absent)}{reasons}", absent
            )

    def _carry(
        self, messages: Mapping[str, bytes], tickets: Mapping[str, str], skip: Container[str] = ()
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        yield from super()._carry(messages, tickets, skip)
        self._check_everyone()  # The others would refuse to go on without a site.
