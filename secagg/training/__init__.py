"""A node's training round: PyTorch plans, the task executor and metrics."""

import logging

from .._base.extras import require

require("training", "torch", "sklearn")

# ruff: noqa: E402
from ._args import DifferentialPrivacy, JointPrivacy, TrainingArgs
from ._collector import SumCollector, SumResult, TrainingCollector, TrainingResult
from ._corrections import zero_controls
from ._executor import Executor, Learner, NodeLearner, ReturnCode, TaskResult
from ._kept import NodeUpdate
from ._messages import TrainingReply, TrainingRequest
from ._metrics import MetricRecord, MetricsReceiver, MetricsSender, MetricsStream
from ._node import TrainingNode
from ._plan import TrainingPlan
from ._receivers import JsonLinesReceiver, TensorBoardReceiver
from ._registry import PlanRegistry, RegisteredPlan
from ._steps import NodeRecord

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
