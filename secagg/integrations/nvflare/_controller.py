"""The server's side in NVFlare."""

import copy
import math
import os
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg

from ... import Result, SparseGraph
from ..._base.errors import DropoutError, PeerError, UsageError
from .._envelope import KEY, Envelope, envelope
from .._server import OpenRound, Server, mean_metrics, metric_names
from ._tasks import EXPLAIN, STEP_TASK, own_folder, task_of

_EXPLAIN_SECONDS = 30
_PER_SITE_OPTIONS = ("aggregator", "aggregation_weights", "exclude_vars")


class SecaggController(FedAvg):  # type: ignore[misc]
    """NVFlare's FedAvg workflow, on the secure mean. Other arguments are `FedAvg`'s.

    `identity` is the server's private key file, and `roster` lists the sites' public key files
    (by default, the sites connected at the start); both start at the server's `local/secagg`.
    Only the `metrics` named leave the sites, as weighted means; if `key_metric` is among them, it
    picks the best model. `train_timeout` and `timeout` are the waits, in seconds, for training and
    for each other exchange. The arguments go into the job's JSON, so `threshold` is a float or
    text such as "2/3", and `sparse` a dict of `SparseGraph`'s arguments.
    """

    def __init__(
        self,
        *args: Any,
        identity: str = "server.key",
        roster: Sequence[str] | None = None,
        metrics: Sequence[str] = (),
        key_metric: str = "accuracy",
        key_metric_mode: str | None = None,
        scheme: str = "lom",
        min_nodes: int = 3,
        threshold: float | Fraction | str | None = None,
        sparse: SparseGraph | Mapping[str, float] | None = None,
        clip: float | None = None,
        max_weight: int | None = None,
        train_timeout: int = 3600,
        timeout: int = 600,
        **kwargs: Any,
    ) -> None:
        if refused := [name for name in _PER_SITE_OPTIONS if kwargs.get(name)]:
            raise UsageError(
                f"{refused[0]} works on each site's update, but secure aggregation reveals only "
                "their weighted mean; leave it out"
            )
        if isinstance(roster, str | os.PathLike):
            raise UsageError("roster must list the sites' public key files")
        # Whether a round can do without a site is for the protocol to say.
        super().__init__(*args, **{"num_clients": None, **kwargs, "ignore_result_error": True})
        # NVFlare writes the attributes that are named as the arguments into the job.
        self._identity = str(identity)
        self._roster = None if roster is None else [str(path) for path in roster]
        self._metrics = metric_names(metrics)
        self._key_metric, self._key_metric_mode = key_metric, key_metric_mode
        self._scheme, self._min_nodes = scheme, min_nodes
        self._threshold = str(threshold) if isinstance(threshold, Fraction) else threshold
        if isinstance(sparse, SparseGraph):
            sparse = {"corrupt": sparse.corrupt, "dropping": sparse.dropping}
        self._sparse = sparse
        self._clip, self._max_weight = clip, max_weight
        self._train_timeout, self._timeout = math.ceil(train_timeout), math.ceil(timeout)
        self._best_score = -math.inf
        if key_metric_mode not in (None, "min", "max"):
            raise UsageError('key_metric_mode must be "min" or "max"')
        if self.stop_condition and self.stop_condition[0] not in self._metrics:
            raise UsageError(f"stop_cond reads {self.stop_condition[0]!r}; add it to metrics=")

    def run(self) -> None:
        folder = own_folder(self.fl_ctx)
        threshold = self._threshold
        self._server: Server[str] = Server(
            folder / self._identity,
            roster=None if self._roster is None else [folder / path for path in self._roster],
            scheme=self._scheme,
            min_nodes=self._min_nodes,
            threshold=Fraction(threshold) if isinstance(threshold, str) else threshold,
            sparse=None if self._sparse is None else SparseGraph(**self._sparse),
            clip=self._clip,
            max_weight=self._max_weight,
        )
        super().run()

    def send_model(
        self, task_name: str, data: FLModel, targets: list[str], callback: Callable[..., object]
    ) -> None:
        """Run a whole secure round, where FedAvg would collect each site's update."""
        self._server.greet(self.sample_clients(), self._exchange)
        opened = self._server.open_round(
            data.current_round,
            targets,
            tag=task_name,
            like=data.params,
            metrics=self._metrics,
            task=task_of(task_name, FLModelUtils.to_shareable(data)),
        )
        task = copy.copy(data)
        task.meta = {**data.meta, KEY: opened.request}
        kinds = set()

        def uploads() -> Iterator[tuple[str, object]]:
            tasks = [(list(opened.cohort), task)]
            for reply in self._send(task_name, tasks, self._train_timeout):
                kinds.add(reply.params_type)
                yield _opened(reply)

        result = self._finish(opened, uploads())
        if len(kinds) != 1:
            raise PeerError("some sites sent weights and others differences; use one transfer type")
        self.info(f"secagg: summed the uploads of {list(result.nodes)}")
        self._mean = FLModel(
            params=result.mean,
            params_type=kinds.pop(),
            metrics=mean_metrics(result) or None,
            current_round=data.current_round,
            meta={"nr_aggregated": len(result.nodes), "current_round": data.current_round},
        )
        self._note_best_model()

    def _get_aggregated_result(self) -> FLModel:
        return self._mean

    def _finish(self, opened: OpenRound[str], uploads: Iterator[tuple[str, object]]) -> Result:
        try:
            return opened.finish(uploads, self._exchange)
        except DropoutError as error:
            silent = [site for site, name in opened.cohort.items() if name in error.pending]
            replies = self._exchange(dict.fromkeys(silent, envelope(EXPLAIN)), _EXPLAIN_SECONDS)
            reasons = "".join(f"\n{site}: {reason}" for site, reason in replies)
            raise DropoutError(f"{error}{reasons}", error.pending) from None

    def _note_best_model(self) -> None:
        # Sites measure the model that they were sent, which is still the global one.
        value = (self._mean.metrics or {}).get(self._key_metric)
        if value is None or self.current_round == 0:
            return
        mode = self._key_metric_mode
        if mode is None and self.stop_cond and self.stop_cond.startswith(f"{self._key_metric} <"):
            mode = "min"
        score = -value if mode == "min" else value
        if score > self._best_score:
            self._best_score = score
            self.event(AppEventType.GLOBAL_BEST_MODEL_AVAILABLE)

    def _exchange(
        self, envelopes: Mapping[str, Envelope], timeout: int | None = None
    ) -> Iterator[tuple[str, object]]:
        tasks = [([site], FLModel(params={}, meta={KEY: sent})) for site, sent in envelopes.items()]
        return map(_opened, self._send(STEP_TASK, tasks, timeout or self._timeout))

    def _send(
        self, task_name: str, tasks: list[tuple[list[str], FLModel]], timeout: int
    ) -> Iterator[FLModel]:
        """Yield each reply as it comes, so that uploads need not pile up in memory."""
        replies: queue.SimpleQueue[FLModel] = queue.SimpleQueue()
        for sites, task in tasks:
            super().send_model(task_name, task, sites, timeout=timeout, callback=replies.put)
        while self.get_num_standing_tasks() or not replies.empty():
            if self.abort_signal.triggered:
                raise UsageError("the job was aborted in the middle of a round")
            try:
                yield replies.get(timeout=self._task_check_period)
            except queue.Empty:
                continue


def _opened(reply: FLModel) -> tuple[str, object]:
    return reply.meta["client_name"], (reply.params or {}).get(KEY)
