"""The log of what left a node. It lives in the node's file, and is written in the same commits."""

import json
import sqlite3
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal, NamedTuple

from .._codec import wire
from .._protocol.session import Session, roster_of

ReleaseKind = Literal["upload", "second sum", "signature", "shares", "failure"]

TABLES = (
    # Most rounds have the same tensors, so each list of names is stored once.
    "CREATE TABLE tensors (digest BLOB PRIMARY KEY, names TEXT NOT NULL)",
    """CREATE TABLE log (
        time TEXT NOT NULL,
        digest BLOB NOT NULL,
        kind TEXT NOT NULL,
        cohort BLOB NOT NULL,
        tensors BLOB NOT NULL,
        bytes INTEGER NOT NULL,
        epsilon REAL,
        token BLOB
    )""",
)
_ENTRIES = """
SELECT time, round, tag, kind, log.cohort, plan, later_sum, names, bytes, epsilon
FROM log JOIN rounds USING (digest) JOIN tensors ON log.tensors = tensors.digest
ORDER BY log.rowid
"""


@dataclass(frozen=True, kw_only=True)
class Release:
    """One message that a node sent, or one failure that it reported. See `Node.log`.

    `time` is in UTC, and `session` is the session's fingerprint. `cohort` names the nodes of the
    sum, and `sum` names a later sum. `epsilon` is the budget's total after a release with noise.
    """

    time: str
    session: str
    round: int
    tag: str
    kind: ReleaseKind
    cohort: tuple[str, ...]
    plan: str
    sum: str
    tensors: tuple[str, ...]
    bytes: int
    epsilon: float | None


class Sent(NamedTuple):
    """What a log entry adds to its round's record."""

    kind: ReleaseKind
    cohort: bytes
    size: int = 0
    tensors: Iterable[str] = ()
    epsilon: float | None = None
    token: bytes | None = None


def append(database: sqlite3.Connection, digest: bytes, sent: Sent) -> None:
    names = json.dumps(list(sent.tensors))
    listing = wire.sha256(names.encode())
    database.execute("INSERT OR IGNORE INTO tensors VALUES (?, ?)", (listing, names))
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    row = (now, digest, sent.kind, sent.cohort, listing, sent.size, sent.epsilon, sent.token)
    database.execute("INSERT INTO log VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)


def last_upload_of(database: sqlite3.Connection, tensors: Collection[str]) -> bytes | None:
    query = """
        SELECT log.digest, names
        FROM log JOIN rounds USING (digest) JOIN tensors ON log.tensors = tensors.digest
        WHERE kind = 'upload' AND later_sum IS NULL ORDER BY log.rowid DESC
    """
    wanted = set(tensors)
    uploads: Iterable[tuple[bytes, str]] = database.execute(query)
    for digest, names in uploads:
        if wanted.issubset(json.loads(names)):
            return digest
    return None


def read(database: sqlite3.Connection, session: Session) -> list[Release]:
    rows = database.execute(_ENTRIES)
    return [
        Release(
            time=time,
            session=session.fingerprint,
            round=number,
            tag=tag,
            kind=kind,
            cohort=roster_of(session).names(wire.positions(cohort)),
            plan=plan or "",
            sum=later_sum or "",
            tensors=tuple(json.loads(names)),
            bytes=size,
            epsilon=epsilon,
        )
        for time, number, tag, kind, cohort, plan, later_sum, names, size, epsilon in rows
    ]
