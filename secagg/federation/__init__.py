"""Whole studies, in one process or on many machines, in which the aggregator sees only sums."""

from .._base.extras import require

require("federation", "pandas", "matplotlib")

# ruff: noqa: E402
from .._link.remote import RemoteSites
from ..training import NodeUpdate
from ._checkpoint import ResumeError
from ._clock import NodeProfile
from ._context import RoundContext
from ._experiment import Experiment
from ._history import Entry, History
from ._hyperparameters import Constant, Decaying, FixedBatches, Hyperparameters
from ._partitions import Partition, read_partitions
from ._predictions import write_predictions, write_subject_predictions
from ._result import ExperimentResult
from ._round import Round
from ._selection import Everyone, Fastest, FixedGroups, SlidingWindow
from ._site import StudySite
from ._strategies import STRATEGIES, Clipped, FedAdam, FedAvg, FedAvgM, FedYogi, RegSimAgg, Scaffold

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
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedYogi",
    "FixedBatches",
    "FixedGroups",
    "History",
    "Hyperparameters",
    "NodeProfile",
    "NodeUpdate",
    "Partition",
    "RegSimAgg",
    "RemoteSites",
    "ResumeError",
    "Round",
    "RoundContext",
    "Scaffold",
    "SlidingWindow",
    "StudySite",
    "read_partitions",
    "write_predictions",
    "write_subject_predictions",
]
