"""Whole experiments in one process, in which the aggregator sees only sums."""

from .._base.extras import require

require("federation", "pandas", "matplotlib", "charset_normalizer")

# ruff: noqa: E402
from ._clock import NodeProfile
from ._context import RoundContext
from ._experiment import Experiment
from ._history import Entry, History
from ._hyperparameters import Constant, Decaying, FixedBatches, Hyperparameters
from ._partitions import Partition, read_partitions
from ._predictions import write_predictions
from ._result import ExperimentResult
from ._round import NodeUpdate, Round
from ._selection import Everyone, Fastest, FixedGroups, SlidingWindow
from ._strategies import STRATEGIES, Clipped, FedAvg, FedAvgM, RegSimAgg, Scaffold

__all__ = [
    "STRATEGIES",
    "Clipped",
    "Constant",
    "Decaying",
    "Entry",
    "Everyone",
    "Experiment",
    "ExperimentResult",
    "Fastest",
    "FedAvg",
    "FedAvgM",
    "FixedBatches",
    "FixedGroups",
    "History",
    "Hyperparameters",
    "NodeProfile",
    "NodeUpdate",
    "Partition",
    "RegSimAgg",
    "Round",
    "RoundContext",
    "Scaffold",
    "SlidingWindow",
    "read_partitions",
    "write_predictions",
]
