"""Secure aggregation for Flower's Message API: a mod for the sites, a strategy for the server."""

from importlib.util import find_spec

from ..._base.errors import UsageError

if find_spec("flwr") is None:
    raise UsageError('Flower is not installed; in a clone of secagg, run: pip install ".[flower]"')

from ._mod import SecaggMod
from ._strategy import SecaggStrategy

__all__ = ["SecaggMod", "SecaggStrategy"]
