"""The aggregator's side of a training round, and of the later sums over its updates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..._aggregator.aggregator import Aggregator
from ..._base.checks import instance, text
from ..._base.errors import PeerError, UsageError
from ..._torch.tensors import Parameters, Tensors, cast_like, tensors, under, wide_dtype
from ..._values.noise import Noise
from ..._values.result import Result
from ..._values.tree import AUX_PREFIX
from .._scoring.pooling import needs_sums
from .._site.state import is_common
from .._wire.args import JointPrivacy
from .._wire.layout import OPTIMIZER, is_noised, read_scores, upload_like, uploaded_model
from .._wire.messages import (
    TRAIN_TAG,
    SumRequest,
    TrainingReply,
    TrainingRequest,
    Upload,
    binding,
    joint_noise,
    plain_id,
)
from .._wire.packing import Mode, Packing
from .change import as_float64, change_from_sum, warn_if_erased
from .replies import ReplyCollector
from .sums import Binding, Sum, Totals, mode_of, open_sum

MAX_SUM_NAME = 64


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """Means over the nodes: `parameters` by their samples, `aux` plain, `metrics` by rows.

    Attributes:
        change: `parameters` less the request's, before the cast to their dtypes. It is float32, or
            float64 for tensors of float64 or of integers. A server's optimizer steps from this.
        samples: the training rows of all nodes; 0 where each node counts the same, under `Noise`.
        nodes: the nodes that counted.
        state_ids: for the next round's collector.
        scales: for the next round's collector, with `bits`.
        skipped: the tensors that `finish(partial=True)` left as they were.
        scored_rows: for each metric, the rows behind it.
        scored_nodes: for each metric, the nodes behind it. It needs `report=True`.
        unpooled: the metrics whose mean over nodes or batches may be far from the figure for all
            rows together, as that of `roc_auc` may.
        metric_errors: for a `pooled_roc_auc`, the most that its bins can have moved it.
        metrics_spoiled: a node with rules could not give a score, so the round has no metrics.
        unscored: why a node's validation is missing, for those that say.
        epsilon: the most privacy that any node has spent so far, if nodes tell it. A node with a
            budget gives it at that budget's delta, any other at 1e-5 or the request's, if less.
        gradient: under joint DP-SGD, the noised mean gradient from which `parameters` stepped.
        seconds: each node's wall time, unless it has a budget.
    """

    parameters: dict[str, torch.Tensor] = field(repr=False)
    aux: dict[str, torch.Tensor] = field(repr=False)
    metrics: dict[str, float]
    samples: int
    nodes: tuple[str, ...]
    state_ids: dict[str, str] = field(repr=False)
    scales: dict[str, float] = field(default_factory=dict, repr=False)
    skipped: tuple[str, ...] = ()
    scored_rows: dict[str, int] = field(default_factory=dict)
    scored_nodes: dict[str, int] = field(default_factory=dict)
    unscored: dict[str, str] = field(default_factory=dict)
    epsilon: float | None = None
    gradient: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)
    seconds: dict[str, float] = field(default_factory=dict, repr=False)
    metrics_spoiled: bool = False
    change: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)
    unpooled: tuple[str, ...] = ()
    metric_errors: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class SumResult:
    """A later sum: its `mean`, its `sum` in float64, and the rest as in `TrainingResult`."""

    mean: dict[str, torch.Tensor] = field(repr=False)
    sum: dict[str, torch.Tensor] = field(repr=False)
    total_weight: int
    nodes: tuple[str, ...]
    scales: dict[str, float] = field(repr=False)
    skipped: tuple[str, ...]


class SumCollector(ReplyCollector):
    """Collects one later sum, under `secagg.drive`. Get one from `TrainingCollector.open_sum`."""

    def __init__(self, sum: Sum, request: SumRequest, like: Tensors, /) -> None:
        message = replace(request, secagg=sum.request).to_bytes()
        super().__init__(sum, request.round, lambda node: message)
        self._packing, self._like = request.packing, like
        self._is_of_models = request.like is None

    def finish(self, *, partial: bool = False) -> SumResult:
        """Return the result. `partial` is as in `Collector.finish`."""
        totals = self._sum.finish(partial)
        sums = {name: as_float64(each) for name, each in totals.sum.items()}
        packing, like = self._packing, self._like
        mean = packing.unpack(totals.mean, like)
        has_halves = any(each.element_size() == 2 for each in like.values())
        if self._is_of_models and has_halves and packing.mode == "exact":  # Sized sums warn too.
            change = packing.unpack_change(change_from_sum(totals, packing, like), like, mean)
            warn_if_erased(change, mean, like)
        return SumResult(
            mean=mean,
            sum=packing.unpack(sums, like),
            total_weight=totals.total_weight,
            nodes=tuple(totals.nodes),
            scales=dict(totals.scales),
            skipped=packing.names_in(totals.skipped, like),
        )


class TrainingCollector(ReplyCollector):
    """Opens the aggregation for a request, and adds up the replies. `secagg.drive` runs it.

    Args:
        aggregator: None for a plain round. That needs a `cohort`, and takes a session's
            `threshold` and `min_nodes` to fail where a secure round would.
        state_ids: from the last round's result.
        tickets: anything else that all nodes must have seen alike, as `TrainingNode` takes it.
        options: for `Aggregator.open_round`. With `bits`, pass on the last result's `scales`; the
            base is the request's parameters. `noise` protects each node's whole update.

    Raises:
        UsageError: the options do not go with each other, with the request or with the terms.
    """

    def __init__(
        self,
        request: TrainingRequest,
        aggregator: Aggregator | None,
        *,
        cohort: Iterable[str] | None = None,
        state_ids: Mapping[str, str] | None = None,
        tickets: bytes = b"",
        **options: Any,
    ) -> None:
        instance("request", request, TrainingRequest)
        instance("state_ids", state_ids or {}, Mapping)
        instance("tickets", tickets, bytes)
        if aggregator is not None and request.train and options.get("tag", TRAIN_TAG) != TRAIN_TAG:
            raise UsageError("nodes train once a round; leave tag out, and use a new round")
        options = {**options, "noise": _noise(request, options.get("noise"), aggregator)}
        self._aggregator, self._tickets, self._options = aggregator, tickets, options
        self._old_ids = dict(state_ids or {})
        self._replies: dict[str, TrainingReply] = {}
        self._counted: tuple[str, ...] | None = None
        request = self._completed(request)
        opened = self._open(
            request.round,
            upload_like(request),
            tag=TRAIN_TAG if request.train else "validate",
            cohort=cohort,
            binding=Binding(binding(request, tickets)),
            base=self._base(request.packing, uploaded_model(request)),
            options=options if request.train else {**options, "bits": None, "scales": None},
        )
        self._request = replace(request, secagg=opened.request)
        super().__init__(opened, request.round, lambda node: self.request_for(node).to_bytes())

    def request_for(self, node: str) -> TrainingRequest:
        """The request as one node gets it.

        Raises:
            UsageError: the node is not in the cohort.
        """
        if node not in self._sum.cohort:
            raise UsageError(f"node {node!r} is not in this round's cohort")
        return replace(self._request, state_id=self._old_ids.get(node))

    def finish(self, *, partial: bool = False) -> TrainingResult:
        """Return the result. `partial` is as in `Collector.finish`.

        Raises:
            DropoutError: too few nodes have replied.
        """
        request, totals = self._request, self._sum.finish(partial)
        self._counted = nodes = tuple(totals.nodes)
        # A node whose group was left out has trained, but must go on from its group's state.
        replies = {node: self._replies[node] for node in nodes if node in self._replies}
        model, aux = uploaded_model(request), totals.aux or {}
        mean = totals.mean
        samples = totals.total_weight if request.train and not is_noised(request) else 0
        gradient: dict[str, torch.Tensor] = {}
        if request.train and isinstance(privacy := request.args.privacy, JointPrivacy):
            samples = sum(each.rows or 0 for each in replies.values())
            expected = max(samples, 1) * privacy.sample_rate  # The real batch's size is secret.
            gradient = {name: each / expected for name, each in totals.sum.items()}
            mean = _stepped(model, gradient, request.args.learning_rate or 0.0)
        parameters = request.packing.unpack(mean, model) if model else {}
        scores = read_scores(request, aux, len(nodes))
        skipped_aux = (
            name for name in request.aux if AUX_PREFIX + OPTIMIZER + name in totals.skipped
        )
        epsilons = [each.epsilon for each in replies.values() if each.epsilon is not None]
        return TrainingResult(
            parameters=model.with_values(parameters)
            if isinstance(model, Parameters)
            else parameters,
            change=self._change(totals, parameters, gradient) if model else {},
            aux=under(OPTIMIZER, aux),
            metrics=scores.means,
            samples=samples,
            nodes=nodes,
            state_ids=self._old_ids | {n: r.state_id for n, r in replies.items() if r.state_id},
            scales=dict(totals.scales or self._options.get("scales") or {}),
            skipped=(*request.packing.names_in(totals.skipped, model), *skipped_aux),
            metrics_spoiled=scores.are_spoiled,
            unpooled=tuple(scores.unpooled),
            metric_errors=scores.errors,
            scored_rows=scores.rows,
            scored_nodes=scores.nodes,
            unscored={node: each.reason for node, each in replies.items() if each.reason},
            epsilon=max(epsilons, default=None),
            gradient=gradient,
            seconds={n: each.wall_seconds for n, each in replies.items() if each.wall_seconds},
        )

    def open_sum(
        self,
        function: str,
        *,
        tag: str | None = None,
        like: Tensors | None = None,
        send: Tensors | None = None,
        weighted: bool = True,
        bits: int | None = None,
        scales: Mapping[str, float] | None = None,
    ) -> SumCollector:
        """After `finish`: a later sum, of a function of each counted node's update.

        Args:
            function: its name among the nodes' `sums`.
            tag: tells apart two sums of one function. A node with rules joins only the first.
            like: tensors with the names, shapes and dtypes of its results; the model by default.
            send: tensors for the function, which finds them in `NodeUpdate.received`.
            weighted: whether a node counts by its training rows.
            bits, scales: as in `Aggregator.open_round`. A model's base is the round's.

        Raises:
            UsageError: the round has not finished, did not train, or had noise inside its sum.
        """
        trained = self._request
        if self._counted is None or not trained.train:
            raise UsageError("a later sum follows a round that trained; finish that one first")
        if is_noised(trained):
            raise UsageError("a later sum would show the updates without their noise; drop either")
        text("function", function, MAX_SUM_NAME)
        options = {"bits": bits, "scales": scales}
        layout, packing, described = trained.parameters, Packing(), None
        if like is None:
            mode = mode_of(self._aggregator, options)
            packing = Packing.choose(layout, mode, secure=self._aggregator is not None)
        else:
            layout = tensors("like", like)
            described = {n: (str(t.dtype).split(".")[1], tuple(t.shape)) for n, t in layout.items()}
        request = SumRequest(
            round=trained.round,
            after=self._sum.id or plain_id(trained),
            function=function,
            tag=function if tag is None else text("tag", tag, MAX_SUM_NAME),
            weighted=weighted,
            like=described,
            packing=packing,
            send=tensors("send", send or {}),
        )
        opened = self._open(
            request.round,
            Upload(packing.pack(layout, layout), 1),
            tag=request.sum_tag,
            cohort=self._counted,
            binding=Binding(request.binding(self._tickets), request.after),
            base=self._base(packing, layout),
            options=options,
        )
        return SumCollector(opened, request, layout)

    def _open(self, round: int, like: Upload, options: Mapping[str, Any], **details: Any) -> Sum:
        return open_sum(self._aggregator, round, like, options=options, **details)

    def _packing(self, model: Tensors, mode: Mode) -> Packing:
        return Packing.choose(model, mode, secure=self._aggregator is not None)

    def _base(self, packing: Packing, model: Tensors) -> Any:
        return packing.base(model)

    def _change(self, totals: Totals, mean: Tensors, gradient: Tensors) -> dict[str, torch.Tensor]:
        packing, model = self._request.packing, self._request.parameters
        if packing.mode == "joint":
            rate = self._request.args.learning_rate or 0.0
            steps = {n: (-rate * each).to(wide_dtype(model[n])) for n, each in gradient.items()}
            return packing.unpack_change(steps, model, mean)
        if packing.mode != "exact":
            assert isinstance(totals, Result)
            return packing.unpack_change(totals.change, model, mean)
        change = packing.unpack_change(change_from_sum(totals, packing, model), model, mean)
        warn_if_erased(change, mean, model)
        return change

    def _count(self, reply: TrainingReply) -> str:
        if self._request.packing.mode == "joint" and reply.rows is None:
            raise PeerError(f"the reply of node {reply.node!r} lacks its count of rows")
        sender = super()._count(reply)
        self._replies.setdefault(sender, replace(reply, upload=b""))
        return sender

    def _completed(self, request: TrainingRequest) -> TrainingRequest:
        """The request with all that the nodes must see alike. Only what is new needs version 2."""
        is_secure, mode = self._aggregator is not None, mode_of(self._aggregator, self._options)
        packing = Packing()
        if model := uploaded_model(request):
            packing = self._packing(model, mode)
        # Only nodes with rules give ids that are common to a group, and they need them bound.
        ids = self._old_ids
        states = ids if is_secure and any(map(is_common, ids.values())) else {}
        report = request.report or packing != Packing() or bool(states)
        report |= request.train and mode == "sized"
        if any(map(needs_sums, request.args.metrics)):
            request = replace(request, pooled_metrics=True)
        return replace(
            request, packing=packing, states=states, report=report, secagg=None, model_digest=None
        )


def _noise(
    request: TrainingRequest, given: Noise | None, aggregator: Aggregator | None
) -> Noise | None:
    """The noise of the round's sum, from the option or from the request's joint DP-SGD."""
    if given is not None:
        instance("noise", given, Noise)
        if given.max_rows is not None:
            raise UsageError(
                "for joint DP-SGD leave noise out, and set args.privacy=JointPrivacy(...)"
            )
        if request.args.privacy is not None:
            raise UsageError("give noise= or args.privacy, not both")
    elif (given := joint_noise(request)) is None:
        return None
    elif request.args.learning_rate is None:
        raise UsageError("under joint DP-SGD the aggregator takes the step; set args.learning_rate")
    if aggregator is None:
        raise UsageError("noise is added inside the secure sum; a plain round cannot have it")
    if not uploaded_model(request):
        raise UsageError("noise goes on a round's update; leave it out of one that sends none")
    if request.aux:
        raise UsageError("noise covers the model alone; leave out the aux vars, such as SCAFFOLD's")
    return given


def _stepped(model: Tensors, gradient: Tensors, learning_rate: float) -> dict[str, torch.Tensor]:
    steps = {name: model[name].double() - learning_rate * each for name, each in gradient.items()}
    return {name: cast_like(each, model[name]) for name, each in steps.items()}
