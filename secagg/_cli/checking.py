"""Checking a patch from files that are too large to hold, and that others may write to meanwhile.

What is written must come from the very bytes that were checked. So the patch is copied to a file
that no other program can open, and each tensor of the base is copied and hashed again just before
it is used.
"""

import mmap
import shutil
from pathlib import Path
from typing import Any

from blake3 import blake3
from numpy.typing import NDArray

from .._base.errors import StorageError
from .._base.system import system
from .._native.base import Buffer
from .._values.base import Base, Snapshot, bytes_of


def private_copy(path: str, folder: Path) -> Buffer:
    """The file's bytes, mapped from a copy in `folder` that goes when they are no longer used."""
    try:
        with open(path, "rb") as file, system.temporary_file(folder) as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            if copy.tell() == 0:  # which cannot be mapped
                return b""
            return memoryview(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        if error.filename == path:
            raise StorageError(f"cannot read {path}: {error.strerror}") from error
        raise StorageError(f"cannot copy {path} to {folder}: {error.strerror}") from error


class SteadyBase(Snapshot):
    """A base that is mapped from `path`, and gives out only the values that its digest names."""

    def __init__(self, mapped: Base, path: str) -> None:
        arrays = {name: mapped.array(name) for name in mapped.infos}
        super().__init__(mapped.infos, arrays, mapped.known_digests())
        self._path = path
        self._last: dict[str, NDArray[Any]] = {}  # as decoding asks for a tensor several times

    def array(self, name: str) -> NDArray[Any]:
        if name not in self._last:
            self._last.clear()
            copy = super().array(name).copy()
            if blake3(bytes_of(copy).data).digest() != self.tensor_digest(name):
                raise StorageError(
                    f"{self._path} has changed while it was being read; put the round's base back, "
                    "and run the command again"
                )
            self._last[name] = copy
        return self._last[name]
