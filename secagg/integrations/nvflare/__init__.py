"""Secure aggregation for NVFlare: a recipe, and its parts for jobs put together by hand."""

from importlib.util import find_spec

from ..._base.errors import UsageError

if find_spec("nvflare") is None:
    raise UsageError(
        'NVFlare is not installed; in a clone of secagg, run: pip install ".[nvflare]"'
    )

from ._controller import SecaggController
from ._recipe import SecaggRecipe
from ._site_parts import SecaggExecutor, SecaggInputFilter, SecaggOutputFilter

__all__ = [
    "SecaggController",
    "SecaggExecutor",
    "SecaggInputFilter",
    "SecaggOutputFilter",
    "SecaggRecipe",
]

# Job files and sites' allow lists name a class by its module, so that must be the public one.
for _name in __all__:
    globals()[_name].__module__ = __name__
