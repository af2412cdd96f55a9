"""The error for an optional library that is not installed."""

from importlib.util import find_spec

from .errors import UsageError


class MissingExtraError(UsageError, ImportError):
    """An optional part of secagg was used without the libraries that it needs."""


def require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f'this needs {", ".join(missing)}: run pip install ".[{extra}]" in a clone of secagg'
        )
