"""The bytes that `Server` and `Site` exchange: a parcel, which may carry a model and its config."""

import json
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from .._base.errors import PeerError, UsageError
from .._codec.container import decoding, pack, unpack
from .._codec.kinds import Kind
from .._codec.parcel import Parcel, checked, field
from .._native.base import Buffer
from .._native.vectors import STORAGE
from .._values import tensors, tree
from .steps import NoReply, printable


def to_bytes(kind: Kind, content: Parcel | NoReply) -> bytes:
    if isinstance(content, NoReply):
        return pack(kind, {"reason": content.reason, "for_good": content.for_good})
    return pack(kind, {"parts": list(content)}, *content.values())


def from_bytes(kind: Kind, message: Buffer) -> Parcel | NoReply:
    with decoding(f"the {kind.label}", PeerError):
        fields, blobs = unpack(kind, message)
        if "reason" in fields:
            return NoReply(printable(fields["reason"]), fields["for_good"] is True)
        return checked(dict(zip(fields["parts"], blobs, strict=True)))


def task_parts(model: Any, config: Mapping[str, Any]) -> Parcel:
    """A model and its config, as two parts of a parcel.

    `task` holds all but the tensors' values, in order, so binding its bytes binds all that. Tensors
    that share their storage travel once.
    """
    leaves, outline = tree.flatten(model, by_field=True)
    if not leaves:
        raise UsageError("the model holds no tensors; pass one such as model.state_dict()")
    arrays: dict[str, Any] = {}
    keys_by_storage: dict[Hashable, str] = {}
    described = {}
    for name, leaf in leaves.items():
        info = tensors.describe(name, leaf)
        storage = tensors.storage_key(leaf) or name
        if storage not in keys_by_storage:
            key = keys_by_storage[storage] = str(len(arrays))
            arrays[key] = np.asarray(tensors.as_array(name, leaf, info), order="C")
        # The server's devices mean nothing on a site.
        library = "torch:cpu" if info.library.startswith("torch") else info.library
        described[name] = [keys_by_storage[storage], info.dtype, library]
    try:
        task = json.dumps({"outline": outline, "tensors": described, "config": dict(config)})
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"config must hold JSON values only: {error}") from None
    return {"task": task.encode(), "values": safetensors.numpy.save(arrays)}


def read_task(received: Parcel) -> tuple[Any, dict[str, Any]]:
    """Undo `task_parts`. The model is in the containers and the library that the server's had."""
    with decoding("the server's model", PeerError):
        task = json.loads(field(received, "task"))
        arrays = safetensors.numpy.load(field(received, "values"))
        restored: dict[tuple[str, str, str], Any] = {}

        def leaf(name: str) -> Any:
            key, dtype, library = task["tensors"][name]
            array = arrays[key]
            if array.dtype != STORAGE[dtype] or not tensors.can_restore(library, array.shape):
                raise PeerError(f"tensor {name!r} is not what the message says")
            if (key, dtype, library) not in restored:
                restored[key, dtype, library] = tensors.restore(array, dtype, library)
            return restored[key, dtype, library]

        return tree.rebuild(task["outline"], leaf), dict(task["config"])
