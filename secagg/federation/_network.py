"""The server's side of a study: one session, in which every sum runs through `secagg.drive`."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import Aggregator, Session, drive
from .._aggregator.driver import Collecting
from .._base.checks import quoted
from .._base.errors import DropoutError, PeerError, SecaggError, UsageError
from .._codec.kinds import Kind, identify
from ..training import TrainingCollector, TrainingReply, TrainingRequest
from ._clock import Costs, Timing
from ._functions import NodeFunction, name_of
from ._policy import Policy
from ._remote import Attendance, RemoteSites

log = logging.getLogger("secagg.federation")

R = TypeVar("R")


@dataclass(frozen=True)
class OpenRequest:
    """A training or validation request. Its later sums go to the same node files, by `tickets`."""

    collector: TrainingCollector
    tickets: dict[str, str]


class StoppedError(PeerError):
    """A site's failure reply."""

    def __init__(self, reply: TrainingReply) -> None:
        self.where = f", at step {reply.step}" if reply.step else ""
        super().__init__(f"it stopped{self.where}: {reply.reason}")


class ClosureError(UsageError):
    """A strategy wants remote sites to run a function that has no name there."""


class Network:
    """Sessions never outlive it, so a resumed run can repeat a round but no mask."""

    def __init__(self, sites: RemoteSites, policy: Policy) -> None:
        self.costs = Costs()
        self._sites, self._policy = sites, policy
        self._started = time.perf_counter()
        self._start_session()

    def _start_session(self) -> None:
        session: Session | None = self._policy.new_session(self._sites)
        self._aggregator = None if session is None else Aggregator(session, self._sites.identity)
        self._attendance = Attendance(self._sites, session)

    def connect(self, number: int, functions: Sequence[str]) -> None:
        """Before the first round: enough sites are there, and all will run these functions."""
        attendance, needed = self._attendance, self._policy.min_nodes
        attendance.greet(number, needed)
        if len(attendance.present) < needed:
            absent = [name for name in self._sites.names if name not in attendance.present]
            reasons = "".join(f"\n{site}: {why}" for site, why in attendance.reasons.items())
            raise DropoutError(
                f"the study cannot start without {quoted(absent)}, as min_nodes is {needed}; "
                f"wait until more sites have connected{reasons}",
                absent,
            )
        for name, hello in attendance.present.items():
            for function in functions:
                family = function.partition("/")[0]
                if function not in hello.functions:
                    raise UsageError(
                        f"site {name!r} lacks the strategy's node function {function!r}; have "
                        "its operator pass it in StudySite(functions=[...])"
                    )
                if hello.sums is not None and not {function, family} & set(hello.sums):
                    raise UsageError(
                        f"the rules of site {name!r} do not allow the strategy's sum {function!r}; "
                        f'have its operator add "{family}" to "sums" in the site\'s file'
                    )

    def begin_round(self, number: int) -> None:
        self.costs, self._started = Costs(), time.perf_counter()
        self._attendance.greet(number, self._policy.min_nodes)

    def end_round(self, counted: Iterable[str]) -> None:
        self._attendance.counted(counted)

    def absent(self) -> frozenset[str]:
        """The sites that cannot take part now, with the rest of their groups."""
        there = self._policy.whole_groups(self._attendance.present)
        return frozenset(self._sites.names).difference(there)

    def open(
        self,
        request: TrainingRequest,
        selected: Sequence[str],
        state_ids: Mapping[str, str],
        **options: Any,
    ) -> OpenRequest:
        """Open a request for those of the selected sites that are there."""
        cohort = self._policy.whole_groups(n for n in selected if n in self._attendance.present)
        absent = [name for name in selected if name not in cohort]
        if absent and not self._policy.accepts(cohort, self._aggregator):
            raise DropoutError(f"too few sites are there without {quoted(absent)}", absent)
        tickets = self._attendance.tickets(cohort)
        with self.aggregating():
            collector = self._policy.collector(
                request, self._aggregator, tickets, state_ids=state_ids, **options
            )
        return OpenRequest(collector, tickets)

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
        refusals: dict[str, str] = {}

        def exchange(messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes | PeerError]]:
            names = [name for name in messages if name not in skip]
            with self.aggregating(sign=-1):
                for name, reply in self._exchange(names, messages, tickets):
                    if isinstance(reply, bytes):
                        reply = self._received(name, reply, refusals)
                    if isinstance(reply, PeerError):
                        self._failed(name, reply)
                    with self.aggregating():
                        yield name, reply

        try:
            with self.aggregating():
                return drive(collector, exchange)
        except DropoutError:
            willing = self._policy.whole_groups(n for n in self._sites.names if n not in refusals)
            if not refusals or self._policy.accepts(willing, self._aggregator):
                raise
        # No later round would fare better, and each try would cost the others' privacy budgets.
        reasons = "".join(f"\n{name}: {reason}" for name, reason in refusals.items())
        raise PeerError(f"too many sites refuse for the study to go on:{reasons}")

    def validation_error(self, name: str) -> BaseException | None:
        """What a site's last validation raised. A remote site keeps that to itself."""
        return None

    def report_skipped(self, number: int, error: DropoutError) -> None:
        log.warning("round %d is skipped: %s", number, error)

    def timing(self, number: int) -> Timing:
        """The round's real time. A site that tells no time of its own is charged all of it."""
        elapsed = time.perf_counter() - self._started
        seconds = {name: work.reported or elapsed for name, work in self.costs.work.items()}
        reported = [work.reported for work in self.costs.work.values() if work.reported]
        return Timing(elapsed, seconds, {"compute": max(reported)} if reported else {})

    @contextmanager
    def aggregating(self, sign: int = 1) -> Iterator[None]:
        """Count the time inside as aggregation or, with `sign=-1`, take it out again."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.costs.aggregation_seconds += sign * (time.perf_counter() - start)

    def _exchange(
        self, names: Sequence[str], messages: Mapping[str, bytes], tickets: Mapping[str, str]
    ) -> Iterator[tuple[str, bytes | PeerError]]:
        tasks = {name: self._attendance.task(tickets, messages[name]) for name in names}
        for name, task in tasks.items():
            self.costs.work[name].exchanges += 1
            self.costs.work[name].downloaded += len(task)
        return self._attendance.exchange(tasks)

    def _received(self, name: str, payload: bytes, refusals: dict[str, str]) -> bytes | PeerError:
        work = self.costs.work[name]
        if (identify(payload) or (None,))[0] is not Kind.TRAINING_REPLY:
            work.uploaded += len(payload)
            return payload
        try:
            reply = TrainingReply.from_bytes(payload)
        except PeerError as error:
            return error
        if reply.outcome == "refused":
            refusals[name] = str(reply.reason)
        if not reply.ok:
            return StoppedError(reply)
        # Without the reply's few fields, whose length varies with the clock.
        work.uploaded += len(reply.upload)
        work.reported += reply.wall_seconds
        if reply.epsilon is not None:  # It is spent even if the round is lost.
            self.costs.epsilons.append(reply.epsilon)
        return payload

    def _failed(self, name: str, error: PeerError) -> None:
        self._attendance.failed(name, str(error))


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
