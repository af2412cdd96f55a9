"""A node's SQLite file: its identity, its session, and all that it has sent.

Each call opens its own connection, so a `NodeFile` is safe across threads and forks.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from .._base.errors import PeerError, StorageError
from .._base.files import PathLike, as_path, new_file
from .._protocol.identity import Identity
from .._protocol.session import Session, digest_of

APPLICATION_ID = int.from_bytes(b"SAGG", "big")
VERSION = 1
LOCK_WAIT_SECONDS = 60

_SCHEMA = f"""
PRAGMA journal_mode = OFF;  -- a draft that fails is thrown away
PRAGMA synchronous = OFF;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE node (identity BLOB NOT NULL, session BLOB NOT NULL);
CREATE TABLE rounds (
    round INTEGER NOT NULL,
    tag TEXT NOT NULL,
    digest BLOB NOT NULL UNIQUE,
    cohort BLOB NOT NULL,
    survivors BLOB,
    signature_reply BLOB,
    shares_reply BLOB,
    PRIMARY KEY (round, tag)
);
"""


class RoundRecord(NamedTuple):
    cohort: bytes
    survivors: bytes | None
    signature_reply: bytes | None
    shares_reply: bytes | None


class NodeFile:
    def __init__(self, path: Path, identity: Identity, session: Session) -> None:
        self.path, self.identity, self.session = path.absolute(), identity, session
        self._owner = (identity.to_bytes()[-32:], digest_of(session))

    @classmethod
    def create(cls, path: PathLike, identity: Identity, session: Session) -> "NodeFile":
        with new_file(path, private=True) as draft, _connect(draft, shown=path) as database:
            database.executescript(_SCHEMA)
            row = (identity.to_bytes(), session.to_bytes())
            database.execute("INSERT INTO node VALUES (?, ?)", row)
        return cls(as_path(path), identity, session)

    @classmethod
    def open(cls, path: PathLike) -> "NodeFile":
        with _connect(as_path(path), shown=path) as database:
            if database.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
                raise StorageError(f"{path} is no node file; make one with Node.create")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version != VERSION:
                raise StorageError(f"{path} has format version {version}; upgrade secagg")
            row = database.execute("SELECT identity, session FROM node").fetchone()
            if row is None or not all(isinstance(field, bytes) for field in row):
                raise _damaged(path)
        try:
            identity, session = Identity.from_bytes(row[0]), Session.from_bytes(row[1])
        except PeerError:
            raise _damaged(path) from None
        return cls(as_path(path), identity, session)

    def round_count(self) -> int:
        with self._transaction() as database:
            return int(database.execute("SELECT count(*) FROM rounds").fetchone()[0])

    def is_spent(self, round_number: int, tag: str) -> bool:
        with self._transaction() as database:
            query = "SELECT 1 FROM rounds WHERE round = ? AND tag = ?"
            return database.execute(query, (round_number, tag)).fetchone() is not None

    def spend(self, round_number: int, tag: str, digest: bytes, cohort: bytes) -> bool:
        """Record the upload durably. Of all calls for one round and tag, one returns True."""
        with self._transaction("IMMEDIATE") as database:
            query = "INSERT OR IGNORE INTO rounds (round, tag, digest, cohort) VALUES (?, ?, ?, ?)"
            return database.execute(query, (round_number, tag, digest, cohort)).rowcount == 1

    def find(self, digest: bytes) -> RoundRecord | None:
        with self._transaction() as database:
            return self._find(database, digest)

    def keep_signature(self, digest: bytes, survivors: bytes, reply: bytes) -> RoundRecord:
        """The first list stays. The caller must compare the returned one with its own."""
        query = "UPDATE rounds SET survivors = ?, signature_reply = ? WHERE survivors IS NULL"
        return self._keep(digest, query, survivors, reply)

    def keep_shares(self, digest: bytes, reply: bytes) -> RoundRecord:
        query = "UPDATE rounds SET shares_reply = ? WHERE shares_reply IS NULL"
        return self._keep(digest, query, reply)

    def _keep(self, digest: bytes, query: str, *fields: bytes) -> RoundRecord:
        with self._transaction("IMMEDIATE") as database:
            database.execute(f"{query} AND digest = ?", (*fields, digest))
            record = self._find(database, digest)
            if record is None:
                raise _damaged(self.path)
            return record

    def _find(self, database: sqlite3.Connection, digest: bytes) -> RoundRecord | None:
        query = f"SELECT {', '.join(RoundRecord._fields)} FROM rounds WHERE digest = ?"
        row = database.execute(query, (digest,)).fetchone()
        if row is None:
            return None
        if row[0] is None or not all(isinstance(field, bytes | None) for field in row):
            raise _damaged(self.path)
        return RoundRecord(*row)

    @contextmanager
    def _transaction(self, mode: str = "DEFERRED") -> Iterator[sqlite3.Connection]:
        with _connect(self.path, shown=self.path) as database:
            # EXTRA also syncs the journal's removal; without it a power cut could undo a commit.
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute(f"BEGIN {mode}")
            checksums = "SELECT substr(identity, -32), substr(session, -32) FROM node"
            if database.execute(checksums).fetchone() != self._owner:
                raise StorageError(f"{self.path} now holds another node; put the right file back")
            yield database
            database.execute("COMMIT")


@contextmanager
def _connect(path: Path, *, shown: PathLike) -> Iterator[sqlite3.Connection]:
    try:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with closing(
            sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT_SECONDS, isolation_level=None)
        ) as database:
            yield database
    except (sqlite3.Error, UnicodeDecodeError) as error:
        if not path.exists():
            raise StorageError(
                f"there is no node file at {shown}. A new node starts with Node.create; one that "
                "has lost its file needs a new session"
            ) from None
        raise StorageError(f"cannot use the node file {shown}: {error}; nothing was sent") from None


def _damaged(path: PathLike) -> StorageError:
    return StorageError(f"the node file {path} is damaged; start a new session, not from a backup")
