"""The keys of a node's handshakes, as a table of its file.

Deleting a row is not enough to erase it. SQLite zeroes what it frees (`database.py` sees to that),
but when it moves rows between pages it can leave copies in the gaps. Emptying a table zeroes all of
its pages. So every change here empties the table, and writes back what is to stay.
"""

import sqlite3
import time
from typing import NamedTuple

from .._base.errors import PeerError
from .._codec import wire
from .._protocol.handshake import SECRET_BYTES
from .._protocol.hybrid import PRIVATE_BYTES

TABLE = """CREATE TABLE handshakes (
    id BLOB NOT NULL,
    made REAL NOT NULL,
    offer BLOB NOT NULL,
    private BLOB NOT NULL,
    transcript BLOB NOT NULL,
    members BLOB NOT NULL,
    drawn BLOB NOT NULL,
    seal_reply BLOB NOT NULL,
    pair_secrets BLOB NOT NULL,
    group_key BLOB NOT NULL
)"""
SECONDS_A_DAY = 24 * 3600

LACKS_KEYS = (
    "the node lacks the keys of the handshake that this message names: it took no part, has had a "
    "later one, or has erased them; run a new handshake"
)


class LacksKeysError(PeerError):
    """The node lacks the keys that a message rests on. A new handshake gives it others."""

    def __init__(self) -> None:
        super().__init__(LACKS_KEYS)


class HandshakeKeys(NamedTuple):
    """One handshake at one node. A field is empty before it is made, and after it is erased.

    | after             | it holds                                        |
    | ----------------- | ----------------------------------------------- |
    | the offer         | private                                         |
    | the seal          | private, transcript, members, drawn, seal_reply |
    | the open          | transcript, members, pair_secrets, group_key    |
    | a later handshake | transcript, members, group_key                  |
    """

    id: bytes
    made: float  # seconds since 1970
    offer: bytes
    private: bytes = b""
    transcript: bytes = b""
    members: bytes = b""  # a bitmap
    drawn: bytes = b""  # the contribution, and then a secret for each member
    seal_reply: bytes = b""
    pair_secrets: bytes = b""  # one for each member
    group_key: bytes = b""

    def by_member(self, secrets: bytes) -> dict[int, bytes]:
        """Cut a field that holds one secret for each member, in roster order."""
        return {
            member: secrets[index * SECRET_BYTES : (index + 1) * SECRET_BYTES]
            for index, member in enumerate(wire.positions(self.members))
        }

    def is_older_than(self, days: float) -> bool:
        # A date in the future means that the clock was wrong, and must not keep keys for ever.
        return abs(time.time() - self.made) > days * SECONDS_A_DAY

    def __repr__(self) -> str:
        return "HandshakeKeys(...)"

    def is_whole(self, roster_size: int) -> bool:
        """Whether a row that was read has the types and sizes that were written."""
        handshake_id, made, *blobs = self
        if not isinstance(made, float) or not all(type(b) is bytes for b in (handshake_id, *blobs)):
            return False
        members = wire.positions(self.members)
        one_each = SECRET_BYTES * len(members)
        return (
            all(member < roster_size for member in members)
            and len(self.private) in (0, PRIVATE_BYTES)
            and len(self.pair_secrets) in (0, one_each)
            and len(self.drawn) in (0, SECRET_BYTES + one_each)
            and len(self.group_key) in (0, SECRET_BYTES)
        )


def read(database: sqlite3.Connection) -> list[HandshakeKeys]:
    query = f"SELECT {', '.join(HandshakeKeys._fields)} FROM handshakes ORDER BY rowid"
    return [HandshakeKeys(*row) for row in database.execute(query)]


def write(database: sqlite3.Connection, kept: list[HandshakeKeys]) -> None:
    database.execute("DELETE FROM handshakes")
    places = ", ".join("?" * len(HandshakeKeys._fields))
    database.executemany(f"INSERT INTO handshakes VALUES ({places})", kept)


def check_current(database: sqlite3.Connection, transcript: bytes) -> None:
    """Without a handshake the transcript is empty, and there is nothing to check."""
    query = "SELECT 1 FROM handshakes WHERE transcript = ? AND length(pair_secrets) > 0"
    if transcript and database.execute(query, (transcript,)).fetchone() is None:
        raise LacksKeysError
