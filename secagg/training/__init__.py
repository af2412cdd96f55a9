"""A node's training round: PyTorch plans, the task executor and metrics."""

import logging

from .._base.extras import require

require("training", "torch", "sklearn")

# ruff: noqa: E402
from ._args import DifferentialPrivacy, TrainingArgs
from ._collector import TrainingCollector, TrainingResult
from ._corrections import zero_controls
from ._executor import Executor, Learner, NodeLearner, ReturnCode, TaskResult
from ._kept import NodeUpdate
from ._messages import TrainingReply, TrainingRequest
from ._metrics import MetricRecord, MetricsReceiver, MetricsSender, MetricsStream
from ._node import TrainingNode
from ._plan import TrainingPlan
from ._receivers import JsonLinesReceiver, TensorBoardReceiver
from ._registry import PlanRegistry, RegisteredPlan
from ._round import RoundRecord

logging.getLogger(__name__).addHandler(logging.NullHandler())

__all__ = [
    "DifferentialPrivacy",
    "Executor",
    "JsonLinesReceiver",
    "Learner",
    "MetricRecord",
    "MetricsReceiver",
    "MetricsSender",
    "MetricsStream",
    "NodeLearner",
    "NodeUpdate",
    "PlanRegistry",
    "RegisteredPlan",
    "ReturnCode",
    "RoundRecord",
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
