"""Safetensors files, mapped into memory and written one tensor at a time.

The library checks a file's header. It would copy the tensors to read or to write them.
"""

import json
import math
import mmap
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ..._base.errors import UsageError
from ..._native.vectors import STORAGE
from .checkpoint import DtypesAndShapes, ModelPacking, StoredModel, numpy_dtype

_DTYPES = {
    **{"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "BOOL": "bool"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64"},
}
_CODES = {name: code for code, name in _DTYPES.items()}
_LENGTH_BYTES = 8
_METADATA = "__metadata__"


def read(path: str) -> StoredModel:
    from safetensors import safe_open

    with safe_open(path, "np") as checked:
        metadata = checked.metadata() or {}
    with open(path, "rb") as file:
        header_size = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        header = json.loads(file.read(header_size))
        start = file.tell()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    tensors = {}
    for name in sorted(header.keys() - {_METADATA}):
        entry = header[name]
        code, shape, offset = entry["dtype"], entry["shape"], entry["data_offsets"][0]
        if code not in _DTYPES:
            raise UsageError(f"{name!r} in {path} has dtype {code}; convert it to bfloat16")
        dtype = numpy_dtype(_DTYPES[code])
        values = np.frombuffer(mapped, dtype, math.prod(shape), start + offset)
        tensors[name] = values.reshape(shape)
    return StoredModel(tensors, packing_from(metadata, tensors))


def packing_from(metadata: Mapping[str, str], stored: Collection[str]) -> ModelPacking:
    """`save_model` keeps one name of a tied tensor, and notes the others in the metadata."""
    ties = {
        name: first
        for name, first in sorted(metadata.items())
        if first in stored and name not in stored and name != "format"
    }
    others = {key: value for key, value in metadata.items() if key not in ties}
    if others.get("format") == "pt":  # as `Writer` has it anyway
        del others["format"]
    return ModelPacking(ties, metadata={"": others} if others else {})


class Writer:
    """Writes the header at once, and then takes the tensors in any order."""

    def __init__(
        self,
        file: BinaryIO,
        outline: DtypesAndShapes,
        ties: Mapping[str, str],
        metadata: Mapping[str, str],
    ) -> None:
        if _METADATA in outline:
            raise UsageError(f"safetensors cannot hold a tensor named {_METADATA}; write .npz")
        self.names = list(outline)
        self.metadata = dict(sorted({**metadata, **ties}.items()))  # so all parties write alike
        # transformers asks for a format.
        header: dict[str, Any] = {_METADATA: {"format": "pt", **self.metadata}}
        self._file, self._offsets, self.size = file, {}, 0
        # Widest first, so that every tensor is aligned.
        for name in sorted(outline, key=lambda name: -STORAGE[outline[name][0]].itemsize):
            dtype, shape = outline[name]
            self._offsets[name] = self.size
            self.size += STORAGE[dtype].itemsize * math.prod(shape)
            span = [self._offsets[name], self.size]
            header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._start = file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)

    def add(self, name: str, values: NDArray[Any]) -> None:
        self._file.seek(self._start + self._offsets[name])
        self._file.write(values.reshape(-1).view(np.uint8).data)
