"""What a strategy can do in a round: have the nodes train, and ask them for sums."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from .._base.checks import text
from .._base.errors import DropoutError, UsageError
from ..training import TrainingNode, TrainingRequest, TrainingResult
from ..training._container import detached
from ..training._tensors import Tensors, layout_mismatch, tensors
from ._context import RoundContext
from ._network import Network


@dataclass(frozen=True, repr=False, eq=False)
class NodeUpdate:
    """What a strategy's function sees on one node. Only the sum of its results leaves the nodes."""

    node: str
    parameters: Tensors
    previous: Tensors
    samples: int
    received: Tensors


NodeFunction = Callable[[NodeUpdate], Tensors]


class Round:
    """One round, as its strategy sees it.

    `previous` is the global model, `trainable` names its tensors that get gradients, and `state`
    is a dict of tensors that the strategy keeps from round to round, in the checkpoint too.
    """

    def __init__(
        self,
        context: RoundContext,
        network: Network,
        request: TrainingRequest,
        *,
        cohort: tuple[str, ...],
        dropped: frozenset[str],
        quorum: int,
        trainable: tuple[str, ...],
        state: dict[str, torch.Tensor],
        state_ids: Mapping[str, str],
    ) -> None:
        self.number = context.round
        self.nodes = context.nodes
        self.history = context.history
        self.cohort = cohort
        self.previous = detached(request.parameters)
        self.trainable = trainable
        self.state = state
        self._network, self._request, self._state_ids = network, request, state_ids
        self._dropped, self._quorum = dropped, quorum
        self._trained: TrainingResult | None = None
        self._tags: set[str] = set()

    def train(self, *, aux: Tensors | None = None, upload_update: bool = True) -> TrainingResult:
        """Have the cohort train, once. Afterwards `cohort` holds the nodes that replied.

        With `upload_update=False` the mean of the updates is not revealed, and the result has
        no parameters.
        """
        if self._trained is not None:
            raise UsageError("a strategy calls round.train() once a round")
        request = replace(self._request, aux=aux or {}, upload_update=upload_update)
        result = self._network.run(request, self.cohort, self._state_ids, self._dropped)
        if len(result.nodes) < self._quorum:  # Plain rounds fail where secure ones do.
            raise DropoutError("too few nodes have replied", self._dropped)
        self._trained, self.cohort = result, result.nodes
        return result

    def mean(
        self,
        function: NodeFunction,
        *,
        tag: str,
        like: Tensors | None = None,
        send: Tensors | None = None,
        weighted: bool = True,
    ) -> dict[str, torch.Tensor]:
        """The mean of `function(update)` over the nodes, by samples if `weighted`.

        Its results have the names, shapes and dtypes of `like` (default: the model).
        `send` reaches each node as `update.received`.
        """
        return dict(self._gather(function, tag, like, send, weighted).mean)

    def sum(
        self,
        function: NodeFunction,
        *,
        tag: str,
        like: Tensors | None = None,
        send: Tensors | None = None,
    ) -> dict[str, torch.Tensor]:
        """As `mean`, but the plain sum, in float64."""
        sums = self._gather(function, tag, like, send, False).sum
        return {name: torch.as_tensor(total).double() for name, total in sums.items()}

    def _gather(
        self,
        function: NodeFunction,
        tag: str,
        like: Tensors | None,
        send: Tensors | None,
        weighted: bool,
    ) -> Any:
        if self._trained is None:
            raise UsageError("call round.train() before asking the nodes for a sum")
        if text("tag", tag, 64) in self._tags:
            raise UsageError(f"this round has used the tag {tag!r}; give each sum its own")
        self._tags.add(tag)
        layout = self._request.parameters if like is None else tensors("like", like)
        sent = tensors("send", send or {})

        def compute(node: TrainingNode) -> tuple[Tensors, int]:
            record = node.last_round
            # Copies, as on separate machines: the function may work in place.
            own, previous = detached(record.parameters or {}), detached(self._request.parameters)
            update = NodeUpdate(node.name, own, previous, record.samples, detached(sent))
            values = tensors(f"the result for tag {tag!r}", function(update))
            if mismatch := layout_mismatch(values, layout):
                raise UsageError(f"the result for tag {tag!r} does not match like=: {mismatch}")
            return values, record.samples if weighted else 1

        return self._network.gather(self.number, f"sum/{tag}", self.cohort, layout, sent, compute)
