"""Secure aggregation for federated learning: the aggregator learns the weighted mean, no more."""

from . import jl
from ._aggregator import Aggregator
from ._collector import Collector
from ._encoding import TensorEncoding
from ._errors import DropoutError, PeerError, RangeError, SecaggError, StorageError, UsageError
from ._identity import Identity, PublicIdentity
from ._node import Node
from ._result import Result
from ._round import SecaggRound
from ._session import Session
from ._simulate import simulate
from ._sparse import SparseGraph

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
    "jl",
    "simulate",
]
