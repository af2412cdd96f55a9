"""Envelopes and models as Flower's records."""

import hashlib

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from numpy.typing import NDArray

from ..._base.errors import UsageError
from .._envelope import KEY, Envelope, to_json

_UPLOAD = "secagg-upload"


def to_content(envelope: Envelope) -> RecordDict:
    small = dict(envelope)
    content = RecordDict()
    if upload := small.pop("upload", None):
        # Flower sends an Array in chunks, and a ConfigRecord in one piece.
        array = Array(dtype="uint8", shape=(len(upload),), stype=KEY, data=upload)
        content[_UPLOAD] = ArrayRecord({"upload": array})
    content[KEY] = ConfigRecord({**small})
    return content


def from_content(content: RecordDict) -> dict[str, object] | None:
    if KEY not in content:
        return None
    arrays = content.array_records.get(_UPLOAD, ArrayRecord())
    return {**content[KEY], **{name: array.data for name, array in arrays.items()}}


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
            outline.append([name, type(record).__name__, repr(sorted(record.items()))])
    return [to_json(outline), run_config, *data]


def run_config_digest(context: Context) -> bytes:
    return hashlib.sha256(to_json(context.run_config)).digest()
