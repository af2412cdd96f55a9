"""The server's side of a run in parcels: its session, its greetings, and opening each round."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from .._aggregator.aggregator import Aggregator
from .._base.checks import instance, real
from .._base.errors import DropoutError, PeerError, UsageError
from .._base.files import PathLike
from .._codec.parcel import Parcel, field, parcel, to_json
from .._node.site_runs import is_ticket
from .._protocol.identity import Identity, PublicIdentity
from .._protocol.session import Terms
from .._protocol.sum_tags import has_sum_tags
from .._schemes.registry import SCHEMES
from .._values import tree
from .._values.base import Snapshot
from .._values.noise import Noise
from .attendance import Address, Attendance, Member
from .keying import Keying
from .metrics import MAX_LENGTH, metrics_of
from .model_feed import ModelFeed
from .open_round import OpenRound, Outcome, ParcelExchange, Replies, Resend
from .steps import (
    GONE,
    HANDSHAKE,
    HELLO,
    NEWEST,
    PROTECT,
    SILENT,
    NoReply,
    Shown,
    bound_model,
    end_parcel,
    log,
    opened,
    version_of,
)
from .terms_option import as_terms, check_one_source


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


class Coordinator(Generic[Address]):
    """One run. For each round call `greet`, `open_round` and `finish`, and at last call `end`.

    Only rounds that train count for or against a site, and towards stopping the run.

    Args:
        identity: the server's key. Without one the run is a simulation, with a throwaway key.
        terms: the agreed terms. Without them they are made from `roster` and `options`.
        roster: the sites' public key files. Without it, the first greeting fixes the roster.
        options: keyword arguments for `Terms`.
    """

    def __init__(
        self,
        identity: PathLike | Identity | None,
        rounds: RoundOptions,
        *,
        terms: PathLike | Terms | None = None,
        roster: Sequence[PathLike] | None = None,
        **options: Any,
    ) -> None:
        check_one_source(terms, roster, options)
        self._simulated = identity is None
        if identity is None:
            identity = Identity.generate("server")
        self._identity = identity if isinstance(identity, Identity) else Identity.load(identity)
        self._rounds, self._options = rounds, options
        self._run: tuple[Aggregator, Attendance[Address, Member]] | None = None
        self._founders: set[Address] = set()  # the addresses from which the roster was made
        self._last_numbers: dict[str, int] = {}
        self._finished: set[str] = set()  # the tags of which a round has had a result
        self._without_lists: set[str] = set()  # the tags whose metrics are single numbers
        if terms is not None:
            self._start(as_terms(terms))
        elif roster is not None:
            self._start(self._terms_for(map(PublicIdentity.load, roster)))

    @property
    def bits(self) -> int | None:
        """The width of the words, if training rounds are sized."""
        if self._rounds.noise is not None:
            return None
        scheme = self._run[0].session.scheme if self._run else self._options.get("scheme")
        default = SCHEMES[scheme].default_bits if scheme in SCHEMES else None
        return self._rounds.bits or default

    def greet(
        self, round: int, addresses: Iterable[Address], exchange: ParcelExchange[Address]
    ) -> None:
        """Greet the sites that are new or have failed. With none, nothing is sent."""
        connected = list(addresses)
        # A simulation's nodes appear one by one, so its roster is made anew for each newcomer.
        has_newcomers = self._simulated and not self._founders.issuperset(connected)
        if connected and (self._run is None or has_newcomers):
            self._start_with(connected, exchange)
        if self._run is not None:
            self._run[1].greet(round, connected, partial(self._greeted, exchange))

    def open_round(
        self,
        round: int,
        addresses: Iterable[Address],
        exchange: ParcelExchange[Address],
        *,
        tag: str,
        model: Any,
        shown: Shown,
        trains: bool = True,
        metrics: Sequence[str] = (),
        scales: Mapping[str, float] | None = None,
    ) -> OpenRound[Address]:
        """Open a round for those of `addresses` that are there, after a handshake if one is due.

        `model` is the one that the sites are shown, or `{}`. An evaluation does not sum it.

        Raises:
            DropoutError: too few of them are there.
            StalledError: the run cannot make progress.
        """
        if self._run is None:
            raise DropoutError(f"round {round} has no sites; wait for them to connect")
        (aggregator, attendance), options = self._run, self._rounds
        sampled = set(addresses)
        chosen = [name for name in attendance.present if attendance.address_of(name) in sampled]
        try:
            self._keying.prepare(attendance.cohort(chosen), partial(self._handshake, exchange))
            names = attendance.cohort(chosen)
        except DropoutError as error:
            if trains:
                attendance.lost(error)
            raise
        is_sized = trains and self.bits is not None
        has_base = is_sized or (trains and options.noise is not None)
        request = self._request([attendance.present[name] for name in names], has_base)
        request["session"] = aggregator.session.to_bytes()
        request["metrics"] = to_json(list(metrics))
        # An evaluation without a model must not replace the one that the sites hold.
        has_model = bool(tree.flatten(model)[0])
        start = self._feed.publish(model) if has_model else Snapshot.copy_of(model)
        takes_patches = has_model and version_of(request) >= 3
        if takes_patches:
            request["model"] = start.digest
        if version_of(request) > 1:
            # Room for a list takes 8 kB, so ask for it only until the metrics prove single numbers.
            request["metric_length"] = b"%d" % (1 if tag in self._without_lists else MAX_LENGTH)

        # A site protects once per number, and a strategy's second start() counts from 1 again.
        number = self._last_numbers[tag] = max(round, self._last_numbers.get(tag, -1) + 1)
        aux = metrics_of(request)
        collector = aggregator.open_round(
            number,
            like=model if trains else {},
            tag=tag,
            cohort=names,
            aux_like=aux.like() or None,
            aux_weighted=aux.weighted(),
            clip=options.clip,
            max_weight=options.max_weight,
            model=bound_model(request, shown, start.digest),
            base=start if has_base else None,
            noise=options.noise if has_base else None,
            bits=options.bits if is_sized else None,
            scales=scales if is_sized else None,
            format_version=max(version_of(request), 2),
        )
        session = aggregator.session
        return OpenRound(
            {**request, "request": collector.request},
            {attendance.address_of(name): name for name in names},
            collector,
            survives_dropouts=session.threshold is not None or session.sparse is not None,
            trained_from=start if trains else None,
            has_sum_tags=has_sum_tags(session),
            feed=self._feed if takes_patches else None,
        )

    def finish(
        self,
        round: OpenRound[Address],
        uploads: Replies[Address],
        exchange: ParcelExchange[Address],
        resend: Resend[Address],
    ) -> Outcome:
        """Take the replies to a round's request, and run its follow-ups, as `OpenRound.finish`.

        Raises:
            DropoutError: too few sites completed this round.
            UsageError: the metrics of the run's first round are spoiled.
            StalledError: the run cannot make progress.
        """
        assert self._run is not None
        attendance = self._run[1]
        try:
            outcome = round.finish(uploads, exchange, resend)
        except DropoutError as error:
            if round.trains:
                _note_failures(attendance, round)
                attendance.lost(error)
            raise
        finally:
            for name, reply in round.failures.items():
                self._keying.failed(name, reply)
        if round.trains:
            attendance.counted(name for name in outcome.result.nodes if name not in round.failures)
            _note_failures(attendance, round)
        names = metrics_of(round.request).names
        is_first = round.tag not in self._finished
        self._finished.add(round.tag)
        if is_first and outcome.are_metrics_spoiled:
            # Each further round would count as a failure there, until the site had stopped.
            raise UsageError(
                f"some site gave no finite number for one of the metrics {list(names)}. Check the "
                "names; that site's last-failure.txt lists what it got"
            )
        if all(isinstance(outcome.metrics.get(name), float) for name in names):
            self._without_lists.add(round.tag)
        else:
            self._without_lists.discard(round.tag)
        return outcome

    def end(self, exchange: ParcelExchange[Address]) -> None:
        """Have the sites erase this run's keys. A further round starts a new run."""

        def tell(members: Mapping[Address, Member]) -> Iterator[Address]:
            ends = {address: end_parcel(_tickets_of([each])) for address, each in members.items()}
            for address, reply in exchange(ends):
                if address in ends and not isinstance(reply, NoReply):
                    yield address

        if self._run is not None and self._keying.has_given_keys:
            self._keying.end(tell)
            self._start_session(self._run[0].session.terms)

    def _handshake(
        self, exchange: ParcelExchange[Address], asks: Mapping[str, bytes]
    ) -> Iterator[tuple[str, bytes | NoReply]]:
        assert self._run is not None
        aggregator, attendance = self._run
        session, names = aggregator.session.to_bytes(), {attendance.address_of(n): n for n in asks}
        parcels = {}
        for address, name in names.items():
            tickets = _tickets_of([attendance.present[name]])
            parcels[address] = parcel(
                HANDSHAKE, version=3, session=session, tickets=tickets, ask=asks[name]
            )
        for address, reply in exchange(parcels):
            if address in names:
                yield names[address], _answer_in(reply)

    def _request(self, members: Sequence[Member], has_base: bool) -> Parcel:
        """A `protect` parcel, in the newest version that all its sites read."""
        version = min(NEWEST, *(member.newest for member in members))
        tickets = _tickets_of(members)
        if not has_base:
            return parcel(PROTECT, version=version, tickets=tickets)
        # A site that cannot read version 2 then says so, and asks to be upgraded.
        return parcel(PROTECT, version=max(version, 2), tickets=tickets, base=b"")

    def _greeted(
        self, exchange: ParcelExchange[Address], known: Mapping[Address, Member | None]
    ) -> dict[Address, Member | NoReply]:
        hellos = {address: parcel(HELLO) for address in known}
        for address, member in known.items():
            if member is not None:  # The site then goes on with the same file, if it has it.
                hellos[address]["ticket"] = member.ticket.encode()
            if self._simulated:
                hellos[address]["simulation"] = b""
        replies = dict(exchange(hellos))
        return {address: member_from(replies.get(address, SILENT)) for address in known}

    def _start_with(self, connected: list[Address], exchange: ParcelExchange[Address]) -> None:
        """Make the roster from whoever is connected, and stays so until it has answered."""
        answers = self._greeted(exchange, dict.fromkeys(connected))
        members = {a: answer for a, answer in answers.items() if isinstance(answer, Member)}
        silent = {a: answer for a, answer in answers.items() if isinstance(answer, NoReply)}
        lines = [f"site {a} sent no key: {reply.reason}" for a, reply in silent.items()]
        # Sites may keep the first roster for good, so it must lack nobody who is still connected.
        if any(reply != GONE for reply in silent.values()):
            raise DropoutError("\n".join(lines), map(str, silent))
        try:
            terms = self._terms_for(member.public for member in members.values())
        except UsageError as error:
            if not silent:
                raise
            lines.append("The sites that remain do not meet the terms.")
            raise DropoutError("\n".join(lines), map(str, silent)) from error
        attendance = self._start(terms)
        self._founders = set(connected)
        for address, member in members.items():
            attendance.take(address, member)

    def _terms_for(self, publics: Iterable[PublicIdentity]) -> Terms:
        return Terms(publics, self._identity.public, **self._options)

    def _start(self, terms: Terms) -> Attendance[Address, Member]:
        log.info(
            "secagg: the terms have the fingerprint %s, and their roster %s",
            terms.fingerprint,
            terms.roster_fingerprint,
        )
        return self._start_session(terms)

    def _start_session(self, terms: Terms) -> Attendance[Address, Member]:
        session = terms.new_session()
        self._run = Aggregator(session, self._identity), Attendance(session, log)
        self._keying: Keying[Address, Member] = Keying(*self._run)
        self._feed: ModelFeed = ModelFeed(self.bits)
        return self._run[1]


def _tickets_of(members: Iterable[Member]) -> bytes:
    return to_json({member.public.name: member.ticket for member in members})


def _answer_in(reply: object) -> bytes | NoReply:
    try:
        return reply if isinstance(reply, NoReply) else field(opened(reply), "answer")
    except PeerError as error:
        return NoReply(str(error))


def _note_failures(attendance: Attendance[Address, Member], round: OpenRound[Address]) -> None:
    for name, reply in round.failures.items():
        attendance.failed(name, reply)


def member_from(reply: object) -> Member | NoReply:
    """Read the answer to a greeting."""
    if isinstance(reply, NoReply):
        return reply
    try:
        hello = opened(reply)
        ticket, newest = field(hello, "ticket").decode(errors="replace"), hello.get("newest", b"1")
        if not is_ticket(ticket) or not (newest.isdigit() and len(newest) <= 3):
            raise PeerError("the site's greeting is damaged")
        public = PublicIdentity.from_bytes(field(hello, "identity"))
        # A site of release 0.2 does not say, and takes part in no handshake.
        stated = hello.get("max_key_days", Member.max_key_days)
        days = real("max_key_days", float(stated), above=True)
    except PeerError as error:
        return NoReply(str(error))
    except (UsageError, ValueError):
        return NoReply("the site's greeting is damaged")
    return Member(public, ticket, max(int(newest), 1), max_key_days=days)
