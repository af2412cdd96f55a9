"""The server's side of a study: one session, in which every sum runs through `secagg.drive`."""

import logging
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from .._base.errors import DropoutError, PeerError, UsageError
from .._codec.kinds import Kind, claimed_kind
from .._link.link import Link
from .._link.messages import NoReplyError
from .._link.remote import RemoteSites
from .._parties.steps import NoReply
from .._protocol.session import Terms
from .._torch.tensors import Tensors
from ..training import TrainingCollector, TrainingReply, TrainingRequest
from ..training._api import RECEIVE_MODEL, StudyCollector, StudyFeed
from ._clock import Costs, Timing
from ._functions import NodeFunction, name_of

log = logging.getLogger("secagg.federation")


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


class Network(Link):
    """A link that carries training requests and their models.

    Attributes:
        costs: the work of the round so far.
    """

    def __init__(
        self, sites: RemoteSites, terms: Terms, bits: int | None, *, is_plain: bool = False
    ) -> None:
        self.costs = Costs()
        self._feed = StudyFeed(bits)
        self._started = time.perf_counter()
        super().__init__(sites, terms, is_plain=is_plain)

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
        with self.aggregating(), super()._driving():
            yield

    def _collector_by_digest(
        self, request: TrainingRequest, options: Mapping[str, Any]
    ) -> TrainingCollector:
        return StudyCollector(request, self._aggregator, self._feed, **options)

    def _cohort(self, selected: Sequence[str]) -> list[str]:
        # If all are there, a cohort that the terms forbid is the selection's mistake, no dropout.
        if self._attendance.usable(selected) == list(selected):
            return list(selected)
        return self._attendance.cohort(selected)

    def _carry(
        self, messages: Mapping[str, bytes], tickets: Mapping[str, str], skip: Container[str] = ()
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        with self._not_aggregating():
            for name, reply in super()._carry(messages, tickets, skip):
                with self.aggregating():  # `drive` adds the reply up while this waits.
                    yield name, reply

    def _ask(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        """A site that lacks the model is asked once more, with all of it."""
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

    def _sending(self, name: str, task: bytes) -> None:
        self.costs.work[name].exchanges += 1
        self.costs.work[name].downloaded += len(task)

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


def remote_name(function: NodeFunction, tag: str) -> str:
    if (name := name_of(function)) is None:
        raise ClosureError(
            f"the sum {tag!r} runs a closure or a lambda, and no code travels to a site; define "
            "the function at a module's top, pass it values with send=, and give it to each site "
            'as StudySite(functions=[...]), with its name under "sums" in the site\'s file'
        )
    return name
