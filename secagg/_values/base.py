"""The model that a round's changes are measured from."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from .._base.checks import quoted
from .._base.errors import UsageError
from .._codec import wire
from .._native import hashing
from . import tensors, tree
from .layout import Declared
from .tensors import TensorInfo

_PAGE_BYTES = 4096


class Base:
    """The caller's tensors, borrowed and not copied. Without any, every base value is zero.

    Attributes:
        infos: each tensor's dtype, shape and library, in the model's order.
        first_names: for each tensor, the first name under which its memory appears. Tied tensors
            are fetched, hashed and checksummed only once.
    """

    def __init__(self, model: Any) -> None:
        self.is_given = model is not None
        self.infos, self.first_names, self._arrays = _read(model)
        self._tensor_digests: dict[str, bytes] = {}
        self._first_checksums = self._for_each_name(checksum)

    @classmethod
    def of(cls, model: Any) -> "Base":
        """A `Base` stays as it is, so that it is not hashed again."""
        return model if isinstance(model, Base) else cls(model)

    def __contains__(self, name: str) -> bool:
        return name in self.infos

    def get(self, name: str) -> NDArray[Any] | None:
        return self.array(name) if name in self else None

    def array(self, name: str) -> NDArray[Any]:
        """A tensor's values, in their `STORAGE` dtype."""
        return self._arrays[self.first_names[name]]

    @cached_property
    def digest(self) -> bytes:
        """What names the model in format 3, whatever its key order and library; or empty."""
        if not self.is_given:
            return b""
        state = blake3(b"secagg base")
        for name, info in sorted(self.infos.items()):
            state.update(tree.digest_heading(name, info) + self.tensor_digest(name))
        return state.digest()

    def digest_in(self, version: int) -> bytes:
        """What a request of that format binds."""
        return self.digest if version >= 3 or not self.is_given else self._digest_in_format_2

    def tensor_digest(self, name: str) -> bytes:
        first = self.first_names[name]
        if first not in self._tensor_digests:
            self._tensor_digests[first] = blake3(bytes_of(self._arrays[first]).data).digest()
        return self._tensor_digests[first]

    def known_digests(self) -> dict[str, bytes]:
        """Those of `tensor_digest` that have been worked out so far."""
        return dict(self._tensor_digests)

    def checksums(self) -> dict[str, bytes]:
        return self._first_checksums

    def same(self, first: str, second: str) -> bool:
        """Whether two tensors have the same bits. Two that the base lacks are both zero."""
        one, other = self.get(first), self.get(second)
        if one is None or other is None or one is other:
            return one is other
        return np.array_equal(bytes_of(one), bytes_of(other))

    def mismatch(self, declared: Mapping[str, Declared]) -> str | None:
        """The first way in which this cannot be the base of those tensors."""
        for name, info in self.infos.items():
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
        now = self._for_each_name(checksum)
        if changed := [name for name, first in self._first_checksums.items() if now[name] != first]:
            raise UsageError(
                f"the base has changed since {since}, in {quoted(changed, 3)}; pass as base= a "
                "copy that training does not touch, such as copy.deepcopy(model.state_dict())"
            )

    @cached_property
    def _digest_in_format_2(self) -> bytes:
        digests = self._for_each_name(lambda array: wire.sha256(_chunk_digests(array)))
        entries = (
            tree.digest_heading(name, info) + digests[name]
            for name, info in sorted(self.infos.items())
        )
        return wire.sha256(b"secagg base", *entries)

    def _for_each_name(self, summarize: Callable[[NDArray[Any]], bytes]) -> dict[str, bytes]:
        distinct = {name: summarize(array) for name, array in self._arrays.items()}
        return {name: distinct[first] for name, first in self.first_names.items()}


class Snapshot(Base):
    """A model in memory that nobody writes to, so that its digests hold for good.

    Args:
        arrays: contiguous, and shaped as `infos` says. Tied tensors are the same object.
        digests: those of its tensors that are known already.
    """

    def __init__(
        self,
        infos: Mapping[str, TensorInfo],
        arrays: Mapping[str, NDArray[Any]],
        digests: Mapping[str, bytes] | None = None,
    ) -> None:
        first_by_id: dict[int, str] = {}
        self.is_given, self.infos = True, dict(infos)
        self.first_names = {name: first_by_id.setdefault(id(arrays[name]), name) for name in infos}
        self._arrays = {name: arrays[name] for name in first_by_id.values()}
        self._tensor_digests = dict(digests or {})

    @classmethod
    def copy_of(cls, model: Any) -> "Snapshot":
        infos, first_names, arrays = _read(model)
        copies = {name: array.copy() for name, array in arrays.items()}
        return cls(infos, {name: copies[first] for name, first in first_names.items()})

    def leaves(self, *, copy: bool, library: str | None = None) -> dict[str, Any]:
        """The tensors by name, in `library` or else each in its own. Tied ones share memory."""
        own = {}
        for name, array in self._arrays.items():
            info = self.infos[name]
            values = array.copy() if copy else array
            own[name] = tensors.restore(values, info.dtype, library or info.library)
        return {name: own[first] for name, first in self.first_names.items()}

    def base_for(self, model: Any) -> "Snapshot":
        """For views of this snapshot, which are not hashed again, and tensors of nobody else's."""
        infos, first_names, arrays = _read(model)
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        own = {_place(array): name for name, array in self._arrays.items()}
        digests = {
            name: self.tensor_digest(own[_place(array)])
            for name, array in arrays.items()
            if _place(array) in own
        }
        return Snapshot(
            infos, {name: arrays[first] for name, first in first_names.items()}, digests
        )

    def checksums(self) -> dict[str, bytes]:
        return self._for_each_name(checksum)

    def check_unchanged(self, since: str) -> None:
        """It cannot have changed."""


def checksum(array: NDArray[Any]) -> bytes:
    """It has only to catch an accident, so it runs at the speed of memory: sums of 4 kB pages."""
    data = bytes_of(array)
    whole = data.size - data.size % _PAGE_BYTES
    sums = data[:whole].view(np.uint64).reshape(-1, _PAGE_BYTES // 8).sum(axis=1)
    return wire.sha256(sums.tobytes(), data[whole:].data)


def bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.ravel().view(np.uint8)


def _read(model: Any) -> tuple[dict[str, TensorInfo], dict[str, str], dict[str, NDArray[Any]]]:
    """Each tensor's description and first name, and the values under each first name."""
    leaves = {} if model is None else tree.flatten(model, by_field=True)[0]
    infos = {name: tensors.describe(name, leaf) for name, leaf in leaves.items()}
    first_names = tensors.first_names(leaves)
    arrays = {
        name: tensors.as_array(name, leaves[name], infos[name])
        for name, first in first_names.items()
        if name == first
    }
    return infos, first_names, arrays


def _chunk_digests(array: NDArray[Any]) -> bytes:
    return hashing.chunk_digests([bytes_of(array).data])


def _place(array: NDArray[Any]) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes
