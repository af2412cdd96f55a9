"""The metrics that the server names, as a round's aux vars. Each parcel version has its layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import PeerError, UsageError
from .._codec.parcel import Parcel, field, json_field
from .steps import log, version_of
from .zero_words import Numbers, with_zero_words, without_zero_words

MAX_LENGTH = 256  # of a list of numbers: up to here a sized round still sums exactly
_MAX_SUM = 2.0**62  # what the words of a small float64 tensor hold

Means = dict[str, float | list[float]]


class Packed(NamedTuple):
    """One site's metrics as aux vars, and the names of those that it could not give in full."""

    aux: dict[str, Any]
    missing: list[str]


@dataclass(frozen=True)
class PlainMetrics:
    """Version 1: each metric is one finite number on every site, or that site fails."""

    names: Sequence[str]
    has_zero_words = False

    def like(self) -> dict[str, Any]:
        return dict.fromkeys(self.names, 0.0)

    def weighted(self) -> list[str]:
        return list(self.names)

    def pack(self, reported: Mapping[str, Any], weight: int, nodes: int) -> Packed:
        aux = {}
        for name in self.names:
            try:
                aux[name] = float(reported[name])
            except (KeyError, TypeError, ValueError):
                raise UsageError(
                    f"the server averages the metric {name!r}, but this site reports no single "
                    f"number of that name among {list(reported)}"
                ) from None
        return Packed(aux, [])

    def unpack(self, aux: Mapping[str, Any], nodes: int) -> Means:
        return {name: float(aux[name]) for name in self.names}


@dataclass(frozen=True)
class CountedMetrics:
    """Versions 2 and 3: a metric may be a list, and a site without rules may lack it.

    Each has three tensors. `means` holds the numbers, `gaps` marks those that are not finite, and
    `shapes` says what was reported. The last two are not weighted, or they would show the weight
    of the one site that has a gap.
    """

    names: Sequence[str]
    length: int
    has_zero_words: bool

    def like(self) -> dict[str, Any]:
        return self._as_sent(self._zeros())

    def weighted(self) -> list[str]:
        return [key for key in self.like() if key.startswith("metrics/means/")]

    def pack(self, reported: Mapping[str, Any], weight: int, nodes: int) -> Packed:
        tensors, missing = self._zeros(), []
        for index, name in enumerate(self.names):
            value = _numbers(reported.get(name))
            if value is None or value.size > self.length:
                missing.append(name)
                continue
            fits = np.abs(value) < _MAX_SUM / nodes / max(weight, 1)
            if not fits.all():
                missing.append(name)
            tensors[_key("means", index)][: value.size] = np.where(fits, value, 0)
            tensors[_key("gaps", index)][: value.size] = ~fits
            tensors[_key("shapes", index)][:] = 1, value.ndim, value.size, value.size**2
        return Packed(self._as_sent(tensors), missing)

    def unpack(self, aux: Mapping[str, Any], nodes: int) -> Means | None:
        """None if some site has spoiled them."""
        tensors = self._as_received(aux)
        if tensors is None:
            log.warning(
                "secagg: this round has no metrics, since at some site one of %s was absent, NaN "
                "or too large. That counts as a failure there, and its own log has the cause",
                list(self.names),
            )
            return None
        means: Means = {}
        for index, name in enumerate(self.names):
            reporting, lists, sizes, squares = map(round, tensors[_key("shapes", index)] * nodes)
            # The sizes are all equal if, and only if, their variance is zero.
            is_alike = lists in (0, nodes) and sizes**2 == squares * nodes
            if reporting < nodes:
                log.warning(
                    "secagg: the metric %r has no mean, since only %d of %d sites report it as %s; "
                    "check its name",
                    name,
                    reporting,
                    nodes,
                    "a number" if self.length == 1 else f"up to {self.length} numbers",
                )
            elif not is_alike:
                log.warning("secagg: the metric %r has no mean: its length differs by site", name)
            else:
                has_gap = tensors[_key("gaps", index)] != 0
                values = np.where(has_gap, np.nan, tensors[_key("means", index)])
                means[name] = values[: sizes // nodes].tolist() if lists else float(values[0])
        return means

    def _zeros(self) -> dict[str, Numbers]:
        sizes = {"means": self.length, "gaps": self.length, "shapes": 4}
        return {
            _key(part, index): np.zeros(size)
            for index in range(len(self.names))
            for part, size in sizes.items()
        }

    def _as_sent(self, tensors: dict[str, Numbers]) -> dict[str, Numbers]:
        if not self.has_zero_words:
            return tensors
        pieces: dict[str, Numbers] = {}
        for key, numbers in tensors.items():
            pieces |= with_zero_words(key, numbers)
        return pieces

    def _as_received(self, aux: Mapping[str, Any]) -> Mapping[str, Numbers] | None:
        if not self.has_zero_words:
            return aux
        tensors = {}
        for key, like in self._zeros().items():
            if (numbers := without_zero_words(key, like, aux)) is None:
                return None
            tensors[key] = numbers
        return tensors


Metrics = PlainMetrics | CountedMetrics


def metrics_of(sent: Parcel) -> Metrics:
    """Return the metrics that a `protect` parcel asks for."""
    names = json_field(sent, "metrics", list)
    if version_of(sent) == 1:
        return PlainMetrics(names)
    length = field(sent, "metric_length")
    if length not in (b"1", b"%d" % MAX_LENGTH):
        raise PeerError("the message's metric_length field is damaged")
    return CountedMetrics(names, int(length), has_zero_words=version_of(sent) >= 3)


def _key(part: str, index: int) -> str:
    return f"metrics/{part}/{index}"


def _numbers(value: Any) -> Numbers | None:
    try:
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1:
            return np.array([float(number) for number in value], np.float64)
        return np.array(float(value))
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
