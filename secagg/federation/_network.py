"""Real nodes and a real aggregator in one process, with every byte between them counted."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .. import Aggregator, Node
from .._base.errors import SecaggError, UsageError
from .._simulate import throwaway_parties
from ..training import (
    TrainingCollector,
    TrainingNode,
    TrainingPlan,
    TrainingRequest,
    TrainingResult,
)
from ..training._container import pack_tensors
from ..training._messages import Upload
from ..training._plain import PlainCollector
from ..training._tensors import Tensors
from ._clock import VALIDATION_COST, Costs
from ._scratch import scratch_folder

PLAIN = "plain"
AGGREGATION_STEPS = ("join", "precompute", "protect")
ROUNDS_PER_SESSION = 25  # A node's file grows with every upload of its session.


class Network:
    """The nodes and their aggregator. Use it in a `with` block, which removes their files.

    Sessions never outlive it, so a resumed run can repeat a round but no mask.
    """

    def __init__(
        self,
        plan: type[TrainingPlan],
        data: Mapping[str, Any],
        *,
        states: Path | None,
        scheme: str,
        session_options: Mapping[str, Any],
        node_options: Callable[[str], Mapping[str, Any]],
    ) -> None:
        self.costs = Costs()
        self._names, self._scheme, self._session_options = tuple(data), scheme, session_options
        self._aggregator: Aggregator | None = None
        self._parties: dict[str, Node] = {}
        with ExitStack() as self._session_files, ExitStack() as files:
            states = states or files.enter_context(scratch_folder())
            self._start_session()
            self.nodes = {
                name: TrainingNode(
                    name,
                    rows,
                    plans=[plan],
                    state=states / _folder(name),
                    secagg=self._parties.get(name),
                    policy="off" if scheme == PLAIN else "forced",
                    **node_options(name),
                )
                for name, rows in data.items()
            }
            self._files, self._session_files = files.pop_all(), self._session_files.pop_all()

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._files:
            self._session_files.close()

    def begin_round(self, number: int) -> None:
        self.costs = Costs()
        if number and number % ROUNDS_PER_SESSION == 0:
            self._session_files.close()
            self._start_session()
            for name, party in self._parties.items():
                self.nodes[name].secagg = party

    def _start_session(self) -> None:
        if self._scheme == PLAIN:
            return
        hub, ids = throwaway_parties(self._names, scheme=self._scheme, **self._session_options)
        # Nodes sync their files at every upload, which is wasted on a session that dies with us.
        folder = self._session_files.enter_context(scratch_folder(in_memory=True))
        self._aggregator = hub
        self._parties = {n: Node.create(folder / _folder(n), hub.session, ids[n]) for n in ids}

    def run(
        self,
        request: TrainingRequest,
        cohort: Sequence[str],
        state_ids: Mapping[str, str],
        dropped: frozenset[str] = frozenset(),
    ) -> TrainingResult:
        """One training or validation request. The dropped nodes never reply."""
        with self._aggregating():
            collector = TrainingCollector(
                request, self._aggregator, cohort=list(cohort), state_ids=state_ids
            )
        for name in (name for name in cohort if name not in dropped):
            message = collector.request_for(name).to_bytes()
            reply = self.nodes[name].run(message)
            record = self.nodes[name].last_round
            if (error := record.error) is not None:
                kind = "" if isinstance(error, SecaggError) else f"{type(error).__name__}: "
                where = f"node {name!r} failed in round {request.round}, at step {reply.step}"
                raise UsageError(f"{where}: {kind}{error}") from error
            self.costs.exchange(name, len(message), len(reply.upload))
            work = self.costs.work[name]
            work.samples += record.samples_seen + VALIDATION_COST * record.validated_rows
            self.costs.aggregation_seconds += sum(record.seconds[s] for s in AGGREGATION_STEPS)
            with self._aggregating():
                collector.add(reply.to_bytes())
        with self._aggregating():
            self._follow_up(collector.follow_ups, collector.add_answer)
            return collector.finish()

    def gather(
        self,
        round: int,
        tag: str,
        cohort: Sequence[str],
        like: Tensors,
        sent: Tensors,
        compute: Callable[[TrainingNode], tuple[Tensors, int]],
    ) -> Any:
        """One further aggregation of what `compute` gives on each node: values and a weight."""
        request, model = None, {"sent": dict(sent), "tag": tag.encode()}
        with self._aggregating():
            if self._aggregator is None:
                plain = PlainCollector(Upload(dict(like), 1), cohort)
            else:
                secure = self._aggregator.open_round(
                    round, like=dict(like), tag=tag, cohort=list(cohort), model=model
                )
                request = bytes(secure.request)
        downloaded = len(request or b"") + len(pack_tensors(sent))
        for name in cohort:
            values, weight = compute(self.nodes[name])
            with self._aggregating():
                upload = self.nodes[name].contribute(request, values, weight=weight, model=model)
                if request is None:
                    plain.add(name, upload)
                else:
                    secure.add(upload)
            self.costs.exchange(name, downloaded, len(upload))
        with self._aggregating():
            if request is None:
                return plain.finish()
            self._follow_up(secure.follow_ups, secure.add)
            return secure.finish()

    def _follow_up(
        self, follow_ups: Callable[[], Mapping[str, bytes]], add: Callable[[bytes], object]
    ) -> None:
        while asks := follow_ups():
            for name, ask in asks.items():
                answer = self._parties[name].answer(ask)
                self.costs.exchange(name, len(ask), len(answer))
                add(answer)

    @contextmanager
    def _aggregating(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.costs.aggregation_seconds += time.perf_counter() - start


def _folder(node: str) -> str:
    """A node's name is the user's text, so it never becomes a path."""
    return hashlib.sha256(node.encode()).hexdigest()[:32]
