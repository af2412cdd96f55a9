"""A study's rounds, in which each node is sent only what it lacks of the model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..._aggregator.aggregator import Aggregator
from ..._aggregator.collector import Collector
from ..._base.errors import PeerError
from ..._parties.model_feed import ModelFeed
from ..._protocol.sum_tags import has_sum_tags
from ..._torch.tensors import Parameters, Tensors, views_of
from ..._values.base import Snapshot
from ..._values.patch import Patch
from ..._values.result import Result
from .._wire.messages import TRAIN_TAG, TrainingReply, TrainingRequest, Upload
from .._wire.origin import SumOrigin
from .._wire.packing import Mode, Packing
from .collector import TrainingCollector
from .sums import Sum, open_sum


class StudyFeed(ModelFeed):
    """A feed whose rounds sum packed tensors. A round's own patch then needs its origin."""

    def __init__(self, bits: int | None) -> None:
        super().__init__(bits)
        self._published: Snapshot | None = None
        self._last_origin: SumOrigin | None = None  # of the last training round
        self._origin: SumOrigin | None = None  # of the one that led to the current model

    def publish(self, model: Tensors) -> Snapshot:
        """A study holds copies of tied tensors, which here travel once."""
        tied = model.tied if isinstance(model, Parameters) else {}
        snapshot = super().publish({name: model[tied.get(name, name)] for name in model})
        if snapshot is not self._published:
            self._published, self._origin = snapshot, self._last_origin
        return snapshot

    def learn_training(self, collector: Collector, origin: SumOrigin) -> None:
        """As `learn_checkable`."""
        self._last_origin = origin
        self.learn_checkable(collector, partial(_gives, origin))

    def origin_of(self, patch: bytes) -> SumOrigin | None:
        """For what `patch_for` has returned. None unless that is a round's own patch."""
        return self._origin if patch and Patch(patch).has_proof else None


class DigestCollector(TrainingCollector, ABC):
    """For a cohort that reads format 3. Its requests name the `model` by its digest."""

    def __init__(
        self,
        request: TrainingRequest,
        aggregator: Aggregator | None,
        model: Snapshot,
        **options: Any,
    ) -> None:
        self._model = model
        self._has_sum_tags = aggregator is not None and has_sum_tags(aggregator.session)
        super().__init__(request, aggregator, **options)

    @abstractmethod
    def _learn(self, collector: Collector, result: Result) -> None:
        """Called with the round's sum, and with each later one."""

    def _completed(self, request: TrainingRequest) -> TrainingRequest:
        return replace(super()._completed(request), model_digest=self._model.digest.hex())

    def _packing(self, model: Tensors, mode: Mode) -> Packing:
        if self._has_sum_tags and isinstance(model, Parameters):  # The sites work it out too.
            return Packing.agreed(model, mode)
        return super()._packing(model, mode)

    def _base(self, packing: Packing, model: Tensors) -> Any:
        return packing.base_in(self._model, views_of(self._model) if model else {})

    def _open(self, round: int, like: Upload, options: Mapping[str, Any], **details: Any) -> Sum:
        if self._aggregator is not None:
            options = {**options, "format_version": 3}
        return open_sum(
            self._aggregator, round, like, options=options, on_result=self._learn, **details
        )


class StudyCollector(DigestCollector):
    """Each node's request brings what the feed says that it lacks."""

    def __init__(
        self,
        request: TrainingRequest,
        aggregator: Aggregator | None,
        feed: StudyFeed,
        **options: Any,
    ) -> None:
        self._feed = feed
        super().__init__(request, aggregator, feed.publish(request.parameters), **options)

    def request_for(self, node: str) -> TrainingRequest:
        request, patch = super().request_for(node), self._feed.patch_for(node)
        if patch is None:
            return replace(request, patch=self._feed.whole())
        return replace(request, patch=patch, origin=self._feed.origin_of(patch))

    def _count(self, reply: TrainingReply) -> str:
        sender = super()._count(reply)
        self._feed.delivered(sender)
        return sender

    def _learn(self, collector: Collector, result: Result) -> None:
        """So that a mean can go back in the words that it came in and, with tags, be checked."""
        self._feed.learn(result)
        if self._has_sum_tags and result.tag == TRAIN_TAG:
            origin = SumOrigin(self._model.digest.hex(), self._request.packing)
            self._feed.learn_training(collector, origin)


class PinnedCollector(DigestCollector):
    """For sites that work the model and the aux vars out themselves, and are sent neither.

    Attributes:
        finished: the core's collector and its result, once there is one.
    """

    finished: tuple[Collector, Result]

    def request_for(self, node: str) -> TrainingRequest:
        return replace(super().request_for(node), aux={})

    def _learn(self, collector: Collector, result: Result) -> None:
        self.finished = collector, result


def _gives(origin: SumOrigin, patch: Patch, start: Snapshot, model: Snapshot) -> bool:
    try:
        base = origin.base(patch, start)
        mean = patch.applied_to(base) if patch.base_digest else base
    except PeerError:  # The round summed no models, but gradients or only metrics.
        return False
    return origin.model(mean, start).digest == model.digest
