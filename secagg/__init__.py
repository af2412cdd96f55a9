"""Secure aggregation for federated learning: the aggregator learns the weighted mean, no more."""

from . import jl
from ._aggregator.aggregator import Aggregator
from ._aggregator.collector import Collector
from ._aggregator.driver import drive
from ._aggregator.handshake import Handshake
from ._base.errors import DropoutError, PeerError, RangeError, SecaggError, StorageError, UsageError
from ._link.remote import RemoteSites
from ._native.base import library_version as _library_version
from ._node.accounting import noise_multiplier
from ._node.ledger import Budget
from ._node.log import Release
from ._node.node import Node
from ._node.round import SecaggRound
from ._node.rules import Rules
from ._parties.server import Server
from ._parties.site import Site
from ._protocol.identity import Identity, PublicIdentity
from ._protocol.session import Session, Terms
from ._protocol.sparse import SparseGraph
from ._simulate import simulate
from ._study.result import StudyResult
from ._study.site import PinnedSite
from ._study.study import Study
from ._values.encoding import TensorEncoding
from ._values.noise import Noise
from ._values.patch import apply_patch
from ._values.patch_making import make_patch
from ._values.result import Result

__version__ = _library_version()

__all__ = [
    "Aggregator",
    "Budget",
    "Collector",
    "DropoutError",
    "Handshake",
    "Identity",
    "Node",
    "Noise",
    "PeerError",
    "PinnedSite",
    "PublicIdentity",
    "RangeError",
    "Release",
    "RemoteSites",
    "Result",
    "Rules",
    "SecaggError",
    "SecaggRound",
    "Server",
    "Session",
    "Site",
    "SparseGraph",
    "StorageError",
    "Study",
    "StudyResult",
    "TensorEncoding",
    "Terms",
    "UsageError",
    "apply_patch",
    "drive",
    "jl",
    "make_patch",
    "noise_multiplier",
    "simulate",
]
