"""Parcels that are too large for one of NVFlare's messages.

A party refuses any message over its own `streaming_max_blob_size`, 4 GiB by default. So each side
says in its parcels how much `room` it has. A parcel that needs more travels without its largest
field, and the server moves that field in tasks of its own: `put` before a task, and `get` after a
reply. NVFlare's downloader is no way out: it takes only arrays, in messages of a size of its own.

Earlier releases tell no room, and are sent every parcel whole.
"""

import math

from nvflare.fuel.f3.comm_config import DEFAULT_STREAMING_MAX_BLOB_SIZE, CommConfigurator

from ..._base.errors import PeerError
from ..._codec.parcel import Parcel, field

PUT, GET = b"put", b"get"
_ROOM, _CUT, _SIZE = "room", "cut", "cut_size"
_MOST_DIGITS = 20


def own_room() -> int:
    limit: int = CommConfigurator().get_streaming_max_blob_size()
    if limit <= 0:  # NVFlare then has no limit, and pieces do no harm.
        limit = DEFAULT_STREAMING_MAX_BLOB_SIZE
    return limit * 3 // 4  # The rest is for NVFlare's headers, and the model's meta.


def with_room(sent: Parcel) -> Parcel:
    return {**sent, _ROOM: b"%d" % own_room()}


def room_told(received: Parcel) -> int | None:
    return max(number(received, _ROOM), 1) if _ROOM in received else None


def fits(sent: Parcel, room: int | None) -> bool:
    return sum(map(len, sent.values())) <= (room or math.inf)


def cut(whole: Parcel) -> tuple[Parcel, bytes]:
    """Return the parcel without its largest field, and that field."""
    name = max(whole, key=lambda name: len(whole[name]))
    rest = {**whole, name: b"", _CUT: name.encode(), _SIZE: b"%d" % len(whole[name])}
    return rest, whole[name]


def is_cut(received: Parcel) -> bool:
    return _CUT in received


def cut_size(rest: Parcel) -> int:
    return number(rest, _SIZE)


def rejoined(rest: Parcel, data: bytes) -> Parcel:
    """Undo `cut`."""
    if len(data) != cut_size(rest):
        raise PeerError("a large message came in pieces, and some of them are missing")
    whole = {name: value for name, value in rest.items() if name not in (_CUT, _SIZE)}
    return {**whole, rest[_CUT].decode(errors="replace"): data}


def number(received: Parcel, name: str) -> int:
    digits = field(received, name)
    if not digits.isdigit() or len(digits) > _MOST_DIGITS:
        raise PeerError(f"the message's {name} field is damaged")
    return int(digits)
