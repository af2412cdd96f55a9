"""One sum over the nodes, protected or plain, behind one interface."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ..._aggregator.aggregator import Aggregator
from ..._aggregator.collector import Collector
from ..._base.checks import fraction, instance, whole
from ..._base.errors import DropoutError, PeerError, UsageError
from ..._node.task import bound_after, request_id
from ..._protocol.graph import quorum
from ..._schemes.registry import SCHEMES
from ..._torch.tensors import Tensors, cast_like, layout_mismatch
from ..._values.result import Result
from .._wire.messages import Upload
from .._wire.packing import Mode

OnResult = Callable[[Collector, Result], None]


class Totals(Protocol):
    """The part of the core's `Result` that a plain sum has too."""

    @property
    def mean(self) -> Any: ...
    @property
    def sum(self) -> Any: ...
    @property
    def error_bounds(self) -> Mapping[str, float]: ...
    @property
    def aux(self) -> Any: ...
    @property
    def total_weight(self) -> int: ...
    @property
    def nodes(self) -> tuple[str, ...]: ...
    @property
    def scales(self) -> Mapping[str, float]: ...
    @property
    def skipped(self) -> Iterable[str]: ...


class Sum(Protocol):
    """`request` and `id` are the core's request and its name; a plain sum has neither."""

    request: bytes | None
    id: str | None
    cohort: tuple[str, ...]

    @property
    def pending(self) -> tuple[str, ...]: ...
    def add_upload(self, node: str, upload: bytes) -> str: ...
    def add_answer(self, answer: bytes) -> str: ...
    def pending_asks(self) -> Mapping[str, bytes]: ...
    def follow_ups(self) -> Mapping[str, bytes]: ...
    def finish(self, partial: bool) -> Totals: ...


@dataclass(frozen=True)
class Binding:
    """What every node must have seen alike, and the request that a later sum follows."""

    model: Any
    after: str | None = None


def mode_of(aggregator: Aggregator | None, options: Mapping[str, Any]) -> Mode:
    """How a model's tensors travel under these options of `Aggregator.open_round`."""
    if aggregator is None:
        return "exact"
    instance("aggregator", aggregator, Aggregator)
    if (noise := options.get("noise")) is not None:
        return "noised" if noise.max_rows is None else "joint"
    is_sized = options.get("bits") is not None or SCHEMES[aggregator.session.scheme].default_bits
    return "sized" if is_sized else "exact"


def open_sum(
    aggregator: Aggregator | None,
    round: int,
    like: Upload,
    *,
    tag: str,
    cohort: Iterable[str] | None,
    binding: Binding,
    base: Any,
    options: Mapping[str, Any],
    on_result: OnResult | None = None,
) -> Sum:
    given = {name: value for name, value in options.items() if value is not None}
    if aggregator is None:
        quorum_options = {name: given.pop(name, None) for name in ("threshold", "min_nodes")}
        if not given.get("scales"):
            given.pop("scales", None)
        if cohort is None or isinstance(cohort, str) or given:
            raise UsageError(
                "a plain round takes a cohort of node names, and no other option but threshold "
                "and min_nodes"
            )
        return PlainSum(like, cohort, **quorum_options)
    if "base" in given or "model" in given:
        raise UsageError("the request's parameters are the base and the model; leave both out")
    if mode_of(aggregator, given) != "sized" or not given.get("scales"):
        given.pop("scales", None)
    if base is not None:
        given["base"] = base
    model = binding.model if binding.after is None else bound_after(binding.model, binding.after)
    return SecureSum(
        aggregator,
        round,
        on_result,
        like=like.values,
        aux_like=like.aux or None,
        cohort=cohort,
        model=model,
        **{"tag": tag, **given},
    )


class SecureSum:
    def __init__(
        self,
        aggregator: Aggregator,
        round: int,
        on_result: OnResult | None,
        **options: Any,
    ) -> None:
        self._on_result = on_result
        self._collector = aggregator.open_round(round, **options)
        self.request: bytes | None = bytes(self._collector.request)
        self.id: str | None = request_id(self._collector.request)
        self.cohort = self._collector.cohort

    @property
    def pending(self) -> tuple[str, ...]:
        return tuple(self._collector.pending)

    def add_upload(self, node: str, upload: bytes) -> str:
        return self._collector.add(upload)  # Its sender is authenticated, unlike `node`.

    def add_answer(self, answer: bytes) -> str:
        return self._collector.add(answer)

    def pending_asks(self) -> Mapping[str, bytes]:
        return self._collector.pending_asks()

    def follow_ups(self) -> Mapping[str, bytes]:
        return self._collector.follow_ups()

    def finish(self, partial: bool) -> Totals:
        result = self._collector.finish(partial=partial)
        if self._on_result is not None:
            self._on_result(self._collector, result)
        return result


@dataclass(frozen=True, repr=False, eq=False)
class PlainTotals:
    mean: dict[str, torch.Tensor]
    sum: dict[str, torch.Tensor]
    aux: dict[str, torch.Tensor]
    total_weight: int
    nodes: tuple[str, ...]
    scales: Mapping[str, float] = field(default_factory=dict)
    skipped: tuple[str, ...] = ()
    error_bounds: Mapping[str, float] = field(default_factory=dict)


class PlainSum:
    """Running float64 sums of plain uploads, for nodes that allow it and for comparisons."""

    request: bytes | None = None
    id: str | None = None

    def __init__(
        self, like: Upload, cohort: Iterable[str], threshold: float | None, min_nodes: int | None
    ) -> None:
        self.cohort = tuple(cohort)
        least = 1 if min_nodes is None else whole("min_nodes", min_nodes, 1)
        self._quorum = quorum(len(self.cohort), fraction("threshold", threshold or 0), least)
        self._like = like
        self._sums, self._aux_sums = _zeros(like.values), _zeros(like.aux)
        self._weight = 0
        self._added: list[str] = []

    @property
    def pending(self) -> tuple[str, ...]:
        return tuple(name for name in self.cohort if name not in self._added)

    def add_upload(self, node: str, upload: bytes) -> str:
        if node not in self.cohort:
            raise PeerError(f"node {node!r} is not in this round's cohort")
        if node in self._added:
            return node
        sent = Upload.from_bytes(upload)
        for given, like in (sent.values, self._like.values), (sent.aux, self._like.aux):
            if mismatch := layout_mismatch(given, like):
                raise PeerError(f"the upload of node {node!r} does not fit the round: {mismatch}")
            for name, tensor in given.items():
                if not tensor.isfinite().all():
                    raise PeerError(f"node {node!r} sent NaN or infinity in {name!r}")
        for name, tensor in sent.values.items():
            self._sums[name].add_(tensor.double(), alpha=sent.weight)
        for name, tensor in sent.aux.items():
            self._aux_sums[name].add_(tensor.double())
        self._weight += sent.weight
        self._added.append(node)
        return node

    def add_answer(self, answer: bytes) -> str:
        raise UsageError("a plain round has no follow-ups to answer")

    def pending_asks(self) -> Mapping[str, bytes]:
        return {}

    def follow_ups(self) -> Mapping[str, bytes]:
        return {}

    def finish(self, partial: bool) -> Totals:
        if not self._added:
            raise DropoutError("no node has replied", self.pending)
        if len(self._added) < self._quorum:
            raise DropoutError(
                f"{len(self._added)} nodes have replied, and {self._quorum} are needed",
                self.pending,
            )
        if not self._weight:
            raise UsageError("the weights sum to 0, so there is no mean")
        return PlainTotals(
            _divided(self._sums, self._weight, self._like.values),
            self._sums,
            _divided(self._aux_sums, len(self._added), self._like.aux),
            self._weight,
            tuple(name for name in self.cohort if name in self._added),
        )


def _zeros(like: Tensors) -> dict[str, torch.Tensor]:
    return {name: torch.zeros(each.shape, dtype=torch.float64) for name, each in like.items()}


def _divided(sums: Tensors, divisor: int, like: Tensors) -> dict[str, torch.Tensor]:
    return {name: cast_like(total / divisor, like[name]) for name, total in sums.items()}
