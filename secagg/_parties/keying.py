"""When a run needs a handshake, and with which sites. Without one in the terms, this does nothing.

A handshake costs three exchanges, so one serves for as long as it can. It takes in every site that
is there, and not only a round's cohort. Another is needed only for a site that was not in it, has
a new node file, or has lost its keys, and before any site's keys grow too old.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic

from .._aggregator.aggregator import Aggregator
from .._aggregator.driver import drive
from .._base.checks import quoted
from .._base.errors import PeerError
from .._node.key_store import LACKS_KEYS, SECONDS_A_DAY
from .attendance import Address, Attendance, M
from .steps import SILENT, UNREADABLE, NoReply, log

# Takes a handshake's asks by the sites' names, and yields the answers of those that reply.
CarryAsks = Callable[[Mapping[str, bytes]], Iterable[tuple[str, bytes | NoReply]]]


class Keying(Generic[Address, M]):
    """The server's record of which sites hold this run's keys, and until when."""

    def __init__(self, aggregator: Aggregator, attendance: Attendance[Address, M]) -> None:
        self._aggregator, self._attendance = aggregator, attendance
        self._holders: list[M] = []  # one for each node file that may hold keys of this run
        self._tickets: dict[str, str] = {}  # of the last handshake's members
        self._renew_at = 0.0

    def prepare(self, cohort: Sequence[str], carry: CarryAsks) -> None:
        """Before a round: run a handshake, if this cohort needs one.

        A site that drops out of it is no longer present, so choose the cohort again afterwards.

        Raises:
            DropoutError: too few sites completed it.
        """
        if not self._aggregator.session.handshake or self._serves(cohort):
            return
        attendance, started = self._attendance, time.time()
        everyone = attendance.usable(attendance.present)
        # With a threshold, the terms can forbid a large cohort and allow a smaller one.
        invited = everyone if attendance.can_sum(everyone) else cohort
        members = {name: attendance.present[name] for name in invited}
        self._holders = list(dict.fromkeys([*self._holders, *members.values()]))
        self._tickets = {}
        handshake = self._aggregator.handshake(cohort=invited)

        def exchange(asks: Mapping[str, bytes]) -> Iterator[tuple[str, bytes | PeerError]]:
            reasons = dict.fromkeys(asks, SILENT)
            for name, reply in carry(asks):
                if isinstance(reply, NoReply):
                    reasons[name] = reply
                    yield name, PeerError(reply.reason)
                else:
                    reasons[name] = UNREADABLE
                    yield name, reply
            for name in handshake.pending:
                attendance.failed(name, reasons[name])

        self._tickets = {name: members[name].ticket for name in drive(handshake, exchange)}
        # Half, so that the keys outlast a round that starts just before then.
        days = min(members[name].max_key_days for name in self._tickets) / 2
        self._renew_at = started + days * SECONDS_A_DAY

    def failed(self, name: str, reply: NoReply) -> None:
        """Most failures leave a site's keys as they were."""
        if LACKS_KEYS in reply.reason:
            self._tickets.pop(name, None)

    @property
    def has_given_keys(self) -> bool:
        return bool(self._holders)

    def end(self, tell: Callable[[Mapping[Address, M]], Iterable[Address]]) -> None:
        """Have the sites erase this run's keys, and warn of those that may not have.

        `tell` sends the message to some sites, and yields those that confirm it. If it fails, that
        is only logged: it must not hide the run's own error or result.
        """
        untold, holders = self._holders, set(self._holders)
        self._holders, self._tickets = [], {}
        try:
            # A site that came back under a new address has a file for each, and is told of both.
            while untold:
                told = {self._attendance.address_of(each.public.name): each for each in untold}
                told_now = set(told.values())
                untold = [each for each in untold if each not in told_now]
                for address in tell(told):
                    holders.discard(told[address])
        except Exception as error:
            log.warning("secagg: the message that ends the run could not be sent: %r", error)
        finally:
            if holders:
                log.warning(
                    "secagg: %s may still hold this run's keys. They erase them once they are old, "
                    "or when their operators run `secagg erase-keys`",
                    quoted(sorted({member.public.name for member in holders})),
                )

    def _serves(self, cohort: Sequence[str]) -> bool:
        present = self._attendance.present
        has_all = all(self._tickets.get(name) == present[name].ticket for name in cohort)
        return has_all and time.time() < self._renew_at
