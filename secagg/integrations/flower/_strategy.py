"""The server's side in Flower."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from logging import INFO, WARNING
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from ... import SparseGraph
from ..._base.errors import DropoutError, UsageError
from ..._base.files import PathLike
from .._envelope import KEY, Envelope
from .._server import OpenRound, Server, mean_metrics, metric_names
from ._mean_only import check_mean_only
from ._records import from_content, only_arrays, task_of, to_content


@dataclass(frozen=True)
class _Sent:
    """A round between its configure call and its aggregate call."""

    round: OpenRound[int]
    like: dict[str, NDArray[np.generic]]
    message: Message
    grid: Grid


class SecaggStrategy(Strategy):
    """Runs `strategy` on the secure mean, which it gets as if one site had sent it.

    `identity` is the server's private key file. `roster` lists the sites' public key files; by
    default it is the sites connected at the start. Only the metrics named in `train_metrics` and
    `evaluate_metrics` leave the sites, as weighted means. `timeout` is the wait, in seconds, for
    each exchange that needs no training. The other options are `Session`'s and `open_round`'s.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        identity: PathLike,
        roster: Sequence[PathLike] | None = None,
        train_metrics: Iterable[str] = (),
        evaluate_metrics: Iterable[str] = (),
        scheme: str = "lom",
        min_nodes: int = 3,
        threshold: float | Fraction | None = None,
        sparse: SparseGraph | None = None,
        clip: float | None = None,
        max_weight: int | None = None,
        timeout: float = 600,
        needs_only_mean: bool = False,
    ) -> None:
        check_mean_only(strategy, vouched=needs_only_mean)
        self.strategy = strategy
        self._weighted_by_key: str = getattr(strategy, "weighted_by_key", "num-examples")
        self._metrics = {
            "train": metric_names(train_metrics),
            "evaluate": metric_names(evaluate_metrics),
        }
        self._server: Server[int] = Server(
            identity,
            roster=roster,
            scheme=scheme,
            min_nodes=min_nodes,
            threshold=threshold,
            sparse=sparse,
            clip=clip,
            max_weight=max_weight,
        )
        self._timeout = timeout
        self._run_config = b""
        self._sent: dict[str, _Sent] = {}

    def summary(self) -> None:
        log(INFO, "\t├──> Secure aggregation around %s", type(self.strategy).__name__)
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
        return self._open("train", server_round, messages, grid) if messages else []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        sent = self._sent.pop("train", None)
        if sent is None:
            return None, None
        arrays, metrics = self.strategy.aggregate_train(server_round, [self._mean(sent, replies)])
        if arrays is not None:
            # Flower's arithmetic makes floats of integers, which sites would not send back.
            arrays = ArrayRecord({k: _cast(a, sent.like.get(k)) for k, a in arrays.items()})
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        messages = list(self.strategy.configure_evaluate(server_round, arrays, config, grid))
        if not messages:
            return []
        if not self._metrics["evaluate"]:
            log(WARNING, "secagg: evaluation is skipped; name its metrics in evaluate_metrics=")
            return []
        try:
            return self._open("evaluate", server_round, messages, grid)
        except DropoutError as error:
            log(WARNING, "secagg: evaluation is skipped: %s", error)
            return []

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        sent = self._sent.pop("evaluate", None)
        if sent is None:
            return None
        try:
            mean = self._mean(sent, replies)
        except DropoutError as error:
            log(WARNING, "secagg: evaluation has no result: %s", error)
            return None
        return self.strategy.aggregate_evaluate(server_round, [mean])

    def _open(self, tag: str, round: int, messages: list[Message], grid: Grid) -> list[Message]:
        first = messages[0]
        task = task_of(first, b"")
        if any(task_of(message, b"") != task for message in messages[1:]):
            raise UsageError(
                "the strategy sends sites different models or settings, which could single one "
                "out; send the same to all, and keep a site's own settings in its --node-config"
            )
        self._server.greet(grid.get_node_ids(), partial(self._exchange, grid, first))
        like = only_arrays(first.content) if tag == "train" else {}
        opened = self._server.open_round(
            round,
            [message.metadata.dst_node_id for message in messages],
            tag=tag,
            like=like,
            metrics=self._metrics[tag],
            task=task_of(first, self._run_config),
        )
        self._sent[tag] = _Sent(opened, like, first, grid)
        request = {**opened.request, "weighted_by_key": self._weighted_by_key.encode()}
        content = RecordDict({**first.content, **to_content(request)})
        return [_like(first, content, node_id) for node_id in opened.cohort]

    def _mean(self, sent: _Sent, replies: Iterable[Message]) -> Message:
        exchange = partial(self._exchange, sent.grid, sent.message)
        result = sent.round.finish(_opened(replies), exchange)
        log(INFO, "secagg: summed the uploads of %s", list(result.nodes))
        metrics: dict[str, Any] = {self._weighted_by_key: result.total_weight}
        content = RecordDict({"metrics": MetricRecord(metrics | mean_metrics(result))})
        if sent.like:
            (key,) = sent.message.content.array_records
            content[key] = ArrayRecord({k: Array(np.asarray(result.mean[k])) for k in sent.like})
        return Message(content, reply_to=sent.message)

    def _exchange(
        self, grid: Grid, model: Message, envelopes: Mapping[int, Envelope]
    ) -> Iterator[tuple[int, object]]:
        # Mods see only the message types that have a handler, so every step takes the task's type.
        messages = [_like(model, to_content(sent), node) for node, sent in envelopes.items()]
        for node, reply in _opened(grid.send_and_receive(messages, timeout=self._timeout)):
            if isinstance(reply, dict) and isinstance(reply.get("run_config"), bytes):
                self._run_config = self._run_config or reply["run_config"]
            yield node, reply


def _like(model: Message, content: RecordDict, node_id: int) -> Message:
    about = model.metadata
    return Message(content, node_id, about.message_type, ttl=about.ttl, group_id=about.group_id)


def _opened(replies: Iterable[Message]) -> Iterator[tuple[int, object]]:
    for reply in replies:
        if reply.has_error():
            yield reply.metadata.src_node_id, _reason(reply)
        else:
            yield reply.metadata.src_node_id, from_content(reply.content)


def _reason(reply: Message) -> str:
    reason = reply.error.reason or f"error {reply.error.code}"
    return reason.removeprefix(f"{KEY}: ")


def _cast(array: Array, like: NDArray[np.generic] | None) -> Array:
    if like is None or array.dtype == str(like.dtype):
        return array
    values = array.numpy() if like.dtype.kind == "f" else np.rint(array.numpy())
    return Array(np.asarray(values, dtype=like.dtype))
