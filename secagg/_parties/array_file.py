"""A site's short-lived files of tensors: the model that it holds, and an update that it keeps.

They are written every round, so they are built for speed. Nothing is copied or hashed on the way,
and nothing waits for the disk. A crash may therefore leave one torn, which a fast checksum shows.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._base.errors import StorageError
from .._base.files import new_stream, patiently, reserve
from .._base.system import system
from .._codec import wire
from .._codec.container import decoding
from .._codec.kinds import Kind
from .._native.vectors import STORAGE
from .._values.base import Base, Snapshot, bytes_of, checksum
from .._values.tensors import TensorInfo

_ALIGNMENT = 64


def write_arrays(path: Path, arrays: Any, fields: Mapping[str, Any]) -> None:
    """Store a model or a `Snapshot`, and JSON `fields`. The file replaces any of that name."""
    model = Base.of(arrays)
    checksums, digests = model.checksums(), model.known_digests()
    described = [
        [name, *info, model.first_names[name], checksums[name].hex(), digests.get(name, b"").hex()]
        for name, info in model.infos.items()
    ]
    listing = json.dumps({"fields": dict(fields), "tensors": described})
    parts: list[bytes | memoryview] = [
        wire.with_checksum(Kind.ARRAY_FILE.prefix() + wire.text(listing))
    ]
    size = len(parts[0])
    for name in dict.fromkeys(model.first_names.values()):
        padding, data = bytes(-size % _ALIGNMENT), bytes_of(model.array(name)).data
        parts += [padding, data]
        size += len(padding) + len(data)
    with new_stream(path, private=True, overwrite=True, sync=False) as file:
        reserve(file, size)  # Taking all room at once is faster, too.
        file.writelines(parts)


def read_arrays(path: Path) -> tuple[Snapshot, dict[str, Any]]:
    """Undo `write_arrays`. Nothing can be written back to the file.

    Raises:
        StorageError: the file is missing or damaged.
    """
    with decoding(str(path), StorageError):
        content = patiently(system.load, path)
        reader = wire.open_message(content, Kind.ARRAY_FILE)
        listing = reader.blob()
        start = content[: len(content) - reader.remaining]
        if reader.raw(wire.DIGEST_BYTES) != wire.sha256(start):
            raise reader.damaged("its checksum does not match")
        stored = json.loads(listing)
        infos, digests = {}, {}
        arrays: dict[str, NDArray[Any]] = {}
        for name, dtype, shape, library, first, summed, digest in stored["tensors"]:
            infos[name] = TensorInfo(dtype, tuple(shape), library)
            if first != name:
                arrays[name] = arrays[first]
                continue
            reader.take((reader.remaining - len(content)) % _ALIGNMENT)
            data = reader.take(math.prod(shape) * STORAGE[dtype].itemsize)
            arrays[name] = np.frombuffer(data, STORAGE[dtype]).reshape(shape)
            if checksum(arrays[name]).hex() != summed:
                raise reader.damaged(f"the checksum of {name!r} does not match")
            if digest:
                digests[name] = bytes.fromhex(digest)
        return Snapshot(infos, arrays, digests), stored["fields"]
