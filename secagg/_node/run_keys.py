"""Finding the keys of the handshake that a request names. A node never does without them."""

from collections.abc import Mapping
from typing import NamedTuple

from .._base.errors import PeerError
from .._codec import wire
from .._protocol.request import Request
from .key_store import HandshakeKeys, LacksKeysError
from .node_file import NodeFile


class RunKeys(NamedTuple):
    """Both are empty in a session without a handshake."""

    pair_secrets: Mapping[int, bytes]
    group_key: bytes

    def __repr__(self) -> str:
        return "RunKeys(...)"


def keys_for(file: NodeFile, request: Request) -> RunKeys:
    """For a message to send. The request's handshake must be the node's latest."""
    if not file.session.handshake:
        return RunKeys({}, b"")
    keys = _named_by(file, request)
    if not keys.pair_secrets:
        raise LacksKeysError
    return RunKeys(keys.by_member(keys.pair_secrets), keys.group_key)


def group_key_for(file: NodeFile, request: Request) -> bytes:
    """For a sum to check, which may be from before the latest handshake."""
    return _named_by(file, request).group_key


def latest_pair_secrets(file: NodeFile) -> Mapping[int, bytes]:
    """For shares, whose ask names no handshake. They open only if it is still their round's."""
    latest = next((keys for keys in file.handshakes() if keys.pair_secrets), None)
    return {} if latest is None else latest.by_member(latest.pair_secrets)


def _named_by(file: NodeFile, request: Request) -> HandshakeKeys:
    finished = {keys.transcript: keys for keys in file.handshakes() if keys.group_key}
    if (keys := finished.get(request.transcript)) is None:
        raise LacksKeysError
    if not set(wire.positions(keys.members)).issuperset(request.cohort):
        raise PeerError(
            "the request's cohort holds a node that took no part in its handshake; run a new "
            "handshake with the whole cohort"
        )
    return keys
