"""Streaming metrics: senders hand records to a stream, which hands them to its receivers."""

import logging
import numbers
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from ..._base.errors import UsageError

log = logging.getLogger("secagg.training")

MetricType = Literal["scalar", "scalars", "text"]
MetricValue = float | dict[str, float] | str


@dataclass(frozen=True, kw_only=True, repr=False)
class MetricRecord:
    """One measurement. By `type`, `value` is a float, a dict of floats or a string."""

    origin: str
    tag: str
    value: MetricValue
    type: MetricType
    step: int
    time: float

    def __repr__(self) -> str:
        return f"MetricRecord(origin={self.origin!r}, tag={self.tag!r}, step={self.step})"


class MetricsReceiver(ABC):
    """Somewhere to put records. A stream never runs two of these methods at once."""

    def initialize(self) -> None:  # noqa: B027
        """Called once, before any record."""

    @abstractmethod
    def save(self, record: MetricRecord) -> None: ...

    def finalize(self) -> None:  # noqa: B027
        """Called once, after the last record."""


class MetricsStream:
    """Initializes its receivers, feeds them one record at a time, and finalizes them on close.

    A receiver's exception is logged and goes no further.

    Raises:
        UsageError: An argument is no `MetricsReceiver`.
    """

    def __init__(self, *receivers: MetricsReceiver) -> None:
        if not all(isinstance(receiver, MetricsReceiver) for receiver in receivers):
            raise UsageError("pass each MetricsReceiver as an argument of its own")
        self._lock = threading.RLock()
        self._reported: set[tuple[int, str]] = set()
        self._receivers = [each for each in receivers if self._call(each, "initialize")]

    def sender(self, origin: str) -> "MetricsSender":
        """A sender whose records go to this stream.

        Raises:
            UsageError: `origin` is empty, or no string.
        """
        return MetricsSender(origin, self.save)

    def save(self, record: MetricRecord) -> None:
        with self._lock:
            for receiver in self._receivers:
                self._call(receiver, "save", record)

    def close(self) -> None:
        """Finalize the receivers. Later records are dropped."""
        with self._lock:
            receivers, self._receivers = self._receivers, []
            for receiver in receivers:
                self._call(receiver, "finalize")

    def __enter__(self) -> "MetricsStream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, receiver: MetricsReceiver, method: str, *arguments: MetricRecord) -> bool:
        try:
            getattr(receiver, method)(*arguments)
        except Exception:
            # Once only: a full disk would otherwise log a traceback for every batch.
            if (id(receiver), method) not in self._reported:
                self._reported.add((id(receiver), method))
                log.exception("%s.%s failed; training goes on", type(receiver).__name__, method)
            return False
        return True


class MetricsSender:
    """Stamps measurements with their origin. Get one from `MetricsStream.sender`.

    Raises:
        UsageError: `origin` is empty, or no string.
    """

    def __init__(self, origin: str, deliver: Callable[[MetricRecord], None]) -> None:
        if not isinstance(origin, str) or not origin:
            raise UsageError("a sender's origin is a name, such as the node's")
        self.origin = origin
        self._deliver = deliver

    def send(self, tag: str, value: object, *, type: MetricType = "scalar", step: int = 0) -> None:
        """Deliver one measurement.

        Raises:
            UsageError: The tag is empty, the step is negative, or the value does not fit `type`.
        """
        if not isinstance(tag, str) or not tag:
            raise UsageError("a metric's tag is a non-empty string")
        if not isinstance(step, numbers.Integral) or step < 0:
            raise UsageError(f"the step of metric {tag!r} must be a whole number, 0 or more")
        self._deliver(
            MetricRecord(
                origin=self.origin,
                tag=tag,
                value=_as_value(tag, value, type),
                type=type,
                step=int(step),
                time=time.time(),
            )
        )


def _as_value(tag: str, value: object, type: MetricType) -> MetricValue:
    if type == "scalar":
        return as_number(tag, value)
    if type == "scalars" and isinstance(value, Mapping):
        return {str(key): as_number(tag, each) for key, each in value.items()}
    if type == "text" and isinstance(value, str):
        return value
    raise UsageError(
        f'metric {tag!r} does not fit type {type!r}: "scalar" takes a number, '
        '"scalars" a mapping of numbers and "text" a string'
    )


def as_number(tag: str, value: object) -> float:
    """A Python number, or an array or tensor that holds one, as a float."""
    try:
        number = value.item() if hasattr(value, "item") else value
    except (ValueError, RuntimeError):
        number = None
    if not isinstance(number, numbers.Real):
        raise UsageError(f"metric {tag!r} must be one number, not this {type(value).__name__}")
    return float(number)
