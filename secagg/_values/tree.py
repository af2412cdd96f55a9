"""Nested containers of tensors: their leaves by name, and their outline as JSON data."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._base.checks import quoted, text
from .._base.errors import UsageError
from .._base.limits import MAX_NESTING, MAX_TENSOR_NAME_BYTES, MAX_TENSORS
from .._base.openssl import new_sha256
from .._codec import wire
from . import containers
from . import tensors as _tensors

AUX_PREFIX = "aux/"

# ["leaf", name], or [kind, [[key, outline], ...]], to which some kinds add a detail.
Outline = list[Any]


class _LiveOutline(list[Any]):
    """An outline that also knows the caller's own class or constant. JSON sees only the list."""

    maker: containers.Maker | None = None


def flatten(
    values: Any, prefix: str = "", *, by_field: bool = False
) -> tuple[dict[str, Any], Outline]:
    """Return the leaves by name, and the outline that `rebuild` takes.

    Constants, such as None and text, are no leaves: they stay in the outline. A named tuple's
    leaves are named by position, as in requests of version 1, unless `by_field` is set.
    """
    walk = _Walk(prefix, by_field)
    return walk.leaves, walk.visit(values, ())


class _Walk:
    def __init__(self, prefix: str, by_field: bool, *, bytes_are_leaves: bool = False) -> None:
        self.prefix, self.by_field, self.bytes_are_leaves = prefix, by_field, bytes_are_leaves
        self.leaves: dict[str, Any] = {}
        self.constants: dict[str, containers.Container] = {}

    def visit(self, branch: Any, path: tuple[str, ...]) -> Outline:
        if len(path) > MAX_NESTING:
            raise UsageError(f"the values are nested more than {MAX_NESTING} deep; flatten them")
        name = self.prefix + ("/".join(path) if path else "values")
        if self.bytes_are_leaves and isinstance(branch, bytes):
            return self._leaf(name, branch)
        if path and containers.is_constant(branch):
            opened = self.constants[name] = containers.keep_constant(branch)
        elif container := containers.open_up(branch):
            opened = container
        else:
            return self._leaf(name, branch)
        items = opened.items
        if self.by_field and containers.is_named_tuple(branch):
            items = list(zip(branch._fields, branch, strict=True))
        children = [[key, self.visit(child, (*path, _label(key)))] for key, child in items]
        outline: Outline = [opened.kind, children]
        if opened.detail is not None:
            outline.append(opened.detail)
        if opened.maker is None:
            return outline
        live = _LiveOutline(outline)
        live.maker = opened.maker
        return live

    def _leaf(self, name: str, leaf: Any) -> Outline:
        if name in self.leaves:
            raise UsageError(f"two tensors are both named {name!r}; rename one")
        if len(self.leaves) == MAX_TENSORS:
            raise UsageError(f"a round holds at most {MAX_TENSORS:,} tensors; join small ones")
        self.leaves[text("a tensor's name", name, MAX_TENSOR_NAME_BYTES, in_bytes=True)] = leaf
        return ["leaf", name]


def _label(key: Any) -> str:
    return "/".join(map(_label, key)) if isinstance(key, tuple) else str(key)


def rebuild(outline: Outline, leaf: Callable[[str], Any]) -> Any:
    """The inverse of `flatten`. A damaged outline raises ValueError, TypeError or LookupError."""
    kind, content, *detail = outline
    if kind == "leaf":
        return leaf(content)
    items = [(key, rebuild(child, leaf)) for key, child in content]
    if isinstance(outline, _LiveOutline) and outline.maker:
        return outline.maker(items)
    return containers.make(kind, items, detail[0] if detail else None)


def aligned(values: Any, like: Any, depth: int = 0) -> Any:
    """Return `values` with what has names but travels by position put in the order of `like`.

    Those are the fields of a named tuple, and the labels of a pandas table.
    """
    if hasattr(values, "reindex_like") and hasattr(like, "axes") and type(values) is type(like):
        return _in_label_order(values, like)
    ours, theirs = containers.open_up(values), containers.open_up(like)
    if ours is None or theirs is None or depth > MAX_NESTING:
        return values
    items = ours.items
    by_field = containers.is_named_tuple(values)
    named = values._asdict() if by_field else dict(items)
    if containers.is_named_tuple(like) and not by_field and [*named] == [*range(len(like))]:
        named = dict(zip(like._fields, named.values(), strict=True))
    if containers.is_named_tuple(like) and (by_field or named.keys() == set(like._fields)):
        if named.keys() != set(like._fields):
            raise UsageError(
                f"a named tuple has the fields {quoted(named)}, where the round has "
                f"{quoted(like._fields)}; give them the same names"
            )
        fields = zip(like._fields, like, strict=True)
        return like._make(aligned(named[field], model, depth + 1) for field, model in fields)
    if by_field and named.keys() == dict(theirs.items).keys():
        items = list(named.items())
    models: Mapping[Any, Any] = dict(theirs.items)
    return {key: aligned(child, models.get(key), depth + 1) for key, child in items}


def _in_label_order(table: Any, like: Any) -> Any:
    for ours, theirs in zip(table.axes, like.axes, strict=True):
        if not ours.equals(theirs) and not (ours.is_unique and set(ours) == set(theirs)):
            raise UsageError("a table's labels differ from the round's; give it the same ones")
    return table.reindex_like(like)


def digest_heading(name: str, info: _tensors.TensorInfo) -> bytes:
    """What precedes a tensor's values in a digest: its name, dtype and shape."""
    shape = b"".join(wire.uint(size, 8) for size in info.shape)
    return wire.text(name) + wire.text(info.dtype) + wire.blob(shape)


def model_digest(model: Any) -> bytes:
    """Hash names, dtypes, shapes and values, whatever the key order and the array library."""
    walk = _Walk("", by_field=False, bytes_are_leaves=True)
    walk.visit(model, ())
    state = new_sha256(b"secagg model")
    for name, leaf in sorted((walk.constants | walk.leaves).items()):
        if isinstance(leaf, containers.Container):
            state.update(wire.text(name) + wire.text("") + wire.text(json.dumps(leaf.detail)))
            continue
        if isinstance(leaf, bytes | bytearray | memoryview):
            leaf = np.frombuffer(wire.as_bytes(leaf), np.uint8)
        info = _tensors.describe(name, leaf)
        state.update(digest_heading(name, info))
        state.update(_tensors.as_array(name, leaf, info).ravel().data)
    return state.digest()
