"""The server's side of a federation, for any runtime: who is who, and the steps of a round."""

import logging
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Generic, TypeVar

from .. import Aggregator, Collector, Identity, PublicIdentity, Result, Session, SparseGraph
from .._base.errors import DropoutError, PeerError, UsageError
from .._base.files import PathLike
from ._envelope import (
    ANSWER,
    HELLO,
    PROTECT,
    Envelope,
    bound_model,
    checked,
    envelope,
    field,
    to_json,
)
from ._site import is_ticket

log = logging.getLogger("secagg.integrations")

Address = TypeVar("Address", bound=Hashable)  # the runtime's own name for a site
Replies = Iterable[tuple[Address, object]]  # each an envelope, or the reason for a failure as a str
Exchange = Callable[[Mapping[Address, Envelope]], Replies[Address]]


@dataclass(frozen=True)
class _Member:
    public: PublicIdentity
    ticket: str


@dataclass(frozen=True)
class OpenRound(Generic[Address]):
    """Send `request` with the task to each of `cohort`, then pass their replies to `finish`."""

    request: Envelope
    cohort: dict[Address, str]
    _collector: Collector

    def finish(self, uploads: Replies[Address], exchange: Exchange[Address]) -> Result:
        failures: dict[Address, str] = {}
        addresses = {name: address for address, name in self.cohort.items()}
        self._collect(uploads, "upload", failures)
        try:
            while asks := self._collector.follow_ups():
                tickets = self.request["tickets"]
                messages = {
                    addresses[name]: envelope(ANSWER, tickets=tickets, ask=ask)
                    for name, ask in asks.items()
                }
                self._collect(exchange(messages), "answer", failures)
            return self._collector.finish()
        except DropoutError as error:
            reasons = "".join(f"\n{self.cohort[site]}: {why}" for site, why in failures.items())
            raise DropoutError(f"{error}{reasons}", error.pending) from None

    def _collect(self, replies: Replies[Address], name: str, failures: dict[Address, str]) -> None:
        for address, reply in replies:
            if address not in self.cohort:
                continue
            try:
                self._collector.add(field(_opened(reply), name))
            except PeerError as error:
                failures[address] = str(error)
                log.warning("secagg: no %s from %s: %s", name, self.cohort[address], error)


class Server(Generic[Address]):
    """One run of a federation. Its session starts when the sites have said hello."""

    def __init__(
        self,
        identity: PathLike,
        *,
        roster: Sequence[PathLike] | None,
        scheme: str,
        min_nodes: int,
        threshold: float | Fraction | None,
        sparse: SparseGraph | None,
        clip: float | None,
        max_weight: int | None,
    ) -> None:
        self._identity = Identity.load(identity)
        self._policy: dict[str, Any] = {
            "scheme": scheme,
            "min_nodes": min_nodes,
            "threshold": threshold,
            "sparse": sparse,
        }
        self._clip, self._max_weight = clip, max_weight
        self._members: dict[Address, _Member] = {}
        self._settled: set[Address] = set()  # members, former members and outsiders
        self._session: Session | None = None
        if roster is not None:
            if isinstance(roster, str | os.PathLike):
                raise UsageError("roster must list the sites' public key files")
            self._start([PublicIdentity.load(path) for path in roster])

    def greet(self, addresses: Iterable[Address], exchange: Exchange[Address]) -> None:
        """Collect the public keys of sites not met before. With none, nothing is sent."""
        strangers = [address for address in addresses if address not in self._settled]
        if not strangers:
            return
        replies = dict(exchange(dict.fromkeys(strangers, envelope(HELLO))))
        met, failures = {}, {}
        for address in strangers:
            try:
                met[address] = _member(replies.get(address, "no reply in time"))
            except PeerError as error:
                failures[str(address)] = f"site {address} sent no key: {error}"
        if self._session is None:
            # Sites may keep the first roster for good, so it must not lack anyone by accident.
            if failures:
                raise DropoutError("\n".join(failures.values()), failures)
            self._start([member.public for member in met.values()])
        for failure in failures.values():
            log.warning("secagg: %s", failure)
        for address, member in met.items():
            self._admit(address, member)

    def open_round(
        self,
        round: int,
        addresses: Iterable[Address],
        *,
        tag: str,
        like: object,
        metrics: Sequence[str],
        task: object,
    ) -> OpenRound[Address]:
        """Open a round for those of `addresses` that are members."""
        members = {site: self._members[site] for site in addresses if site in self._members}
        cohort = {address: member.public.name for address, member in members.items()}
        if self._session is None or len(cohort) < self._session.min_nodes:
            raise DropoutError(
                f"round {round} has only the sites {sorted(cohort.values())}, but min_nodes is "
                f"{self._policy['min_nodes']}; wait for more sites, or sample more of them"
            )
        request = envelope(
            PROTECT,
            session=self._session.to_bytes(),
            tickets=to_json({member.public.name: member.ticket for member in members.values()}),
            metrics=to_json(list(metrics)),
        )
        collector = self._aggregator.open_round(
            round,
            like=like,
            tag=tag,
            cohort=list(cohort.values()),
            aux_like=dict.fromkeys(metrics, 0.0) or None,
            aux_weighted=True,
            clip=self._clip,
            max_weight=self._max_weight,
            model=bound_model(request, task),
        )
        return OpenRound({**request, "request": collector.request}, cohort, collector)

    def _start(self, publics: list[PublicIdentity]) -> None:
        self._session = Session(publics, self._identity.public, **self._policy)
        self._aggregator = Aggregator(self._session, self._identity)
        self._roster = {public.fingerprint for public in publics}
        log.info("secagg: the roster's fingerprint is %s", self._session.roster_fingerprint)

    def _admit(self, address: Address, member: _Member) -> None:
        self._settled.add(address)
        if member.public.fingerprint not in self._roster:
            log.warning("secagg: left out site %s, whose key is not on the roster", address)
            return
        # A restarted site may come back under a new address.
        name = member.public.name
        self._members = {a: m for a, m in self._members.items() if m.public.name != name}
        self._members[address] = member


def metric_names(names: Iterable[str]) -> list[str]:
    listed = list(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise UsageError('metrics must be a list of names, such as ["loss"]')
    return listed


def mean_metrics(result: Result) -> dict[str, float]:
    return {name: float(value) for name, value in (result.aux or {}).items()}


def _opened(reply: object) -> Envelope:
    if isinstance(reply, str):
        raise PeerError(reply)
    return checked(reply)


def _member(reply: object) -> _Member:
    hello = _opened(reply)
    ticket = field(hello, "ticket").decode(errors="replace")
    if not is_ticket(ticket):
        raise PeerError("the message's ticket is damaged")
    return _Member(PublicIdentity.from_bytes(field(hello, "identity")), ticket)
