"""The server's side in NVFlare."""

import copy
import math
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from fractions import Fraction
from functools import partial
from typing import Any

from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.app_event_type import AppEventType
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg

from ... import Noise, SparseGraph
from ..._base.checks import name_list, real
from ..._base.errors import DropoutError, PeerError, UsageError
from ..._parties.attendance import StalledError
from ..._parties.coordinator import Coordinator, RoundOptions
from ..._parties.open_round import Outcome
from ..._parties.terms_option import check_one_source
from ..._values.tree import model_digest
from .._warnings import WarningLog
from ._carrier import AbortedError, CarryingController
from ._delivery import Delivery
from ._tasks import OUTLINE, STEP_TASK, own_folder, shown_by

_PER_SITE_OPTIONS = ("aggregator", "aggregation_weights", "exclude_vars")
_SCALES = "secagg_scales"  # in the model's meta, which persistors save and load with it


class SecaggController(CarryingController, FedAvg):  # type: ignore[misc]
    """NVFlare's FedAvg workflow, on the secure mean. Other arguments are `FedAvg`'s.

    The arguments go into the job's JSON, so `threshold` may be text such as "2/3", and `sparse`
    and `noise` dicts of their classes' arguments. Paths start at the server's `local/secagg`.

    For a server optimizer, override `update_model`. The sites get its result bit for bit.

    Under terms with a handshake, the sites check each model that is the last round's mean, and
    erase the run's keys when the job ends.

    Args:
        identity: the server's private key file.
        terms: the terms file that the sites have accepted. It stands for `roster` and for
            `Session`'s options, from `scheme` to `groups`.
        roster: the sites' public key files; by default, the sites connected at the start.
        metrics: the metrics that leave the sites, as weighted means.
        key_metric: if it is among `metrics`, it picks the best model.
        bits: with `noise`, `clip` and `max_weight`, as in `Aggregator.open_round`.
        train_timeout: the wait, in seconds, for training. A slower site counts as dropped.
        timeout: the wait for each other exchange. For either, 0 means no limit.

    Raises:
        UsageError: an option needs single sites' updates, or does not go with the others.
        DropoutError: in the job, if too few sites complete a round.
    """

    def __init__(
        self,
        *args: Any,
        identity: str = "server.key",
        terms: str | None = None,
        roster: Sequence[str] | None = None,
        metrics: Sequence[str] = (),
        key_metric: str = "accuracy",
        key_metric_mode: str | None = None,
        scheme: str = "lom",
        min_nodes: int = 3,
        threshold: float | Fraction | str | None = None,
        sparse: SparseGraph | Mapping[str, float] | None = None,
        colluders: int = 0,
        groups: Sequence[Sequence[str]] | None = None,
        bits: int | None = None,
        noise: Noise | Mapping[str, Any] | None = None,
        clip: float | None = None,
        max_weight: int | None = None,
        train_timeout: float = 3600,
        timeout: float = 600,
        **kwargs: Any,
    ) -> None:
        if refused := [name for name in _PER_SITE_OPTIONS if kwargs.get(name)]:
            raise UsageError(
                f"{refused[0]} works on each site's update, but secure aggregation reveals only "
                "their weighted mean; leave it out"
            )
        # Whether a round can do without a site is for the protocol to say.
        super().__init__(*args, **{"num_clients": None, **kwargs, "ignore_result_error": True})
        # NVFlare writes the attributes that are named as the arguments into the job.
        self._identity, self._terms = str(identity), None if terms is None else str(terms)
        self._metrics = name_list("metrics", metrics)
        self._key_metric, self._key_metric_mode = key_metric, key_metric_mode
        self._scheme, self._min_nodes = scheme, min_nodes
        self._threshold = str(threshold) if isinstance(threshold, Fraction) else threshold
        if isinstance(sparse, SparseGraph):
            sparse = {"corrupt": sparse.corrupt, "dropping": sparse.dropping}
        self._sparse, self._colluders = sparse, colluders
        self._groups = None if groups is None else [name_list("a group", g) for g in groups]
        self._bits, self._noise = bits, asdict(noise) if isinstance(noise, Noise) else noise
        self._clip, self._max_weight = clip, max_weight
        self._train_timeout = real("train_timeout", train_timeout, most=sys.float_info.max)
        self._timeout = real("timeout", timeout, most=sys.float_info.max)
        check_one_source(terms, roster, self._terms_options())
        self._round_options().check(self._metrics)
        self._roster = None if roster is None else [str(path) for path in roster]
        self._best_score = -math.inf
        self._delivered: Shareable | None = None
        self._last_scales: dict[str, float] = {}
        if key_metric_mode not in (None, "min", "max"):
            raise UsageError('key_metric_mode must be "min" or "max"')
        if self.stop_condition and self.stop_condition[0] not in self._metrics:
            raise UsageError(f"stop_cond reads {self.stop_condition[0]!r}; add it to metrics=")

    def run(self) -> None:
        folder = own_folder(self.fl_ctx)
        self._server: Coordinator[str] = Coordinator(
            folder / self._identity,
            self._round_options(),
            terms=None if self._terms is None else folder / self._terms,
            roster=None if self._roster is None else [folder / path for path in self._roster],
            **self._terms_options(),
        )
        self._warnings = WarningLog(self.warning)
        try:
            with suppress(AbortedError):
                super().run()
        finally:
            if not self.abort_signal.triggered:  # or else each site's executor erases the keys
                self._server.end(partial(self._carrier.last_exchange, timeout=self._timeout))

    def sample_clients(self, num_clients: int | None = None) -> list[str]:
        """As FedAvg's, but without the sites that NVFlare has found dead."""
        connected = self._carrier.connected()
        if num_clients and num_clients < len(connected):
            return random.sample(connected, num_clients)
        return connected

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if (
            event_type == EventType.AFTER_TASK_DATA_FILTER
            and fl_ctx.get_prop(FLContextKey.TASK_NAME) != STEP_TASK
        ):
            self._delivered = fl_ctx.get_prop(FLContextKey.TASK_DATA)
        super().handle_event(event_type, fl_ctx)

    def send_model(
        self, task_name: str, data: FLModel, targets: list[str], callback: Callable[..., object]
    ) -> None:
        """Run a whole secure round, where FedAvg would collect each site's update."""
        if not data.params:
            raise UsageError("the sites' tensors must be known ahead; start from a whole model")
        task = copy.copy(data)
        task.meta = dict(data.meta)
        saved_scales = task.meta.pop(_SCALES, None)
        outcome, delivery = self._complete_round(task_name, task, targets, saved_scales)
        if len(delivery.kinds) != 1:
            raise PeerError("some sites sent weights and others differences; use one transfer type")
        self.info(outcome.summary)
        result = outcome.result
        self._last_scales = result.scales
        meta = {"nr_aggregated": len(result.nodes), "current_round": data.current_round}
        self._mean = FLModel(
            params=result.mean,
            params_type=delivery.kinds.pop(),
            metrics=outcome.metrics or None,
            current_round=data.current_round,
            meta={**meta, _SCALES: result.scales} if result.scales else meta,
        )
        self._note_best_model()

    def _complete_round(
        self,
        task_name: str,
        task: FLModel,
        targets: list[str],
        saved_scales: Mapping[str, float] | None,
    ) -> tuple[Outcome, Delivery]:
        """A round that fails is not run again without the site that failed.

        Part of that site's upload may have reached the server, and a second sum over the same model
        would then show its update.
        """
        carry = partial(self._carrier.exchange, timeout=self._timeout)
        # A subclass may have its own `sample_clients`.
        connected = [site for site in self.sample_clients() if not self._carrier.is_dead(site)]
        self._server.greet(task.current_round, connected, carry)
        with self._warnings.catching():
            opened = self._server.open_round(
                task.current_round,
                targets,
                carry,
                tag=task_name,
                model=task.params,
                shown=shown_by(task_name, FLModelUtils.to_shareable(task)),
                metrics=self._metrics,
                scales=self._last_scales or saved_scales,
            )
        delivery = Delivery(self._carrier, task_name, task, opened, self._train_timeout)
        try:
            with self._warnings.catching():
                outcome = self._server.finish(opened, delivery.uploads(), carry, delivery.resend)
        except (DropoutError, StalledError) as error:
            self._check_delivered(task_name, task)
            raise DropoutError(str(error), error.pending) from None
        finally:
            self._delivered = None
        return outcome, delivery

    def _get_aggregated_result(self) -> FLModel:
        return self._mean

    def _terms_options(self) -> dict[str, Any]:
        threshold = self._threshold
        return {
            "scheme": self._scheme,
            "min_nodes": self._min_nodes,
            "threshold": Fraction(threshold) if isinstance(threshold, str) else threshold,
            "sparse": None if self._sparse is None else SparseGraph(**self._sparse),
            "colluders": self._colluders,
            "groups": self._groups,
        }

    def _round_options(self) -> RoundOptions:
        noise = Noise(**self._noise) if isinstance(self._noise, Mapping) else self._noise
        return RoundOptions(
            clip=self._clip, max_weight=self._max_weight, bits=self._bits, noise=noise
        )

    def _check_delivered(self, task_name: str, task: FLModel) -> None:
        if self._delivered is None:
            return
        sent = copy.copy(task)
        if OUTLINE in FLModelUtils.from_shareable(self._delivered).meta:
            sent.params = {}
        bound = shown_by(task_name, FLModelUtils.to_shareable(sent))
        delivered = shown_by(task_name, self._delivered)
        is_reordered = delivered.in_order != bound.in_order
        if is_reordered or model_digest(delivered.unordered) != model_digest(bound.unordered):
            raise UsageError(
                "a task filter on the server changed the task after secagg had bound the round to "
                "it, so the sites refused to train; change the model in the workflow or its "
                "persistor instead, or move the filter to the sites, with add_client_input_filter"
            ) from None

    def _note_best_model(self) -> None:
        # Sites measure the model that they were sent, which is still the global one.
        value = (self._mean.metrics or {}).get(self._key_metric)
        if not isinstance(value, float) or self.current_round == 0:
            return
        mode = self._key_metric_mode
        if mode is None and self.stop_cond and self.stop_cond.startswith(f"{self._key_metric} <"):
            mode = "min"
        score = -value if mode == "min" else value
        if score > self._best_score:
            self._best_score = score
            self.event(AppEventType.GLOBAL_BEST_MODEL_AVAILABLE)
