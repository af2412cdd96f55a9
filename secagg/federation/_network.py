"""The server's side of a study: one session, in which every sum runs through `secagg.drive`."""

import logging
import time
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from .._aggregator.aggregator import Aggregator
from .._aggregator.driver import Collecting, drive
from .._base.errors import DropoutError, PeerError, SecaggError, UsageError
from .._codec.kinds import Kind, claimed_kind
from .._parties.attendance import Attendance
from .._parties.keying import Keying
from .._parties.steps import SILENT, NoReply
from .._protocol.session import Session, Terms
from .._torch.tensors import Tensors
from ..training import TrainingCollector, TrainingReply, TrainingRequest
from ..training._api import RECEIVE_MODEL, StudyCollector, StudyFeed
from ._clock import Costs, Timing
from ._functions import NodeFunction, name_of
from ._messages import (
    END,
    HELLO,
    WORK,
    Hello,
    NoReplyError,
    NoWordError,
    SiteTask,
    bound_tickets,
    no_reply,
    read_work_reply,
)
from ._remote import RemoteSites

log = logging.getLogger("secagg.federation")

R = TypeVar("R")


@dataclass(frozen=True)
class OpenRequest:
    """A training or validation request. Its later sums go to the same node files, by `tickets`."""

    collector: TrainingCollector
    tickets: dict[str, str]


class StoppedError(NoReplyError):
    """A site's failure reply."""

    def __init__(self, reply: TrainingReply, *, for_good: bool) -> None:
        self.where = f", at step {reply.step}" if reply.step else ""
        self.lacks_model = reply.step == RECEIVE_MODEL and reply.outcome != "refused"
        super().__init__(NoReply(f"it stopped{self.where}: {reply.reason}", for_good))


class ClosureError(UsageError):
    """A strategy wants remote sites to run a function that has no name there."""


class Network:
    """Sessions never outlive it, so a resumed run can repeat a round but no mask.

    Use it in a `with` block. Under terms with a handshake, leaving that has the sites erase their
    keys, whatever has stopped the run.

    Attributes:
        costs: the work of the round so far.
        has_stopped_site: whether any site has yet replied that it refused or failed.
    """

    def __init__(
        self, sites: RemoteSites, terms: Terms, bits: int | None, *, is_plain: bool = False
    ) -> None:
        self.costs = Costs()
        self.has_stopped_site = False
        self._is_plain = is_plain
        self._feed = StudyFeed(bits)
        self._started = time.perf_counter()
        self._start_session(sites, terms)

    def __enter__(self) -> "Network":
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

    def resume_from(self, model: Tensors) -> None:
        """The run goes on from this model. Real sites begin a new session, and hold none."""

    def begin_round(self, number: int) -> None:
        self.costs, self._started = Costs(), time.perf_counter()
        self._attendance.greet(number, self._sites.addresses(), self._greeted)

    def round_trained(self, counted: Iterable[str]) -> None:
        self._attendance.counted(counted)

    def round_lost(self, number: int, error: DropoutError) -> None:
        """The round is skipped, unless this raises `StalledError`."""
        self._attendance.lost(error)
        log.warning("round %d is skipped: %s", number, error)

    def absent(self) -> frozenset[str]:
        """The sites that cannot take part now, with the rest of their groups."""
        return frozenset(self._sites.names).difference(self._attendance.usable(self._sites.names))

    def open(
        self,
        request: TrainingRequest,
        selected: Sequence[str],
        state_ids: Mapping[str, str],
        **options: Any,
    ) -> OpenRequest:
        """Open a request for those of the selected sites that are there.

        A handshake comes first if one is due, so the last request's later sums must be over.
        """
        self._prepare_keys(self._cohort(selected))
        cohort = self._cohort(selected)  # A site may have dropped out of the handshake.
        hellos = {name: self._attendance.present[name] for name in cohort}
        tickets = {name: hello.ticket for name, hello in hellos.items()}
        # A site of release 0.2 reads no patch, and no metrics that can be spoiled or pooled.
        reads_format_3 = all(hello.newest >= 3 for hello in hellos.values())
        # Only a site with rules spoils its metrics.
        if reads_format_3 and any(hello.sums is not None for hello in hellos.values()):
            request = replace(request, spoilable_metrics=True)
        if reads_format_3:
            request = replace(request, pooled_metrics=True)
        if self._aggregator is None:  # Plain rounds fail where secure ones do.
            options |= {"threshold": self._terms.threshold, "min_nodes": self._terms.min_nodes}
        else:
            options["tickets"] = self._bound(tickets)
        options |= {"cohort": cohort, "state_ids": state_ids}
        with self.aggregating():
            if reads_format_3 and request.parameters:
                return OpenRequest(self._collector_by_digest(request, options), tickets)
            return OpenRequest(TrainingCollector(request, self._aggregator, **options), tickets)

    def function_name(self, function: NodeFunction, tag: str) -> str:
        return remote_name(function, tag)

    def dropouts(self) -> frozenset[str]:
        """The nodes that are made to miss this round's training."""
        return frozenset()

    def run(
        self,
        collector: Collecting[R],
        tickets: Mapping[str, str],
        skip: frozenset[str] = frozenset(),
    ) -> R:
        """Drive one sum to its end. The nodes in `skip` are sent nothing."""
        with self._driving():
            return drive(collector, lambda messages: self._carry(messages, tickets, skip))

    def validation_error(self, name: str) -> BaseException | None:
        """What a site's last validation raised. A remote site keeps that to itself."""
        return None

    def timing(self, number: int) -> Timing:
        """The round's real time. A site that tells no time of its own is charged all of it."""
        elapsed = time.perf_counter() - self._started
        seconds = {name: work.reported or elapsed for name, work in self.costs.work.items()}
        reported = [work.reported for work in self.costs.work.values() if work.reported]
        return Timing(elapsed, seconds, {"compute": max(reported)} if reported else {})

    @contextmanager
    def aggregating(self) -> Iterator[None]:
        """Count the time inside as aggregation."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.costs.aggregation_seconds += time.perf_counter() - start

    @contextmanager
    def _not_aggregating(self) -> Iterator[None]:
        """Inside `aggregating`, leave the time inside out of the count."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.costs.aggregation_seconds -= time.perf_counter() - start

    @contextmanager
    def _driving(self) -> Iterator[None]:
        """Around a sum or a handshake. If it fails because sites refuse for good, the run stops."""
        try:
            with self.aggregating():
                yield
        except DropoutError:
            self._attendance.check_willing()
            raise

    def _bound(self, tickets: Mapping[str, str]) -> bytes:
        """What a request binds beyond its own fields."""
        return bound_tickets(tickets)

    def _collector_by_digest(
        self, request: TrainingRequest, options: Mapping[str, Any]
    ) -> TrainingCollector:
        return StudyCollector(request, self._aggregator, self._feed, **options)

    def _cohort(self, selected: Sequence[str]) -> list[str]:
        # If all are there, a cohort that the terms forbid is the selection's mistake, no dropout.
        if self._attendance.usable(selected) == list(selected):
            return list(selected)
        return self._attendance.cohort(selected)

    def _prepare_keys(self, cohort: Sequence[str]) -> None:
        """Run a handshake, if this cohort needs one. Its asks travel as follow-ups do."""

        def carry(asks: Mapping[str, bytes]) -> Iterator[tuple[str, bytes | NoReply]]:
            tickets = {name: self._attendance.present[name].ticket for name in asks}
            for name, reply in self._carry(asks, tickets):
                yield name, no_reply(reply) if isinstance(reply, PeerError) else reply

        if self._keying is not None:
            with self._driving():
                self._keying.prepare(cohort, carry)

    def _carry(
        self, messages: Mapping[str, bytes], tickets: Mapping[str, str], skip: Container[str] = ()
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """An exchange for `drive`, inside `_driving`."""
        names = [name for name in messages if name not in skip]
        with self._not_aggregating():
            for name, reply in self._exchange_with_models(names, messages, tickets):
                if isinstance(reply, PeerError):
                    self.has_stopped_site |= self._is_a_stop(reply)
                    self._failed(name, reply)
                with self.aggregating():  # `drive` adds the reply up while this waits.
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

    def _exchange_with_models(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """As `_exchange`, but a site that lacks the model is asked once more, with all of it."""
        lacking = []
        for name, reply in self._exchange(names, messages, tickets):
            if isinstance(reply, StoppedError) and reply.lacks_model:
                log.info("site %r lacks the model, and is sent the whole of it", name)
                self._feed.forget(name)
                lacking.append(name)
            else:
                yield name, reply
        if lacking:  # `messages` makes each request when it is asked for it.
            yield from self._exchange(lacking, messages, tickets)

    def _exchange(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """Yield each site's reply or the reason for none, and at the end the silent sites."""
        waiting = {self._attendance.address_of(name): name for name in names}
        tasks = {}
        for address, name in waiting.items():
            tasks[address] = self._task(name, messages[name], tickets).to_bytes()
            self.costs.work[name].exchanges += 1
            self.costs.work[name].downloaded += len(tasks[address])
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

    def _received(self, name: str, payload: bytes, for_good: bool | None) -> bytes:
        """Return what a collector takes of a site's reply, and note what it cost."""
        work = self.costs.work[name]
        if claimed_kind(payload) is not Kind.TRAINING_REPLY:
            work.uploaded += len(payload)
            return payload
        reply = TrainingReply.from_bytes(payload)
        if not reply.ok:
            is_refusal = reply.outcome == "refused"
            raise StoppedError(reply, for_good=is_refusal if for_good is None else for_good)
        # Without the reply's few fields, whose length varies with the clock.
        work.uploaded += len(reply.upload)
        work.reported += reply.wall_seconds
        if reply.epsilon is not None:  # It is spent even if the round is lost.
            self.costs.epsilons.append(reply.epsilon)
        return payload

    def _is_a_stop(self, error: PeerError) -> bool:
        return isinstance(error, StoppedError)

    def _failed(self, name: str, error: PeerError) -> None:
        self._attendance.failed(name, no_reply(error))
        if self._keying is not None:
            self._keying.failed(name, no_reply(error))


def in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, SecaggError) else f"{type(error).__name__}: {error}"


def remote_name(function: NodeFunction, tag: str) -> str:
    if (name := name_of(function)) is None:
        raise ClosureError(
            f"the sum {tag!r} runs a closure or a lambda, and no code travels to a site; define "
            "the function at a module's top, pass it values with send=, and give it to each site "
            'as StudySite(functions=[...]), with its name under "sums" in the site\'s file'
        )
    return name
