"""All nodes' trees at once: matched by name with the round's, and with leaves to put in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from .._base.errors import UsageError
from .._values import tensors, tree
from .._values.dither import HALF_FLOATS
from .fitting import HeldTensor


@contextmanager
def blaming(node: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise type(error)(f"node {node!r}: {error}") from None


class Tree:
    """Some values and their aux vars, with the leaves of both by name."""

    def __init__(self, values: Any, aux: Any, by_field: bool) -> None:
        self.by_field = by_field
        self._whole = {"": values, tree.AUX_PREFIX: aux}
        self._parts = {
            prefix: tree.flatten(whole, prefix, by_field=by_field)
            for prefix, whole in self._whole.items()
            if whole is not None
        }
        self.leaves = {n: leaf for leaves, _ in self._parts.values() for n, leaf in leaves.items()}
        self._replaced: dict[str, Any] = {}

    def replace(self, name: str, leaf: Any) -> None:
        if name in self.leaves:
            self.leaves[name] = self._replaced[name] = leaf

    @property
    def values(self) -> Any:
        return self._current("")

    @property
    def aux(self) -> Any:
        return self._current(tree.AUX_PREFIX)

    def _current(self, prefix: str) -> Any:
        if prefix not in self._parts or not self._replaced:
            return self._whole[prefix]
        leaves, outline = self._parts[prefix]
        return tree.rebuild(outline, lambda name: self._replaced.get(name, leaves[name]))


def held_tensor(
    name: str, like: Tree, updates: Mapping[str, Tree], weights: list[int]
) -> HeldTensor | None:
    """None if some node's tensor is not the round's: that node then says so itself."""
    wanted, arrays = tensors.describe(name, like.leaves[name]), []
    for node, update in updates.items():
        if name not in update.leaves:
            return None
        with blaming(node):
            leaf = update.leaves[name]
            info = tensors.describe(name, leaf)
            if type(leaf) is int and wanted.dtype == "float64":
                info = info._replace(dtype="float64")
            if (info.dtype, info.shape) != (wanted.dtype, wanted.shape):
                return None
            arrays.append(tensors.as_array(name, leaf, info))
    return HeldTensor(arrays, weights, wanted.dtype) if arrays else None


def widen_mixed_numbers(like: Tree, updates: list[Tree], base: Tree) -> None:
    """Give one dtype to a single number that the nodes hold in several, as 0 beside 0.5."""
    for name, first in list(like.leaves.items()):
        if _dtype_of_number(first) is None:
            continue
        dtypes = {_dtype_of_number(each.leaves.get(name)) for each in (like, *updates)}
        if len(dtypes) == 1 or None in dtypes:
            continue
        wide = "int64" if dtypes.isdisjoint(tensors.PRECISION) else "float64"
        library = tensors.describe(name, first).library
        for each in (like, *updates, base):
            leaf: Any = each.leaves.get(name)
            own = _dtype_of_number(leaf)
            if own is not None and (wide == "float64" or own not in tensors.PRECISION):
                number = leaf.item() if hasattr(leaf, "item") else leaf
                value = tensors.as_array(name, number, tensors.TensorInfo(wide, (), "python"))
                each.replace(name, tensors.restore(value, wide, library))


def _dtype_of_number(leaf: Any) -> str | None:
    """None for an array, and for what is no tensor at all: its node then says so itself."""
    try:
        info = tensors.describe("", leaf)
    except UsageError:
        return None
    return None if info.shape else info.dtype


def narrow_to_base(like: Tree, base: Tree) -> None:
    """Where the nodes send float32 against a 16-bit base, the round has the base's dtype."""
    for name in like.leaves.keys() & base.leaves.keys():
        own, old = (tensors.describe(name, each.leaves[name]) for each in (like, base))
        if own.dtype == "float32" and old.dtype in HALF_FLOATS and own.shape == old.shape:
            like.replace(name, base.leaves[name])


def untie_what_differs(like: Tree, others: list[Tree]) -> None:
    """A tied tensor travels once, which is right only if every node and the base agree on it."""
    firsts: dict[object, str] = {}
    for name, leaf in list(like.leaves.items()):
        place = tensors.storage_key(leaf)
        first = name if place is None else firsts.setdefault(place, name)
        if first != name and any(_differ(other.leaves, name, first) for other in others):
            like.replace(name, leaf.copy() if isinstance(leaf, np.ndarray) else leaf.clone())


def _differ(leaves: Mapping[str, Any], name: str, first: str) -> bool:
    if name not in leaves:
        return False
    if first not in leaves:
        return True
    place = tensors.storage_key(leaves[name])
    if place is not None and place == tensors.storage_key(leaves[first]):
        return False
    one, other = (
        tensors.as_array(each, leaves[each], tensors.describe(each, leaves[each]))
        for each in (name, first)
    )
    return one.tobytes() != other.tobytes()
