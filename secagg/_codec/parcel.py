"""A parcel maps field names to bytes, which every runtime carries unchanged."""

import json
from collections.abc import Mapping
from typing import Any

from .._base.errors import PeerError
from .kinds import Kind

Parcel = dict[str, bytes]


def parcel(step: bytes, *, version: int = 1, **fields: bytes) -> Parcel:
    return {"version": str(version).encode(), "step": step, **fields}


def checked(received: object) -> Parcel:
    """Return what a peer sent, if it is a parcel of a version that this release reads."""
    if not isinstance(received, Mapping) or not all(type(v) is bytes for v in received.values()):
        raise PeerError("the message holds no secagg parcel; is secagg on at both ends?")
    version = received.get("version", b"")
    if not (version.isdigit() and len(version) <= 3):
        raise PeerError("the message is of another format; is secagg on at both ends?")
    Kind.PARCEL.check_version(int(version))
    return dict(received)


def field(received: Parcel, name: str) -> bytes:
    if name not in received:
        raise PeerError(f"the message lacks its {name}")
    return received[name]


def to_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def json_field(received: Parcel, name: str, kind: type[list[Any] | dict[Any, Any]]) -> Any:
    """Return a field that holds a JSON list or object of strings."""
    try:
        value = json.loads(field(received, name))
    except (ValueError, RecursionError):
        value = None
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, kind) or not all(isinstance(item, str) for item in items):
        raise PeerError(f"the message's {name} field is damaged")
    return value
