"""Parcels and models as Flower's records."""

import hashlib
import json
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from numpy.typing import NDArray

from ..._base.errors import UsageError
from ..._codec.parcel import Parcel, to_json
from ..._node.disclosure import FAILED
from ..._parties.steps import KEY, NoReply, Shown

_UPLOAD = "secagg-upload"
_MAY_BE_LARGE = ("answer", "message")  # a parcel has at most one of these, or an upload
_LARGE_BYTES = 2**16
_MARK = f"{KEY}: "


def to_content(parcel: Parcel) -> RecordDict:
    small = dict(parcel)
    content = RecordDict()
    for name, data in parcel.items():
        if name == "upload" or (name in _MAY_BE_LARGE and len(data) > _LARGE_BYTES):
            # Flower sends an Array in chunks, and a ConfigRecord in one piece.
            array = Array(dtype="uint8", shape=(len(data),), stype=KEY, data=small.pop(name))
            content[_UPLOAD] = ArrayRecord({name: array})
    content[KEY] = ConfigRecord({**small})
    return content


def from_content(content: RecordDict) -> dict[str, object] | None:
    if KEY not in content:
        return None
    arrays = content.array_records.get(_UPLOAD, ArrayRecord())
    return {**content[KEY], **{name: array.data for name, array in arrays.items()}}


def as_reply(message: Message, reply: Parcel | NoReply) -> Message:
    if not isinstance(reply, NoReply):
        return Message(to_content(reply), reply_to=message)
    code = ErrorCode.MOD_FAILED_PRECONDITION
    if reply.reason == FAILED:  # The task ran, so this is no refusal.
        code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
    return Message(Error(code, _MARK + reply.to_text()), reply_to=message)


def parcels_of(replies: Iterable[Message]) -> Iterator[tuple[int, object]]:
    """Yield each node's id, with its parcel or a `NoReply`."""
    for reply in replies:
        if reply.has_error():
            reason = reply.error.reason or f"error {reply.error.code}"
            yield reply.metadata.src_node_id, NoReply.from_text(reason.removeprefix(_MARK))
        else:
            yield reply.metadata.src_node_id, from_content(reply.content)


def only_arrays(content: RecordDict) -> dict[str, NDArray[np.generic]]:
    """Return the arrays of the one ArrayRecord, which Flower's strategies expect too."""
    if len(content.array_records) != 1:
        raise UsageError(f"training needs one ArrayRecord, not {len(content.array_records)}")
    (record,) = content.array_records.values()
    return {name: array.numpy() for name, array in record.items()}


def shown_by(message: Message, run_config: bytes, *, trains: bool) -> Shown:
    """Return all that the server controls of what a handler sees, for the round's digest."""
    outlines: dict[str, object] = {}
    key_orders, data = [], {}
    for name, record in message.content.items():
        if name == KEY:
            continue
        key_orders.append([name, list(record)])
        if isinstance(record, ArrayRecord):
            # In their own order, which matters to a handler that takes them as a list.
            outlines[name] = [name, [(k, a.dtype, a.shape, a.stype) for k, a in record.items()]]
            data[name] = [array.data for array in record.values()]
        else:
            # As the site gets it: on the way, NumPy's numbers and enums become Python's own.
            arrived = type(record).inflate(record.deflate())
            outlines[name] = [name, type(record).__name__, repr(sorted(arrived.items()))]
    outline = to_json([message.metadata.message_type, *(outlines[n] for n in sorted(outlines))])
    arrays = [array for name in sorted(data) for array in data[name]]
    in_order = [outline, json.dumps(key_orders).encode(), run_config]
    return Shown(
        in_order=in_order if trains else [*in_order, *arrays],
        unordered=[outline, run_config, *arrays],
        group=message.metadata.group_id,
    )


def sort_keys(mapping: MutableMapping[str, Any]) -> None:
    """In place, as Flower lets nobody replace some of its mappings."""
    for key in sorted(mapping):
        mapping[key] = mapping.pop(key)


def run_config_digest(context: Context) -> bytes:
    return hashlib.sha256(to_json(context.run_config)).digest()
