"""A server's `terms=` argument, which stands for the roster and every option of a session."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from .._base.errors import UsageError
from .._base.files import PathLike
from .._protocol.agreement import MIN_NODES
from .._protocol.session import Terms

_DEFAULTS = {name: each.default for name, each in inspect.signature(Terms).parameters.items()}
_DEFAULTS["min_nodes"] = MIN_NODES


def as_terms(terms: PathLike | Terms) -> Terms:
    return terms if isinstance(terms, Terms) else Terms.load(terms)


def check_one_source(terms: object, roster: object, options: Mapping[str, Any]) -> None:
    """Refuse a roster, or an option of `Terms` away from its default, beside `terms`."""
    if isinstance(roster, str | os.PathLike):
        raise UsageError("roster must list the sites' public key files")
    if terms is None:
        return
    given = [name for name, value in options.items() if value != _DEFAULTS[name]]
    if roster is not None:
        given.append("roster")
    if given:
        raise UsageError(f"the terms file sets {given[0]} already; leave {given[0]}= out")
