"""Node functions: what a strategy runs on each node. Only a function's name ever travels."""

import inspect
from collections.abc import Callable, Iterable

import torch

from .._base.errors import PeerError, UsageError
from ..training import NodeUpdate
from ..training._api import NodeFunction as NodeFunction

BUILT_IN: dict[str, NodeFunction] = {}


def built_in(name: str) -> Callable[[NodeFunction], NodeFunction]:
    """Give every site this function. The part of `name` before its slash is the strategy's."""
    return lambda function: BUILT_IN.setdefault(name, function)


def name_of(function: object) -> str | None:
    """The name by which a site knows the function. A closure, whose variables stay, has none."""
    for name, known in BUILT_IN.items():
        if function is known:
            return name
    defined = inspect.unwrap(function) if inspect.isfunction(function) else None
    if not inspect.isfunction(defined) or defined.__closure__:
        return None
    return defined.__name__ if defined.__name__.isidentifier() else None


def functions_by_name(functions: Iterable[NodeFunction]) -> dict[str, NodeFunction]:
    """A site's functions: the built-in ones and these."""
    named = dict(BUILT_IN)
    for function in functions if isinstance(functions, Iterable) else [functions]:
        if (name := name_of(function)) is None:
            raise UsageError("functions must list functions defined with def, at a module's top")
        if named.setdefault(name, function) is not function:
            raise UsageError(f"two functions are named {name!r}; requests cannot tell them apart")
    return named


def change(update: NodeUpdate, name: str) -> torch.Tensor:
    """A tensor's change in float64. It is 0 where nothing moved, as in a mask of infinities."""
    own, previous = update.parameters[name].double(), update.previous[name].double()
    return torch.where(own == previous, 0.0, own - previous)


def number(update: NodeUpdate, name: str) -> float:
    """One received number. A whole tensor in its place would let a server probe single values."""
    if (received := update.received[name]).numel() != 1:
        raise PeerError(f"this sum takes one number for {name!r}, and was sent a whole tensor")
    return float(received)
