"""What the server and a site say to each other inside a runtime's messages.

An envelope maps field names to bytes, which every runtime carries unchanged.

| step    | the server sends                   | the site replies     |
| ------- | ---------------------------------- | -------------------- |
| hello   |                                    | identity, ticket     |
| protect | session, request, tickets, metrics | upload               |
| answer  | tickets, ask                       | answer               |
"""

import json
from collections.abc import Mapping
from typing import Any

from .._base.errors import PeerError

Envelope = dict[str, bytes]

KEY = "secagg"  # where an envelope sits in a runtime's message
HELLO, PROTECT, ANSWER = b"hello", b"protect", b"answer"
_VERSION = b"1"


def envelope(step: bytes, **fields: bytes) -> Envelope:
    return {"version": _VERSION, "step": step, **fields}


def checked(received: object) -> Envelope:
    """Return what a peer sent, if it is an envelope of this version."""
    if not isinstance(received, Mapping) or not all(type(v) is bytes for v in received.values()):
        raise PeerError("the message holds no secagg envelope; is secagg on at both ends?")
    if received.get("version") != _VERSION:
        raise PeerError("the message is of another format; use one secagg release at both ends")
    return dict(received)


def field(received: Envelope, name: str) -> bytes:
    if name not in received:
        raise PeerError(f"the message lacks its {name}")
    return received[name]


def to_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def json_field(received: Envelope, name: str, kind: type[list[Any] | dict[Any, Any]]) -> Any:
    """Return a field that holds a JSON list or object of strings."""
    try:
        value = json.loads(field(received, name))
    except (ValueError, RecursionError):
        value = None
    items = value.values() if isinstance(value, dict) else value
    if not isinstance(value, kind) or not all(isinstance(item, str) for item in items):
        raise PeerError(f"the message's {name} field is damaged")
    return value


def bound_model(sent: Envelope, task: object) -> dict[str, object]:
    """Return the `model=` of a round. Masks cancel only among sites that saw the same one.

    `task` is all that the training code is shown. Otherwise a server could single out one site,
    by giving the others a learning rate of zero.
    """
    return {"task": task, "tickets": field(sent, "tickets"), "metrics": field(sent, "metrics")}
