"""NumPy's .npz files, without pickle. A tensor is unpacked only when its values are asked for."""

import math
import zipfile
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..._base.errors import StorageError, UsageError
from .checkpoint import Contents, ModelPacking, StoredModel, check_memory


class _LazyArray:
    """An array in the archive, known by its header alone."""

    def __init__(self, path: str, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
        self._path, self._archive, self._entry = path, archive, entry
        self._values: NDArray[Any] | None = None
        self.name = entry.filename.removesuffix(".npy")
        npy = np.lib.format
        with archive.open(entry) as file:
            is_array = file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX
            if is_array:
                old = file.read(2) == b"\1\0"
                read_header = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                self.shape, _, stored = read_header(file)
            if not is_array or stored.kind not in "biuf":
                raise UsageError(
                    f"{self.name!r} in {path} is not an array of real numbers; remove it or, if it "
                    "is bfloat16, which .npz cannot hold, use safetensors"
                )
            size = math.prod(self.shape) * stored.itemsize
            if min(self.shape, default=0) < 0 or file.tell() + size != entry.file_size:
                raise StorageError(f"{path} is damaged: {self.name!r} does not have its own size")
        self.dtype = stored.newbyteorder("=")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self._values is None:
            try:
                with self._archive.open(self._entry) as file:
                    values = np.lib.format.read_array(file, allow_pickle=False)
            except MemoryError:
                raise
            except Exception as error:  # zipfile, each of its codecs and NumPy have their own
                raise StorageError(f"cannot read {self._path}: {error}") from error
            self._values = values.astype(self.dtype, copy=False)
        return self._values


def read(path: str, *, values: bool) -> StoredModel:
    archive = zipfile.ZipFile(path)  # open for as long as its members live
    names = archive.namelist()
    if names and not any(name.endswith(".npy") for name in names):  # torch.export's or Keras's
        raise UsageError(f"{path} is a zip file, but not a safetensors, .npz or .pt checkpoint")
    if values:
        check_memory(path, sum(entry.file_size for entry in archive.infolist()))
    members = [
        _LazyArray(path, archive, entry) for entry in archive.infolist() if not entry.is_dir()
    ]
    tensors = {member.name: member for member in members}
    if len(tensors) < len(members):
        raise StorageError(f"{path} holds two arrays of one name; save it again")
    return StoredModel(tensors, ModelPacking())


def write(file: BinaryIO, contents: Contents) -> None:
    for name, (dtype, _) in contents.outline.items():
        if dtype == "bfloat16":
            raise UsageError(f".npz cannot hold {name!r}, a bfloat16; write .safetensors")
        if f"{name}.npy" in contents.outline:  # np.load would give one's values for the other
            raise UsageError(f".npz confuses {name!r} with '{name}.npy'; write .safetensors")
    # Not np.savez, which would take a tensor named "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:

        def add(name: str, values: NDArray[Any]) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)

        contents.feed(add)
