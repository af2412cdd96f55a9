"""Parcels and models as Flower's records."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from numpy.typing import NDArray

from ..._base.errors import UsageError
from ..._codec.parcel import Parcel, to_json
from .._members import Failure
from .._steps import KEY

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


def refusal(message: Message, reason: str) -> Message:
    """Return the reply to a message that the site has not acted on."""
    return Message(Error(ErrorCode.MOD_FAILED_PRECONDITION, _MARK + reason), reply_to=message)


def failure(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, _MARK + reason), reply_to=message)


def parcels_of(replies: Iterable[Message]) -> Iterator[tuple[int, object]]:
    """Yield each node's id, with its parcel or a `Failure`."""
    for reply in replies:
        if reply.has_error():
            code, reason = reply.error.code, reply.error.reason or f"error {reply.error.code}"
            refused = code == ErrorCode.MOD_FAILED_PRECONDITION
            yield reply.metadata.src_node_id, Failure(reason.removeprefix(_MARK), refused)
        else:
            yield reply.metadata.src_node_id, from_content(reply.content)


def only_arrays(content: RecordDict) -> dict[str, NDArray[np.generic]]:
    """Return the arrays of the one ArrayRecord, which Flower's strategies expect too."""
    if len(content.array_records) != 1:
        raise UsageError(f"training needs one ArrayRecord, not {len(content.array_records)}")
    (record,) = content.array_records.values()
    return {name: array.numpy() for name, array in record.items()}


def task_of(message: Message, run_config: bytes) -> list[bytes]:
    """Return all that the server controls of what a handler sees, for the round's digest."""
    outline: list[object] = [message.metadata.message_type]
    data = []
    for name, record in sorted(message.content.items()):
        if isinstance(record, ArrayRecord):
            # In their own order, which matters to a handler that takes them as a list.
            outline.append([name, [(k, a.dtype, a.shape, a.stype) for k, a in record.items()]])
            data += [array.data for array in record.values()]
        elif name != KEY:
            # As the site gets it: on the way, NumPy's numbers and enums become Python's own.
            arrived = type(record).inflate(record.deflate())
            outline.append([name, type(record).__name__, repr(sorted(arrived.items()))])
    return [to_json(outline), run_config, *data]


def run_config_digest(context: Context) -> bytes:
    return hashlib.sha256(to_json(context.run_config)).digest()
