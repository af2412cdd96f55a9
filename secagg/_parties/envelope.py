"""The bytes that `Server` and `Site` exchange: a parcel, which may carry a model and its config."""

import json
from collections.abc import Mapping
from typing import Any

from .._base.errors import PeerError, UsageError
from .._codec.container import decoding, pack, unpack
from .._codec.kinds import Kind
from .._codec.parcel import Parcel, checked
from .._native.base import Buffer
from .._values import tensors, tree
from .._values.base import Snapshot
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


def task_of(model: Any, config: Mapping[str, Any]) -> bytes:
    """All that `train` gets but the tensors' values, in order, as bytes that a request binds."""
    leaves, outline = tree.flatten(model, by_field=True)
    if not leaves:
        raise UsageError("the model holds no tensors; pass one such as model.state_dict()")
    described = {}
    for name, first in tensors.first_names(leaves).items():
        library = tensors.describe(name, leaves[name]).library
        # The server's devices mean nothing on a site.
        described[name] = [first, "torch:cpu" if library.startswith("torch") else library]
    try:
        task = json.dumps({"outline": outline, "tensors": described, "config": dict(config)})
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"config must hold JSON values only: {error}") from None
    return task.encode()


def read_task(task: bytes, model: Snapshot) -> tuple[Any, dict[str, Any]]:
    """Return a copy of the model in the server's containers and library, and the config."""
    with decoding("the server's model", PeerError):
        fields = json.loads(task)
        copies: dict[tuple[str, str], Any] = {}
        placed: dict[str, Any] = {}

        def leaf(name: str) -> Any:
            (first, library), info = fields["tensors"][name], model.infos[name]
            if first != model.first_names[name] or not tensors.can_restore(library, info.shape):
                raise PeerError(f"tensor {name!r} is not what the message says")
            if (first, library) not in copies:
                values = model.array(name).copy()
                copies[first, library] = tensors.restore(values, info.dtype, library)
            placed[name] = copies[first, library]
            return placed[name]

        rebuilt = tree.rebuild(fields["outline"], leaf)
        # Otherwise the outline could swap or drop the tensors of a model that has been checked.
        found = tree.flatten(rebuilt, by_field=True)[0]
        if list(found) != list(model.infos) or any(found[n] is not placed.get(n) for n in found):
            raise PeerError("its outline does not hold each tensor under its own name, in order")
        return rebuilt, dict(fields["config"])
