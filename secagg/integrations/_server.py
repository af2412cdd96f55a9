"""The server's side of a run, for any runtime: its session, its sites, and opening each round."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from fractions import Fraction
from typing import Any, Generic

from .. import Aggregator, Identity, Noise, PublicIdentity, Session, SparseGraph, Terms
from .._base.checks import instance, quoted
from .._base.errors import DropoutError, PeerError, UsageError
from .._base.files import PathLike
from .._codec.parcel import parcel, to_json
from .._protocol.graph import Graph, whole_groups
from .._protocol.session import roster_of
from .._schemes.registry import SCHEMES
from ._members import SILENT, Address, Exchange, Failure, Greetings, Member
from ._metrics import metrics_of
from ._round import OpenRound
from ._steps import HELLO, PROTECT, bound_model, log


@dataclass(frozen=True, kw_only=True)
class SessionOptions:
    """`Session`'s options. A terms file holds them all, and the roster."""

    scheme: str = "lom"
    min_nodes: int = 3
    threshold: float | Fraction | None = None
    sparse: SparseGraph | None = None
    colluders: int = 0
    groups: Sequence[Sequence[str]] | None = None

    def check_source(self, terms: PathLike | None, roster: Sequence[PathLike] | None) -> None:
        if isinstance(roster, str | os.PathLike):
            raise UsageError("roster must list the sites' public key files")
        given = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        given += ["roster"] * (roster is not None)
        if terms is not None and given:
            raise UsageError(f"the terms file sets {given[0]} already; leave {given[0]}= out")


@dataclass(frozen=True, kw_only=True)
class RoundOptions:
    """`open_round`'s options."""

    clip: float | None = None
    max_weight: int | None = None
    bits: int | None = None
    noise: Noise | None = None

    def check(self, metrics: Sequence[str]) -> None:
        if self.bits not in (None, 8, 16, 32):
            raise UsageError("bits must be 8, 16 or 32")
        if self.clip is not None and (self.bits is not None or self.noise is not None):
            raise UsageError("a round with bits or noise finds its own ranges; leave clip out")
        if self.noise is None:
            return
        instance("noise", self.noise, Noise)
        if self.noise.max_rows is not None:
            raise UsageError(
                "noise with max_rows needs each row's gradient, which only a training plan gives; "
                "leave max_rows out to protect whole sites, or run a study"
            )
        if self.bits is not None:
            raise UsageError("a round with noise picks its own words; leave bits out")
        if metrics:
            raise UsageError(
                f"the metric {metrics[0]!r} would leave the sites without noise; with noise=, "
                "name no metrics, and score the model on the server"
            )


class Server(Generic[Address]):
    """One run of a federation. Without terms or a roster, the first greeting fixes the roster."""

    def __init__(
        self,
        identity: PathLike | None,
        session: SessionOptions,
        rounds: RoundOptions,
        *,
        terms: PathLike | None = None,
        roster: Sequence[PathLike] | None = None,
    ) -> None:
        """Without `identity` the run is a simulation, with a throwaway key."""
        session.check_source(terms, roster)
        self._simulated = identity is None
        self._identity = (
            Identity.generate("server") if identity is None else Identity.load(identity)
        )
        self._options, self._rounds = session, rounds
        self._aggregator: Aggregator | None = None
        self._members: dict[Address, Member] = {}
        self._greetings: Greetings[Address] = Greetings()
        self._last_rounds: dict[str, int] = {}
        if terms is not None:
            self._start(Terms.load(terms).new_session())
        elif roster is not None:
            self._start(self._session_of([PublicIdentity.load(path) for path in roster]))

    @property
    def is_sized(self) -> bool:
        """Whether training rounds take scales."""
        scheme = self._aggregator.session.scheme if self._aggregator else self._options.scheme
        default = SCHEMES[scheme].default_bits if scheme in SCHEMES else None
        return self._rounds.noise is None and (self._rounds.bits or default) is not None

    def greet(self, addresses: Iterable[Address], exchange: Exchange[Address]) -> None:
        """Collect the public keys of sites not met before. With none, nothing is sent."""
        connected = list(addresses)
        strangers = self._greetings.due(connected)
        if not strangers:
            return
        if self._simulated:  # its nodes appear one by one, so make the roster anew
            self._aggregator, strangers = None, connected
        hello = parcel(HELLO, simulation=b"") if self._simulated else parcel(HELLO)
        replies = dict.fromkeys(strangers, Failure(SILENT)) | dict(
            exchange(dict.fromkeys(strangers, hello))
        )
        met, failures = {}, {}
        for address in strangers:
            try:
                met[address] = Member.from_hello(replies[address])
            except PeerError as error:
                failures[address] = f"site {address} sent no key: {error}"
        if self._aggregator is None:
            # Sites may keep the first roster for good, so it must not lack anyone by accident.
            if failures:
                raise DropoutError("\n".join(failures.values()), map(str, failures))
            self._start(self._session_of([member.public for member in met.values()]))
        for address, failure in failures.items():
            reply = replies[address]
            self._greetings.failed(
                address, for_good=isinstance(reply, Failure) and reply.is_refusal
            )
            log.warning("secagg: %s", failure)
        for address, member in met.items():
            self._admit(address, member)

    def open_round(
        self,
        round: int,
        addresses: Iterable[Address],
        *,
        tag: str,
        model: Mapping[str, Any],
        task: object,
        group: str = "",
        metrics: Sequence[str] = (),
        metric_length: int = 1,
        scales: Mapping[str, float] | None = None,
    ) -> OpenRound[Address]:
        """Open a round for those of `addresses` that are members. An evaluation has no `model`."""
        aggregator, members = self._cohort(round, addresses)
        session, options = aggregator.session, self._rounds
        request = parcel(
            PROTECT,
            session=session.to_bytes(),
            tickets=to_json({member.public.name: member.ticket for member in members.values()}),
            metrics=to_json(list(metrics)),
        )
        has_base = bool(model) and (self.is_sized or options.noise is not None)
        upgraded = all(member.reads_version_2 for member in members.values())
        if has_base or (upgraded and (metrics or group)):
            request |= parcel(PROTECT, version=2, metric_length=b"%d" % metric_length)
        from_base: dict[str, Any] = {}
        if has_base:
            request["base"] = b""
            from_base = {"base": model, "noise": options.noise}
            if self.is_sized:
                from_base |= {"bits": options.bits, "scales": scales}

        # A site protects once per number, and a strategy's second start() counts from 1 again.
        number = self._last_rounds[tag] = max(round, self._last_rounds.get(tag, -1) + 1)
        cohort = {address: member.public.name for address, member in members.items()}
        aux = metrics_of(request)
        collector = aggregator.open_round(
            number,
            like=model,
            tag=tag,
            cohort=list(cohort.values()),
            aux_like=aux.like() or None,
            aux_weighted=aux.weighted(),
            clip=options.clip,
            max_weight=options.max_weight,
            model=bound_model(request, task, group),
            **from_base,
        )
        lenient = session.threshold is not None or session.sparse is not None
        return OpenRound(
            {**request, "request": collector.request}, cohort, collector, lenient=lenient
        )

    def _cohort(
        self, round: int, addresses: Iterable[Address]
    ) -> tuple[Aggregator, dict[Address, Member]]:
        if self._aggregator is None:
            raise DropoutError(f"round {round} has no sites; wait for them to connect")
        session = self._aggregator.session
        members = {site: self._members[site] for site in addresses if site in self._members}
        present = [member.public.name for member in members.values()]
        cohort = set(whole_groups(session, present))
        try:
            Graph(session, roster_of(session).cohort(cohort))
        except UsageError as error:
            raise DropoutError(
                f"round {round} has only the sites {quoted(sorted(present))}: {error}; wait for "
                "more sites, or sample more of them"
            ) from None
        return self._aggregator, {a: m for a, m in members.items() if m.public.name in cohort}

    def _session_of(self, publics: list[PublicIdentity]) -> Session:
        return Session(publics, self._identity.public, **vars(self._options))

    def _start(self, session: Session) -> None:
        self._aggregator = Aggregator(session, self._identity)
        self._roster = {public.fingerprint for public in session.nodes}
        self._members = {}
        log.info(
            "secagg: the terms have the fingerprint %s, and their roster %s",
            session.terms_fingerprint,
            session.roster_fingerprint,
        )

    def _admit(self, address: Address, member: Member) -> None:
        self._greetings.answered(address)
        if member.public.fingerprint not in self._roster:
            log.warning("secagg: left out site %s, whose key is not on the roster", address)
            return
        # A restarted site may come back under a new address.
        name = member.public.name
        self._members = {a: m for a, m in self._members.items() if m.public.name != name}
        self._members[address] = member
