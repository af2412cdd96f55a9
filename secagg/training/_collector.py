"""The aggregator's side of a training round."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import Aggregator, Collector
from .._base.checks import instance
from .._base.errors import PeerError, UsageError
from ._layout import read_aux, upload_like
from ._messages import TRAIN_TAG, TrainingReply, TrainingRequest, binding
from ._plain import PlainCollector


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """Means over the nodes: `parameters` by their samples, `aux` plain, `metrics` by rows."""

    parameters: dict[str, torch.Tensor] = field(repr=False)
    aux: dict[str, torch.Tensor] = field(repr=False)
    metrics: dict[str, float]
    samples: int
    nodes: tuple[str, ...]
    state_ids: dict[str, str] = field(repr=False)


class TrainingCollector:
    """Opens the aggregation for a request, and adds up the replies.

    With `aggregator=None` the round is plain, and needs a `cohort`. `state_ids` comes from the
    last round's result. Other options go to `Aggregator.open_round`.
    """

    def __init__(
        self,
        request: TrainingRequest,
        aggregator: Aggregator | None,
        *,
        cohort: Iterable[str] | None = None,
        state_ids: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        instance("request", request, TrainingRequest)
        instance("state_ids", state_ids or {}, Mapping)
        self._old_ids = dict(state_ids or {})
        self._new_ids: dict[str, str] = {}
        self._sum: Collector | PlainCollector
        like = upload_like(request)
        if aggregator is None:
            if cohort is None or isinstance(cohort, str) or options:
                raise UsageError("a plain round takes a cohort of node names, and no other option")
            self._sum = PlainCollector(like, cohort)
            self._request = replace(request, secagg=None)
        else:
            instance("aggregator", aggregator, Aggregator)
            if request.train and options.get("tag", TRAIN_TAG) != TRAIN_TAG:
                raise UsageError("nodes train once a round; leave tag out, and use a new round")
            self._sum = aggregator.open_round(
                request.round,
                like=like.values,
                aux_like=like.aux,
                cohort=cohort,
                model=binding(request),
                **{"tag": TRAIN_TAG if request.train else "validate", **options},
            )
            self._request = replace(request, secagg=bytes(self._sum.request))

    @property
    def pending(self) -> tuple[str, ...]:
        return tuple(self._sum.pending)

    def request_for(self, node: str) -> TrainingRequest:
        if node not in self._sum.cohort:
            raise UsageError(f"node {node!r} is not in this round's cohort")
        return replace(self._request, state_id=self._old_ids.get(node))

    def add(self, reply: TrainingReply | bytes) -> str:
        """Count a reply, and return its sender. A failure reply raises `PeerError`."""
        if not isinstance(reply, TrainingReply):
            reply = TrainingReply.from_bytes(reply)
        if not reply.ok:
            raise PeerError(f"node {reply.node!r} stopped at step {reply.step}: {reply.reason}")
        if reply.round != self._request.round:
            raise PeerError(
                f"node {reply.node!r} replied to round {reply.round}, not {self._request.round}"
            )
        sender = reply.node
        if isinstance(self._sum, PlainCollector):
            self._sum.add(sender, reply.upload)
        else:
            sender = self._sum.add(reply.upload)  # Authenticated, unlike the reply's own field.
        if reply.state_id is not None:
            self._new_ids.setdefault(sender, reply.state_id)
        return sender

    def follow_ups(self) -> dict[str, bytes]:
        """As `Collector.follow_ups`. Each node's `secagg.answer(ask)` goes to `add_answer`."""
        return {} if isinstance(self._sum, PlainCollector) else dict(self._sum.follow_ups())

    def add_answer(self, answer: bytes) -> str:
        if isinstance(self._sum, PlainCollector):
            raise UsageError("a plain round has no follow-ups to answer")
        return self._sum.add(answer)

    def finish(self) -> TrainingResult:
        result = self._sum.finish()
        aux, metrics = read_aux(self._request, result.aux)
        return TrainingResult(
            parameters=dict(result.mean),
            aux=aux,
            metrics=metrics,
            samples=result.total_weight if self._request.train else 0,
            nodes=tuple(result.nodes),
            state_ids={**self._old_ids, **self._new_ids},
        )
