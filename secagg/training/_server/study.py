"""A study's rounds, in which each node is sent only what it lacks of the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ... import Aggregator
from ..._parties.model_feed import ModelFeed
from ..._torch.tensors import Parameters, Tensors, views_of
from ..._values.base import Snapshot
from .._wire.messages import TrainingReply, TrainingRequest, Upload
from .._wire.packing import Packing
from .collector import TrainingCollector
from .sums import Sum, open_sum


def publish(feed: ModelFeed, model: Tensors) -> Snapshot:
    """Make it the feed's model. A study holds copies of tied tensors, which here travel once."""
    tied = model.tied if isinstance(model, Parameters) else {}
    return feed.publish({name: model[tied.get(name, name)] for name in model})


class StudyCollector(TrainingCollector):
    """For a cohort that reads format 3. Its requests name the model by its digest."""

    def __init__(
        self,
        request: TrainingRequest,
        aggregator: Aggregator | None,
        feed: ModelFeed,
        **options: Any,
    ) -> None:
        self._feed, self._model = feed, publish(feed, request.parameters)
        super().__init__(request, aggregator, **options)

    def request_for(self, node: str) -> TrainingRequest:
        request, patch = super().request_for(node), self._feed.patch_for(node)
        return replace(request, patch=self._feed.whole() if patch is None else patch)

    def _completed(self, request: TrainingRequest) -> TrainingRequest:
        return replace(super()._completed(request), model_digest=self._model.digest.hex())

    def _base(self, packing: Packing, model: Tensors) -> Any:
        return packing.base_in(self._model, views_of(self._model) if model else {})

    def _open(self, round: int, like: Upload, options: Mapping[str, Any], **details: Any) -> Sum:
        if self._aggregator is not None:
            options = {**options, "format_version": 3}
        # The feed learns each result, so that a mean can go back in the words that it came in.
        return open_sum(
            self._aggregator, round, like, options=options, on_result=self._feed.learn, **details
        )

    def _count(self, reply: TrainingReply) -> str:
        sender = super()._count(reply)
        self._feed.delivered(sender)
        return sender
