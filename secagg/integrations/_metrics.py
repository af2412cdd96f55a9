"""The metrics that the server names, as a round's aux vars."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import PeerError, UsageError
from .._codec.parcel import Parcel, field, json_field
from ._steps import log, version_of

MAX_LENGTH = 256  # of a list of numbers: up to here a sized round still sums exactly
_MAX_SUM = 2.0**62  # what the words of a small float64 tensor hold

Means = dict[str, float | list[float]]


@dataclass(frozen=True)
class PlainMetrics:
    """Version 1: each metric is one finite number on every site, or that site fails."""

    names: Sequence[str]

    def like(self) -> dict[str, Any]:
        return dict.fromkeys(self.names, 0.0)

    def weighted(self) -> list[str]:
        return list(self.names)

    def pack(self, reported: Mapping[str, Any], weight: int, nodes: int) -> dict[str, Any]:
        aux = {}
        for name in self.names:
            try:
                aux[name] = float(reported[name])
            except (KeyError, TypeError, ValueError):
                raise UsageError(
                    f"the server averages the metric {name!r}, but this site reports no single "
                    f"number of that name among {list(reported)}"
                ) from None
        return aux

    def unpack(self, aux: Mapping[str, Any], nodes: int) -> Means:
        return {name: float(aux[name]) for name in self.names}


@dataclass(frozen=True)
class CountedMetrics:
    """Version 2: a metric may be a list, NaN or absent, and never costs a site its update.

    Each has three tensors. `means` holds the numbers, `gaps` marks those that are not finite, and
    `shapes` says what was reported. The last two are not weighted, or they would show the weight
    of the one site that has a gap.
    """

    names: Sequence[str]
    length: int

    def like(self) -> dict[str, Any]:
        sizes = {"means": self.length, "gaps": self.length, "shapes": 4}
        return {
            _key(part, index): np.zeros(size)
            for index in range(len(self.names))
            for part, size in sizes.items()
        }

    def weighted(self) -> list[str]:
        return [_key("means", index) for index in range(len(self.names))]

    def pack(self, reported: Mapping[str, Any], weight: int, nodes: int) -> dict[str, Any]:
        aux = self.like()
        for index, name in enumerate(self.names):
            value = _numbers(reported.get(name))
            if value is None or value.size > self.length:
                continue
            fits = np.abs(value) < _MAX_SUM / nodes / max(weight, 1)
            aux[_key("means", index)][: value.size] = np.where(fits, value, 0)
            aux[_key("gaps", index)][: value.size] = ~fits
            aux[_key("shapes", index)][:] = 1, value.ndim, value.size, value.size**2
        return aux

    def unpack(self, aux: Mapping[str, Any], nodes: int) -> Means:
        means: Means = {}
        for index, name in enumerate(self.names):
            reporting, lists, sizes, squares = map(round, aux[_key("shapes", index)] * nodes)
            if reporting < nodes:
                log.warning(
                    "secagg: the metric %r has no mean, since only %d of %d sites report it as %s; "
                    "check its name",
                    name,
                    reporting,
                    nodes,
                    "a number" if self.length == 1 else f"up to {self.length} numbers",
                )
            elif lists not in (0, nodes) or sizes**2 != squares * nodes:
                log.warning("secagg: the metric %r has no mean: its length differs by site", name)
            else:
                values = np.where(aux[_key("gaps", index)], np.nan, aux[_key("means", index)])
                means[name] = values[: sizes // nodes].tolist() if lists else float(values[0])
        return means


Metrics = PlainMetrics | CountedMetrics


def metrics_of(sent: Parcel) -> Metrics:
    """Return the metrics that a `protect` parcel asks for."""
    names = json_field(sent, "metrics", list)
    if version_of(sent) == 1:
        return PlainMetrics(names)
    length = field(sent, "metric_length")
    if length not in (b"1", b"%d" % MAX_LENGTH):
        raise PeerError("the message's metric_length field is damaged")
    return CountedMetrics(names, int(length))


def _key(part: str, index: int) -> str:
    return f"metrics/{part}/{index}"


def _numbers(value: Any) -> NDArray[np.float64] | None:
    try:
        if isinstance(value, list | tuple):
            return np.array([float(number) for number in value], np.float64)
        return np.array(float(value))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
