"""The server's side of one session with a study's sites: greetings, handshakes and sums."""

import logging
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from .._aggregator.aggregator import Aggregator
from .._aggregator.driver import Collecting, drive
from .._base.errors import DropoutError, PeerError
from .._parties.attendance import Attendance
from .._parties.keying import Keying
from .._parties.steps import SILENT, NoReply
from .._protocol.session import Session, Terms
from .messages import (
    END,
    HELLO,
    WORK,
    Hello,
    NoWordError,
    SiteTask,
    bound_tickets,
    no_reply,
    read_work_reply,
)
from .remote import RemoteSites

# Users' logging set-ups know a study's warnings by this name.
log = logging.getLogger("secagg.federation")

L = TypeVar("L", bound="Link")
R = TypeVar("R")


class Link:
    """Sessions never outlive it, so a resumed run can repeat a round but no mask.

    Use it in a `with` block. Under terms with a handshake, leaving that has the sites erase their
    keys, whatever has stopped the run.

    Attributes:
        has_stopped_site: whether any site has yet replied that it refused or failed.
    """

    def __init__(self, sites: RemoteSites, terms: Terms, *, is_plain: bool = False) -> None:
        self.has_stopped_site = False
        self._is_plain = is_plain
        self._start_session(sites, terms)

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_session()

    def _start_session(self, sites: RemoteSites, terms: Terms) -> None:
        session = terms.new_session()
        self._sites, self._terms = sites, terms
        self._attendance: Attendance[Hashable, Hello] = Attendance(session, log)
        self._aggregator = None if self._is_plain else Aggregator(session, sites.identity)
        self._session: Session | None = None if self._is_plain else session
        self._keying: Keying[Hashable, Hello] | None = None
        if self._aggregator is not None:
            self._keying = Keying(self._aggregator, self._attendance)

    def _end_session(self) -> None:
        def tell(hellos: Mapping[Hashable, Hello]) -> Iterator[Hashable]:
            connected = set(self._sites.addresses())
            ends = {
                address: SiteTask(END, self._session, {hello.public.name: hello.ticket}).to_bytes()
                for address, hello in hellos.items()
                if address in connected
            }
            for address, reply in self._sites.exchange(ends):
                try:
                    read_work_reply(reply)
                except PeerError:
                    continue
                if address in ends:
                    yield address

        if self._keying is not None:
            self._keying.end(tell)

    def connect(self, number: int) -> Mapping[str, Hello]:
        """Before the first round: return the greetings, if enough sites are there for a sum."""
        self._attendance.greet(number, self._sites.addresses(), self._greeted)
        self._attendance.cohort(self._sites.names)
        return self._attendance.present

    def run(
        self,
        collector: Collecting[R],
        tickets: Mapping[str, str],
        skip: frozenset[str] = frozenset(),
    ) -> R:
        """Drive one sum to its end. The nodes in `skip` are sent nothing."""
        with self._driving():
            return drive(collector, lambda messages: self._carry(messages, tickets, skip))

    @contextmanager
    def _driving(self) -> Iterator[None]:
        """Around a sum or a handshake. If it fails because sites refuse for good, the run stops."""
        try:
            yield
        except DropoutError:
            self._attendance.check_willing()
            raise

    def _bound(self, tickets: Mapping[str, str]) -> bytes:
        """What a request binds beyond its own fields."""
        return bound_tickets(tickets)

    def _tickets_of(self, names: Iterable[str]) -> dict[str, str]:
        return {name: self._attendance.present[name].ticket for name in names}

    def _prepare_keys(self, cohort: Sequence[str]) -> None:
        """Run a handshake, if this cohort needs one. Its asks travel as follow-ups do."""

        def carry(asks: Mapping[str, bytes]) -> Iterator[tuple[str, bytes | NoReply]]:
            for name, reply in self._carry(asks, self._tickets_of(asks)):
                yield name, no_reply(reply) if isinstance(reply, PeerError) else reply

        if self._keying is not None:
            with self._driving():
                self._keying.prepare(cohort, carry)

    def _carry(
        self, messages: Mapping[str, bytes], tickets: Mapping[str, str], skip: Container[str] = ()
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """An exchange for `drive`, inside `_driving`."""
        names = [name for name in messages if name not in skip]
        for name, reply in self._ask(names, messages, tickets):
            if isinstance(reply, PeerError):
                self.has_stopped_site |= self._is_a_stop(reply)
                self._failed(name, reply)
            yield name, reply

    def _greeted(self, known: Mapping[Hashable, Hello | None]) -> dict[Hashable, Hello | NoReply]:
        messages = {}
        for address, earlier in known.items():
            held = {} if earlier is None else {earlier.public.name: earlier.ticket}
            messages[address] = SiteTask(HELLO, self._session, held).to_bytes()
        answers: dict[Hashable, Hello | NoReply] = {}
        for address, reply in self._sites.exchange(messages):
            try:
                answers[address] = Hello.from_reply(reply)
            except PeerError as error:
                answers[address] = no_reply(error)
        return answers

    def _ask(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """One exchange. A subclass adds another for the sites that lack what a request needs."""
        return self._exchange(names, messages, tickets)

    def _exchange(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """Yield each site's reply or the reason for none, and at the end the silent sites."""
        waiting = {self._attendance.address_of(name): name for name in names}
        tasks = {}
        for address, name in waiting.items():
            tasks[address] = self._task(name, messages[name], tickets).to_bytes()
            self._sending(name, tasks[address])
        for address, reply in self._sites.exchange(tasks):
            if address not in waiting:
                continue
            name = waiting.pop(address)
            outcome: bytes | PeerError
            try:
                outcome = self._received(name, *read_work_reply(reply))
            except PeerError as error:
                outcome = error
            yield name, outcome
        for name in waiting.values():
            yield name, NoWordError(SILENT)

    def _task(self, name: str, message: bytes, tickets: Mapping[str, str]) -> SiteTask:
        return SiteTask(WORK, self._session, tickets, message)

    def _sending(self, name: str, task: bytes) -> None:
        """For a subclass that counts the traffic."""

    def _received(self, name: str, payload: bytes, for_good: bool | None) -> bytes:
        """Return what a collector takes of a site's reply."""
        return payload

    def _is_a_stop(self, error: PeerError) -> bool:
        return not isinstance(error, NoWordError)

    def _failed(self, name: str, error: PeerError) -> None:
        self._attendance.failed(name, no_reply(error))
        if self._keying is not None:
            self._keying.failed(name, no_reply(error))
