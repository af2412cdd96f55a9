"""The model that a round's changes are measured from."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.checks import quoted
from .._base.errors import UsageError
from .._codec import wire
from .._native import hashing
from . import tensors, tree
from .layout import Declared

_PAGE_BYTES = 4096


class Base:
    """The caller's tensors, borrowed and not copied. Without any, every base value is zero.

    Attributes:
        digest: what a request binds, whatever the key order and the array library; or empty.
    """

    def __init__(self, model: Any) -> None:
        leaves = {} if model is None else tree.flatten(model, by_field=True)[0]
        self._infos = {name: tensors.describe(name, leaf) for name, leaf in leaves.items()}
        # Tied tensors share their memory, so it is fetched, hashed and checksummed only once.
        self._first_names = tensors.first_names(leaves)
        self._arrays = {
            name: tensors.as_array(name, leaves[name], self._infos[name])
            for name, first in self._first_names.items()
            if name == first
        }
        self._digests = self._for_each_name(_digest)
        entries = (
            tree.digest_heading(name, info) + self._digests[name]
            for name, info in sorted(self._infos.items())
        )
        self.digest = b"" if model is None else wire.sha256(b"secagg base", *entries)
        self._first_checksums = self._for_each_name(_checksum)

    def __contains__(self, name: str) -> bool:
        return name in self._infos

    def get(self, name: str) -> NDArray[Any] | None:
        return self._arrays[self._first_names[name]] if name in self else None

    def same(self, first: str, second: str) -> bool:
        return self._digests.get(first) == self._digests.get(second)

    def mismatch(self, declared: Mapping[str, Declared]) -> str | None:
        """The first way in which this cannot be the base of those tensors."""
        for name, info in self._infos.items():
            if name not in declared:
                return f"the base has {name!r}, which the round lacks"
            tensor = declared[name]
            if (info.dtype, info.shape) != (tensor.dtype, tensor.shape):
                return (
                    f"the base's {name!r} is {info.dtype} of shape {info.shape}, but the round's "
                    f"is {tensor.dtype} of shape {tensor.shape}"
                )
        for name, tensor in declared.items():
            if tensor.tied_to is not None and not self.same(name, tensor.tied_to):
                return f"the round ties {name!r} to {tensor.tied_to!r}, but they differ in the base"
        return None

    def check_unchanged(self, since: str) -> None:
        """A model that is trained in place takes its base along, and its change would be zero."""
        now = self._for_each_name(_checksum)
        if changed := [name for name, first in self._first_checksums.items() if now[name] != first]:
            raise UsageError(
                f"the base has changed since {since}, in {quoted(changed, 3)}; pass as base= a "
                "copy that training does not touch, such as copy.deepcopy(model.state_dict())"
            )

    def _for_each_name(self, summarize: Callable[[NDArray[np.uint8]], bytes]) -> dict[str, bytes]:
        distinct = {name: summarize(_bytes_of(array)) for name, array in self._arrays.items()}
        return {name: distinct[first] for name, first in self._first_names.items()}


def _digest(data: NDArray[np.uint8]) -> bytes:
    return wire.sha256(hashing.chunk_digests([data.data]))


def _checksum(data: NDArray[np.uint8]) -> bytes:
    """It has only to catch an accident, so it runs at the speed of memory: sums of 4 kB pages."""
    whole = data.size - data.size % _PAGE_BYTES
    sums = data[:whole].view(np.uint64).reshape(-1, _PAGE_BYTES // 8).sum(axis=1)
    return wire.sha256(sums.tobytes(), data[whole:].data)


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8)
