"""Parcels and models as Flower's records."""

import json
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from numpy.typing import NDArray

from ..._base.errors import UsageError
from ..._base.openssl import new_sha256
from ..._codec.parcel import Parcel, to_json
from ..._node.disclosure import FAILED
from ..._parties.arrays import as_arrays
from ..._parties.steps import KEY, NoReply, Shown

Model = Mapping[str, NDArray[Any]]

_UPLOAD = "secagg-upload"  # holds a parcel's large field, in either direction
_MAY_BE_LARGE = ("answer", "message", "patch")  # a parcel has at most one of these, or an upload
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


def without_parcel(content: RecordDict) -> RecordDict:
    return RecordDict({name: each for name, each in content.items() if name not in (KEY, _UPLOAD)})


def as_reply(message: Message, reply: Parcel | NoReply) -> Message:
    if not isinstance(reply, NoReply):
        return Message(to_content(reply), reply_to=message)
    code = ErrorCode.MOD_FAILED_PRECONDITION
    if reply.reason == FAILED:  # The task ran, so this is no refusal.
        code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
    return Message(Error(code, _MARK + reply.to_text()), reply_to=message)


def from_error(error: Error) -> NoReply:
    """Undo `as_reply`. Flower's own errors keep their words."""
    return NoReply.from_text((error.reason or f"error {error.code}").removeprefix(_MARK))


def only_record(content: RecordDict) -> ArrayRecord:
    """Return the one ArrayRecord, which Flower's strategies expect too."""
    return content.array_records[_model_key(content)]


def only_arrays(content: RecordDict) -> Model:
    return {name: array.numpy() for name, array in only_record(content).items()}


def model_to_evaluate(content: RecordDict) -> Model:
    """An evaluation may carry any arrays. Unless they are one model, they travel as they are."""
    try:
        return as_arrays(only_arrays(content))
    except (UsageError, TypeError, ValueError):
        return {}


def as_record(model: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(each, order="C")) for name, each in model.items()})


def with_model(content: RecordDict, model: Model) -> RecordDict:
    """Return the same records in the same order, but with `model` in the one ArrayRecord."""
    return RecordDict({**content, _model_key(content): as_record(model)})


def _model_key(content: RecordDict) -> str:
    if len(content.array_records) != 1:
        raise UsageError(f"training needs one ArrayRecord, not {len(content.array_records)}")
    return next(iter(content.array_records))


def shown_by(message: Message, run_config: bytes, *, has_model: bool) -> Shown:
    """Return all that the server controls of what a handler sees, for the round's digest.

    With `has_model`, the arrays are the round's model, which version 3 binds by its own digest.
    """
    settings: dict[str, object] = {}
    forms: dict[str, object] = {}
    key_orders, data = [], {}
    for name, record in message.content.items():
        key_orders.append([name, list(record)])
        if isinstance(record, ArrayRecord):
            # In their own order, which matters to a handler that takes them as a list.
            forms[name] = [name, [(k, a.dtype, a.shape, a.stype) for k, a in record.items()]]
            data[name] = [array.data for array in record.values()]
        else:
            # As the site gets it: on the way, NumPy's numbers and enums become Python's own.
            arrived = type(record).inflate(record.deflate())
            settings[name] = [name, type(record).__name__, repr(sorted(arrived.items()))]

    def outline(records: dict[str, object]) -> bytes:
        return to_json([message.metadata.message_type, *(records[n] for n in sorted(records))])

    arrays = [array for name in sorted(data) for array in data[name]]
    unordered = [outline(settings | forms), run_config, *arrays]
    rest = [outline(settings), run_config] if has_model else unordered
    return Shown(
        in_order=[json.dumps(key_orders).encode(), *rest],
        unordered=unordered,
        group=message.metadata.group_id,
    )


def sort_keys(mapping: MutableMapping[str, Any]) -> None:
    """In place, as Flower lets nobody replace some of its mappings."""
    for key in sorted(mapping):
        mapping[key] = mapping.pop(key)


def run_config_digest(context: Context) -> bytes:
    return new_sha256(to_json(context.run_config)).digest()
