"""Aggregation without protection, for nodes that allow it and for comparisons."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .._base.errors import DropoutError, PeerError, UsageError
from ._messages import Upload
from ._tensors import Tensors, cast_like, layout_mismatch


@dataclass(frozen=True, repr=False, eq=False)
class PlainResult:
    """The fields of a secure `Result` that training needs."""

    mean: dict[str, torch.Tensor]
    sum: dict[str, torch.Tensor]
    aux: dict[str, torch.Tensor]
    total_weight: int
    nodes: tuple[str, ...]


class PlainCollector:
    """Running float64 sums of plain uploads."""

    def __init__(self, like: Upload, cohort: Iterable[str]) -> None:
        self.cohort = tuple(cohort)
        self._like = like
        self._sums, self._aux_sums = _zeros(like.values), _zeros(like.aux)
        self._weight = 0
        self._added: list[str] = []

    @property
    def pending(self) -> tuple[str, ...]:
        return tuple(name for name in self.cohort if name not in self._added)

    def add(self, node: str, message: bytes) -> None:
        if node not in self.cohort:
            raise PeerError(f"node {node!r} is not in this round's cohort")
        if node in self._added:
            return
        upload = Upload.from_bytes(message)
        pairs = (upload.values, self._like.values), (upload.aux, self._like.aux)
        for given, like in pairs:
            if mismatch := layout_mismatch(given, like):
                raise PeerError(f"the upload of node {node!r} does not fit the round: {mismatch}")
            for name, tensor in given.items():
                if not tensor.isfinite().all():
                    raise PeerError(f"node {node!r} sent NaN or infinity in {name!r}")
        for name, tensor in upload.values.items():
            self._sums[name].add_(tensor.double(), alpha=upload.weight)
        for name, tensor in upload.aux.items():
            self._aux_sums[name].add_(tensor.double())
        self._weight += upload.weight
        self._added.append(node)

    def finish(self) -> PlainResult:
        if not self._added:
            raise DropoutError("no node has replied", self.pending)
        if not self._weight:
            raise UsageError("the weights sum to 0, so there is no mean")
        return PlainResult(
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
