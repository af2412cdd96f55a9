"""One level of a tree: which objects hold others, which are constants, and how each is remade.

An outline is JSON data, so that a collector can save it. While it stays in one process it also
remembers the caller's own classes and constants. Read from a file, it names none: a named tuple
is then a new one with the same fields, and a dataclass is a `SimpleNamespace`.
"""

import argparse
import copy
import dataclasses
import enum
import inspect
import json
import sys
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import UsageError
from . import tensors as _tensors

Items = list[tuple[Any, Any]]
Maker = Callable[[Items], Any]


class Container(NamedTuple):
    kind: str
    items: Items
    detail: Any = None
    """What else the outline must hold to remake it, as JSON data."""
    maker: Maker | None = None
    """Remakes it as the caller's own class."""


def is_named_tuple(branch: Any) -> bool:
    return isinstance(branch, tuple) and hasattr(branch, "_fields") and hasattr(branch, "_make")


def open_up(branch: Any) -> Container | None:
    """Return what `branch` holds, or None if it is a leaf."""
    if isinstance(branch, Mapping):
        return _mapping(branch)
    if is_named_tuple(branch):
        names = [type(branch).__name__, *branch._fields]
        maker = partial(_from_values, type(branch)._make)
        return Container("named-tuple", list(enumerate(branch)), names, maker)
    if isinstance(branch, list | tuple):
        return Container("list" if isinstance(branch, list) else "tuple", list(enumerate(branch)))
    if isinstance(branch, deque):
        maker = partial(_from_values, partial(deque, maxlen=branch.maxlen))
        return Container("list", list(enumerate(branch)), None, maker)
    if isinstance(branch, int | float | type) or _tensors.is_array(branch):
        return None
    if dataclasses.is_dataclass(branch) or isinstance(branch, SimpleNamespace | argparse.Namespace):
        fields = dataclasses.fields(branch) if dataclasses.is_dataclass(branch) else ()
        held = {f.name: getattr(branch, f.name) for f in fields if hasattr(branch, f.name)}
        held |= getattr(branch, "__dict__", {})
        return Container("record", list(held.items()), None, partial(_record, type(branch)))
    return _jax_node(branch)


def _mapping(branch: Mapping[Any, Any]) -> Container:
    items = [(_key(key), child) for key, child in branch.items()]
    if isinstance(branch, defaultdict):
        return Container("dict", items, None, partial(defaultdict, branch.default_factory))
    if not isinstance(branch, OrderedDict):
        return Container("dict", items)
    # PyTorch keeps its layers' versions here. Without them it loads a state dict as an old one.
    metadata = getattr(branch, "_metadata", None)
    detail = json.loads(json.dumps(metadata, default=str, skipkeys=True))
    return Container("ordered-dict", items, detail)


def _key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    if not isinstance(key, str | int | np.integer):
        raise UsageError(
            "the keys of a mapping of values must be text, integers or tuples of them, not "
            f"{type(key).__name__}"
        )
    return int(key) if isinstance(key, np.integer) else key


def _jax_node(branch: Any) -> Container | None:
    """A class that was registered with JAX as a node of its trees."""
    jax = sys.modules.get("jax")
    if jax is None or branch is None or jax.tree_util.all_leaves([branch]):
        return None
    children, form = jax.tree_util.tree_flatten_with_path(branch, lambda child: child is not branch)
    items = [
        (str(getattr(key, "name", getattr(key, "key", index))), child)
        for index, ((key,), child) in enumerate(children)
    ]
    return Container("dict", items, None, partial(_from_values, form.unflatten))


def is_constant(leaf: Any) -> bool:
    """Whether it surely holds nothing to average. An unknown object may, so it is no constant."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "SUT"
    torch = sys.modules.get("torch")
    return (
        leaf is None
        or isinstance(leaf, str | bytes | enum.Enum | PurePath | np.dtype | type)
        or inspect.isroutine(leaf)
        or (torch is not None and isinstance(leaf, torch.dtype | torch.device))
    )


def keep_constant(leaf: Any) -> Container:
    maker = partial(_same, leaf)
    if isinstance(leaf, bytes):
        return Container("bytes", [], leaf.hex(), maker)
    if isinstance(leaf, np.ndarray):
        return Container("constant", [], leaf.astype(object).astype(str).tolist(), maker)
    label = getattr(leaf, "__qualname__", leaf)  # a function's text would hold its address
    return Container("constant", [], None if leaf is None else str(label), maker)


def make(kind: str, items: Items, detail: Any) -> Any:
    """Remake a container or a constant from an outline's data alone, which may be a file's."""
    values = [value for _, value in items]
    match kind:
        case "dict":
            return {_as_key(key): value for key, value in items}
        case "ordered-dict":
            state = OrderedDict((_as_key(key), value) for key, value in items)
            if detail is not None:
                vars(state)["_metadata"] = OrderedDict(copy.deepcopy(detail))
            return state
        case "list":
            return values
        case "tuple":
            return tuple(values)
        case "named-tuple":
            return _named_tuple(tuple(detail), values)
        case "record":
            return SimpleNamespace(**dict(items))
        case "constant":
            return detail
        case "bytes":
            return bytes.fromhex(detail)
    raise ValueError(f"no container is called {kind!r}")


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def _named_tuple(names: tuple[str, ...], values: list[Any]) -> Any:
    return _named_tuple_class(names)._make(values)


@lru_cache(maxsize=256)
def _named_tuple_class(names: tuple[str, ...]) -> Any:
    name = names[0] if str.isidentifier(names[0]) else "Values"
    made: Any = namedtuple(name, names[1:], rename=True)  # type: ignore[misc]

    def reduce(self: Any) -> Any:  # no module holds the class, so pickle could not find it
        return _named_tuple, (names, list(self))

    return type(name, (made,), {"__slots__": (), "__reduce__": reduce})


def _from_values(maker: Callable[[list[Any]], Any], items: Items) -> Any:
    return maker([value for _, value in items])


def _record(kind: Any, items: Items) -> Any:
    record = kind.__new__(kind)  # as `copy` does: a constructor might change the values
    for name, value in items:
        object.__setattr__(record, name, value)
    return record


def _same(constant: Any, _: Items) -> Any:
    return constant
