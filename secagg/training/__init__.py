"""A node's training round: PyTorch plans, the task executor and metrics."""

from ._metrics import MetricRecord, MetricsReceiver, MetricsSender, MetricsStream
from ._receivers import JsonLinesReceiver, TensorBoardReceiver

__all__ = [
    "JsonLinesReceiver",
    "MetricRecord",
    "MetricsReceiver",
    "MetricsSender",
    "MetricsStream",
    "TensorBoardReceiver",
]
