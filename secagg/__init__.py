"""Secure aggregation for federated learning: the aggregator learns the weighted mean, no more."""

from . import jl
from ._aggregator.aggregator import Aggregator
from ._aggregator.collector import Collector
from ._aggregator.driver import drive
from ._base.errors import DropoutError, PeerError, RangeError, SecaggError, StorageError, UsageError
from ._node.node import Node
from ._node.round import SecaggRound
from ._protocol.identity import Identity, PublicIdentity
from ._protocol.session import Session
from ._protocol.sparse import SparseGraph
from ._simulate import simulate
from ._values.encoding import TensorEncoding
from ._values.result import Result

__version__ = "0.1.0"

__all__ = [
    "Aggregator",
    "Collector",
    "DropoutError",
    "Identity",
    "Node",
    "PeerError",
    "PublicIdentity",
    "RangeError",
    "Result",
    "SecaggError",
    "SecaggRound",
    "Session",
    "SparseGraph",
    "StorageError",
    "TensorEncoding",
    "UsageError",
    "drive",
    "jl",
    "simulate",
]
