"""Where a study's sites are, and which of them are there now."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from .. import Identity, PublicIdentity, Session
from .._base.errors import PeerError, UsageError
from .._base.files import PathLike
from ._messages import HELLO, WORK, Hello, SiteTask, payload_of

log = logging.getLogger("secagg.federation")

SiteExchange = Callable[[dict[Any, bytes]], Iterable[tuple[Any, bytes | str]]]
LONGEST_REST = 15  # rounds


class RemoteSites:
    """Sites on other machines, each a `StudySite`. Give it to `Experiment` in place of the data.

    Args:
        exchange: sends `{address: message}`, and yields `(address, reply)` for each site that
            answers in time. In place of a reply it may yield a str that says what went wrong.
        identity: the server's key file, or its `Identity`.
        roster: each site's public key file, or its `PublicIdentity`.
        addresses: returns the addresses that are connected now, and is called before each round.
            By default a site's address is its name.
    """

    def __init__(
        self,
        exchange: SiteExchange,
        *,
        identity: PathLike | Identity,
        roster: Iterable[PathLike | PublicIdentity],
        addresses: Callable[[], Iterable[Hashable]] | None = None,
    ) -> None:
        if not callable(exchange):
            raise UsageError("exchange must be a function of {address: message}")
        if addresses is not None and not callable(addresses):
            raise UsageError("addresses must be a function that returns the connected addresses")
        if isinstance(roster, str | os.PathLike) or not isinstance(roster, Iterable):
            raise UsageError("roster must list the sites' public key files")
        self.exchange = exchange
        self.identity = identity if isinstance(identity, Identity) else Identity.load(identity)
        publics = (p if isinstance(p, PublicIdentity) else PublicIdentity.load(p) for p in roster)
        self.roster = tuple(sorted(publics, key=lambda public: public.name))
        self.names = tuple(public.name for public in self.roster)
        self.addresses = addresses or (lambda: self.names)


class Attendance:
    """The sites that take part in one session, each with its address and ticket.

    A site that fails must be greeted again. One that keeps failing rests for ever more rounds, so
    that it neither holds up each round nor, without a threshold, sinks it.
    """

    def __init__(self, sites: RemoteSites, session: Session | None) -> None:
        self.present: dict[str, Hello] = {}
        self.reasons: dict[Hashable, str] = {}  # why an address is not among them
        self._sites, self._session = sites, session
        self._addresses: dict[str, Hashable] = {}
        self._outsiders: set[Hashable] = set()
        self._failures: Counter[Hashable] = Counter()
        self._rest_until: dict[Hashable, int] = {}
        self._round = 0

    def greet(self, round: int, needed: int) -> None:
        """Drop the sites that have gone, and greet those that are new or have failed."""
        self._round = round
        connected = dict.fromkeys(self._sites.addresses())
        for name in [name for name in self.present if self._addresses[name] not in connected]:
            log.warning("site %r is no longer connected", name)
            del self.present[name]
        settled = self._outsiders | {self._addresses[name] for name in self.present}
        strangers = [address for address in connected if address not in settled]
        resting = [each for each in strangers if self._rest_until.get(each, 0) > round]
        self._greet([address for address in strangers if address not in resting])
        if len(self.present) < needed:
            self._greet(resting)

    def tickets(self, cohort: Iterable[str]) -> dict[str, str]:
        return {name: self.present[name].ticket for name in cohort}

    def task(self, tickets: Mapping[str, str], payload: bytes) -> bytes:
        return SiteTask(WORK, self._session, tickets, payload).to_bytes()

    def exchange(self, tasks: Mapping[str, bytes]) -> Iterator[tuple[str, bytes | PeerError]]:
        """Yield each named site's reply or the reason for none, and at the end the silent ones."""
        waiting = {self._addresses[name]: name for name in tasks}
        for address, reply in self._sites.exchange({a: tasks[n] for a, n in waiting.items()}):
            if (name := waiting.pop(address, None)) is None:
                continue
            outcome: bytes | PeerError
            try:
                outcome = payload_of(reply)
            except PeerError as error:
                outcome = error
            yield name, outcome
        for name in waiting.values():
            yield name, PeerError("no reply in time")

    def failed(self, name: str, reason: str) -> None:
        if self.present.pop(name, None) is not None:
            self._rest(self._addresses[name], reason)

    def counted(self, names: Iterable[str]) -> None:
        for name in names:
            self._failures.pop(self._addresses[name], None)

    def _greet(self, addresses: list[Hashable]) -> None:
        if not addresses:
            return
        message = SiteTask(HELLO, self._session, {}).to_bytes()
        replies = dict(self._sites.exchange(dict.fromkeys(addresses, message)))
        for address in addresses:
            try:
                hello = Hello.from_reply(replies.get(address, "no reply in time"))
            except PeerError as error:
                log.warning("site %r is left out: %s", address, error)
                self._rest(address, str(error))
                continue
            if hello.public not in self._sites.roster:
                log.warning("site %r is left out: its key is not on the roster", address)
                self.reasons[address] = "its key is not on the roster"
                self._outsiders.add(address)
                continue
            # A restarted site may come back under a new address.
            self.present[hello.public.name], self._addresses[hello.public.name] = hello, address
            self.reasons.pop(address, None)

    def _rest(self, address: Hashable, reason: str) -> None:
        rest = min(2 ** self._failures[address] - 1, LONGEST_REST)
        self._rest_until[address] = self._round + 1 + rest
        self._failures[address] += 1
        self.reasons[address] = reason
