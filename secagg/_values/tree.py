"""Nested mappings and lists of tensors: their leaves by name, and their outline as JSON data."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._base.checks import text
from .._base.errors import UsageError
from .._base.limits import MAX_NESTING, MAX_TENSOR_NAME_BYTES, MAX_TENSORS
from .._codec import wire
from . import tensors as _tensors

AUX_PREFIX = "aux/"

# [container, [[key, outline], ...]], or ["leaf", name].
Outline = list[Any]
_MAPPINGS: dict[str, type[dict[Any, Any]]] = {"dict": dict, "ordered-dict": OrderedDict}
_SEQUENCES: dict[str, Callable[[Any], Any]] = {"list": list, "tuple": tuple}


def flatten(values: Any, prefix: str = "") -> tuple[dict[str, Any], Outline]:
    """Return the leaves by name, and the outline that `rebuild` takes."""
    leaves: dict[str, Any] = {}
    return leaves, _visit(values, (), prefix, leaves)


def _visit(branch: Any, path: tuple[str, ...], prefix: str, leaves: dict[str, Any]) -> Outline:
    if len(path) > MAX_NESTING:
        raise UsageError(f"the values are nested more than {MAX_NESTING} deep; flatten them")
    if isinstance(branch, Mapping):
        container = "ordered-dict" if isinstance(branch, OrderedDict) else "dict"
        items = list(branch.items())
    elif isinstance(branch, list | tuple):
        container = "list" if isinstance(branch, list) else "tuple"
        items = list(enumerate(branch))
    else:
        name = prefix + ("/".join(path) if path else "values")
        if name in leaves:
            raise UsageError(f"two tensors are both named {name!r}; rename one")
        if len(leaves) == MAX_TENSORS:
            raise UsageError(f"a round holds at most {MAX_TENSORS:,} tensors; join small ones")
        leaves[text("a tensor's name", name, MAX_TENSOR_NAME_BYTES, in_bytes=True)] = branch
        return ["leaf", name]
    if not all(isinstance(key, str | int) for key, _ in items):
        raise UsageError("the keys of a mapping of values must be text or integers")
    children = [[key, _visit(child, (*path, str(key)), prefix, leaves)] for key, child in items]
    return [container, children]


def rebuild(outline: Outline, leaf: Callable[[str], Any]) -> Any:
    container, content = outline
    if container in _MAPPINGS:
        return _MAPPINGS[container]((key, rebuild(child, leaf)) for key, child in content)
    if container in _SEQUENCES:
        return _SEQUENCES[container](rebuild(child, leaf) for _, child in content)
    return leaf(content)


def model_digest(model: Any) -> bytes:
    """Hash names, dtypes, shapes and values, whatever the key order and the array library."""
    state = hashlib.sha256(b"secagg model")
    for name, leaf in sorted(flatten(model)[0].items()):
        if isinstance(leaf, bytes | bytearray | memoryview):
            leaf = np.frombuffer(wire.as_bytes(leaf), np.uint8)
        info = _tensors.describe(name, leaf)
        shape = b"".join(wire.uint(size, 8) for size in info.shape)
        state.update(wire.text(name) + wire.text(info.dtype) + wire.blob(shape))
        state.update(_tensors.as_array(name, leaf, info).ravel().data)
    return state.digest()
