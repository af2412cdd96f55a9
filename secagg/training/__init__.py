"""A node's training round: PyTorch plans, the task executor and metrics."""

import logging

from .._base.extras import require

require("training", "torch", "sklearn")

# ruff: noqa: E402
from ._fitting.corrections import zero_controls
from ._plans.plan import TrainingPlan
from ._plans.registry import PlanRegistry, RegisteredPlan
from ._server.collector import SumCollector, SumResult, TrainingCollector, TrainingResult
from ._site.attempt import NodeRecord
from ._site.executor import Executor, Learner, NodeLearner, ReturnCode, TaskResult
from ._site.kept import NodeUpdate
from ._site.node import TrainingNode
from ._streaming.receivers import JsonLinesReceiver, TensorBoardReceiver
from ._streaming.stream import MetricRecord, MetricsReceiver, MetricsSender, MetricsStream
from ._wire.args import DifferentialPrivacy, JointPrivacy, TrainingArgs
from ._wire.messages import TrainingReply, TrainingRequest

RoundRecord = NodeRecord  # its name in release 0.1

logging.getLogger(__name__).addHandler(logging.NullHandler())

__all__ = [
    "DifferentialPrivacy",
    "Executor",
    "JointPrivacy",
    "JsonLinesReceiver",
    "Learner",
    "MetricRecord",
    "MetricsReceiver",
    "MetricsSender",
    "MetricsStream",
    "NodeLearner",
    "NodeRecord",
    "NodeUpdate",
    "PlanRegistry",
    "RegisteredPlan",
    "ReturnCode",
    "RoundRecord",
    "SumCollector",
    "SumResult",
    "TaskResult",
    "TensorBoardReceiver",
    "TrainingArgs",
    "TrainingCollector",
    "TrainingNode",
    "TrainingPlan",
    "TrainingReply",
    "TrainingRequest",
    "TrainingResult",
    "zero_controls",
]
