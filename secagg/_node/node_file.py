"""A node's SQLite file: who it is, its session and rules, and all that it has sent.

This file is what keeps a round to one upload: of all inserts for one round and tag, SQLite lets one
succeed. That rests on SQLite's locks, which are not safe on a network file system.

Each call opens its own connection, so a `NodeFile` is safe across threads and forks. Each change
is one transaction. A file of format 1 is read as it is, and becomes format 2 at its first change.
A session with a handshake has a file of format 3, which also holds that handshake's keys.
"""

import json
import sqlite3
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._base.errors import PeerError, SecaggError, StorageError
from .._base.files import PathLike, as_path, new_file
from .._codec import wire
from .._codec.kinds import Kind, expect
from .._protocol.identity import Identity, PublicIdentity
from .._protocol.session import Session, digest_of
from . import key_store, log
from .database import DRAFT, Work, connected, pragma, transaction
from .key_store import HandshakeKeys
from .log import Release, Sent
from .rules import Rules, rules_fields, rules_from_fields

T = TypeVar("T")

_FORMAT_1 = f"""
{DRAFT}
PRAGMA application_id = {Kind.NODE_FILE.application_id};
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
# New files take these steps too, so there is one schema, and the migration is always in use.
_TO_FORMAT_2 = (
    "ALTER TABLE node ADD COLUMN rules TEXT",
    "ALTER TABLE node ADD COLUMN key_file TEXT",
    "ALTER TABLE rounds ADD COLUMN token BLOB",
    "ALTER TABLE rounds ADD COLUMN sizes BLOB",
    "ALTER TABLE rounds ADD COLUMN second_token BLOB",
    "ALTER TABLE rounds ADD COLUMN plan TEXT",
    "ALTER TABLE rounds ADD COLUMN later_sum TEXT",
    "ALTER TABLE rounds ADD COLUMN earlier BLOB",
    "ALTER TABLE rounds ADD COLUMN local_noise INTEGER",
    "ALTER TABLE rounds ADD COLUMN failed INTEGER",
    "CREATE UNIQUE INDEX later_sums ON rounds (earlier, later_sum)",
    *log.TABLES,
    "PRAGMA user_version = 2",
)


class SpentRound(NamedTuple):
    """A row of `rounds`. `cohort` and `survivors` are bitmaps."""

    round: int
    tag: str
    digest: bytes
    cohort: bytes
    survivors: bytes | None = None
    signature_reply: bytes | None = None
    shares_reply: bytes | None = None
    token: bytes | None = None
    sizes: bytes | None = None
    second_token: bytes | None = None
    plan: str | None = None
    later_sum: str | None = None
    earlier: bytes | None = None  # under rules: the request that trained a later sum's update
    local_noise: bool | None = None
    failed: bool | None = None


class NodeFile:
    """Where the private keys stay in their `key_file`, `identity` is just the public half."""

    def __init__(
        self,
        path: Path,
        identity: Identity | PublicIdentity,
        session: Session,
        rules: Rules | None,
        key_file: Path | None,
    ) -> None:
        self.path, self.identity, self.session = path.absolute(), identity, session
        self.rules, self.key_file = rules, key_file
        self.public = identity.public if isinstance(identity, Identity) else identity
        # The checksums that end both, by which each call sees that the file is still this node's.
        self._owner = (identity.to_bytes()[-wire.DIGEST_BYTES :], digest_of(session))

    @classmethod
    def create(
        cls,
        path: PathLike,
        identity: Identity | PublicIdentity,
        session: Session,
        rules: Rules | None,
        key_file: Path | None = None,
    ) -> "NodeFile":
        key_path = None if key_file is None else str(key_file)
        row = (identity.to_bytes(), session.to_bytes(), _stored(rules), key_path)

        def fill(database: sqlite3.Connection) -> None:
            database.executescript(_FORMAT_1)
            _migrate(database)
            if session.handshake:
                database.execute(key_store.TABLE)
                database.execute("PRAGMA user_version = 3")
            database.execute("INSERT INTO node VALUES (?, ?, ?, ?)", row)

        with new_file(path, private=True) as draft:
            connected(draft, fill, partial(_unusable, draft, path))
        return cls(as_path(path), identity, session, rules, key_file)

    @classmethod
    def open(cls, path: PathLike) -> "NodeFile":
        def read(database: sqlite3.Connection) -> Any:
            if pragma(database, "application_id") != Kind.NODE_FILE.application_id:
                raise StorageError(f"{path} is no node file; make one with Node.create")
            _version(database, path)
            return database.execute("SELECT * FROM node").fetchone()

        row = connected(as_path(path), read, partial(_unusable, as_path(path), path))
        try:
            identity, session, *added = row
            rules, key_file = added or (None, None)
            kind, _ = expect(identity, Kind.IDENTITY, Kind.PUBLIC_IDENTITY)
            return cls(
                as_path(path),
                (Identity if kind is Kind.IDENTITY else PublicIdentity).from_bytes(identity),
                Session.from_bytes(session),
                None if rules is None else rules_from_fields(json.loads(rules)),
                None if key_file is None else Path(key_file),
            )
        except (SecaggError, TypeError, ValueError, LookupError, AttributeError):
            raise _damaged(path) from None

    def replace_rules(self, rules: Rules | None) -> None:
        query = "UPDATE node SET rules = ?"
        self._write(lambda database: database.execute(query, (_stored(rules),)))
        self.rules = rules

    def round_count(self) -> int:
        return int(self._first_row("SELECT count(*) FROM rounds")[0])

    def last_round(self) -> int:
        """The highest number of a spent round, or -1."""
        return int(self._first_row("SELECT coalesce(max(round), -1) FROM rounds")[0])

    def is_spent(self, round_number: int, tag: str) -> bool:
        query = "SELECT count(*) FROM rounds WHERE round = ? AND tag = ?"
        return bool(self._first_row(query, round_number, tag)[0])

    def has_joined(self, later_sum: str, earlier: bytes) -> bool:
        query = "SELECT 1 FROM rounds WHERE earlier = ? AND later_sum = ?"

        def read(database: sqlite3.Connection) -> bool:
            if _version(database, self.path) == 1:  # It knows no later sums.
                return False
            return database.execute(query, (earlier, later_sum)).fetchone() is not None

        return self._read(read)

    def find(self, digest: bytes) -> SpentRound | None:
        """The round in which this node uploaded for that request, if it did."""
        return self._read(lambda database: self._find(database, digest))

    def last_upload_of(self, tensors: Collection[str]) -> bytes | None:
        try:
            return self._read(lambda database: log.last_upload_of(database, tensors))
        except (TypeError, ValueError):
            raise _damaged(self.path) from None

    def releases(self) -> list[Release]:
        def read(database: sqlite3.Connection) -> list[Release]:
            return log.read(database, self.session) if _version(database, self.path) > 1 else []

        try:
            return self._read(read)
        except (TypeError, ValueError, LookupError):
            raise _damaged(self.path) from None

    def handshakes(self) -> list[HandshakeKeys]:
        """The keys that the node holds. Those that have grown too old are erased first."""
        if not self.session.handshake:
            return []
        found = self._read(self._read_keys)
        if any(map(self._is_too_old, found)):
            return self.change_keys(lambda stored: list(stored.values()))
        return found

    def change_keys(self, change: Callable[[dict[bytes, HandshakeKeys]], T]) -> T:
        """In one transaction, have `change` work on the keys, which it gets by handshake id."""

        def rewrite(database: sqlite3.Connection) -> T:
            found = self._read_keys(database)
            stored = {keys.id: keys for keys in found if not self._is_too_old(keys)}
            result = change(stored)
            key_store.write(database, list(stored.values()))
            return result

        return self._write(rewrite)

    def erase_old_keys(self) -> None:
        self.handshakes()

    def erase_keys(self) -> None:
        if self.session.handshake:
            self._write(lambda database: key_store.write(database, []))

    def spend(self, record: SpentRound, sent: Sent, transcript: bytes = b"") -> bool:
        """Record a round durably. Of all calls for one round and tag, one returns True.

        A message that rests on a handshake's keys gives its `transcript`, which must be current.
        """
        query = f"INSERT OR IGNORE INTO rounds VALUES ({', '.join('?' * len(record))})"

        def insert(database: sqlite3.Connection) -> bool:
            key_store.check_current(database, transcript)
            if not database.execute(query, record).rowcount:
                return False
            log.append(database, record.digest, sent)
            return True

        return self._write(insert)

    def spend_second_sum(self, digest: bytes, sent: Sent, transcript: bytes) -> bool:
        """True once for a request, and only if `sent.cohort` is the first list that it got."""
        query = """
            UPDATE rounds SET survivors = :list, second_token = :token
            WHERE digest = :digest AND second_token IS NULL AND coalesce(survivors, :list) = :list
        """
        values = {"list": sent.cohort, "token": sent.token, "digest": digest}

        def update(database: sqlite3.Connection) -> bool:
            key_store.check_current(database, transcript)
            if not database.execute(query, values).rowcount:
                return False
            log.append(database, digest, sent)
            return True

        return self._write(update)

    def unspend(self, token: bytes) -> None:
        """Take back the upload or second sum with this token, of which no byte has left."""

        def undo(database: sqlite3.Connection) -> None:
            # Another process may have signed a list since. That must never be forgotten.
            upload = "DELETE FROM rounds WHERE token = ? AND survivors IS NULL"
            second_sum = "UPDATE rounds SET second_token = NULL WHERE second_token = ?"
            for query in (upload, second_sum):
                if database.execute(query, (token,)).rowcount:
                    database.execute("DELETE FROM log WHERE token = ?", (token,))

        self._write(undo)

    def keep_list(self, digest: bytes, survivors: bytes) -> SpentRound:
        """The first list stays. The caller must compare the returned one with its own."""
        return self._keep(digest, survivors, "survivors", survivors, None)

    def keep_signature(self, digest: bytes, survivors: bytes, reply: bytes) -> SpentRound:
        """As `keep_list`, with the first reply that signs it."""
        sent = Sent("signature", survivors, len(reply))
        return self._keep(digest, survivors, "signature_reply", reply, sent)

    def keep_shares(self, digest: bytes, survivors: bytes, reply: bytes) -> SpentRound:
        sent = Sent("shares", survivors, len(reply))
        return self._keep(digest, survivors, "shares_reply", reply, sent)

    def _keep(
        self, digest: bytes, survivors: bytes, column: str, value: bytes, sent: Sent | None
    ) -> SpentRound:
        query = f"""
            UPDATE rounds SET survivors = :list, {column} = :value
            WHERE digest = :digest AND {column} IS NULL AND coalesce(survivors, :list) = :list
        """
        values = {"list": survivors, "value": value, "digest": digest}

        def update(database: sqlite3.Connection) -> SpentRound:
            if database.execute(query, values).rowcount and sent:
                log.append(database, digest, sent)
            record = self._find(database, digest)
            if record is None:
                raise _damaged(self.path)
            return record

        return self._write(update)

    def _find(self, database: sqlite3.Connection, digest: bytes) -> SpentRound | None:
        row = database.execute("SELECT * FROM rounds WHERE digest = ?", (digest,)).fetchone()
        if row is None:
            return None
        if len(row) > len(SpentRound._fields):
            raise _damaged(self.path)
        record = SpentRound(*row)
        blobs = (record.survivors, record.signature_reply, record.shares_reply, record.sizes)
        if not isinstance(record.cohort, bytes) or not all(
            isinstance(blob, bytes | None) for blob in blobs
        ):
            raise _damaged(self.path)
        return None if record.failed else record

    def _read_keys(self, database: sqlite3.Connection) -> list[HandshakeKeys]:
        found = key_store.read(database)
        if not all(keys.is_whole(len(self.session.nodes)) for keys in found):
            raise _damaged(self.path)
        return found

    def _is_too_old(self, keys: HandshakeKeys) -> bool:
        return keys.is_older_than((self.rules or Rules).max_key_days)

    def _first_row(self, query: str, *values: object) -> Any:
        return self._read(lambda database: database.execute(query, values).fetchone())

    def _read(self, work: Work[T]) -> T:
        return self._transaction(work, changes=False)

    def _write(self, work: Work[T]) -> T:
        return self._transaction(work, changes=True)

    def _transaction(self, work: Work[T], *, changes: bool) -> T:
        def checked(database: sqlite3.Connection) -> T:
            checksums = "SELECT substr(identity, -32), substr(session, -32) FROM node"
            if database.execute(checksums).fetchone() != self._owner:
                raise StorageError(f"{self.path} now holds another node; put the right file back")
            if changes and _version(database, self.path) == 1:
                _migrate(database)
            return work(database)

        unusable = partial(_unusable, self.path, self.path)
        return transaction(self.path, checked, unusable, changes=changes)


def _migrate(database: sqlite3.Connection) -> None:
    for statement in _TO_FORMAT_2:
        database.execute(statement)


def _version(database: sqlite3.Connection, path: PathLike) -> int:
    version = pragma(database, "user_version")
    try:
        Kind.NODE_FILE.check_version(version)
    except PeerError as error:
        raise StorageError(f"cannot use {path}: {error}") from None
    return version


def _stored(rules: Rules | None) -> str | None:
    return None if rules is None else json.dumps(rules_fields(rules))


def _unusable(path: Path, shown: PathLike, error: Exception) -> StorageError:
    if not path.exists():
        return StorageError(
            f"there is no node file at {shown}. A new node starts with Node.create; one that "
            "has lost its file needs a new session"
        )
    return StorageError(f"cannot use the node file {shown}: {error}; nothing was sent")


def _damaged(path: PathLike) -> StorageError:
    return StorageError(f"the node file {path} is damaged; start a new session, not from a backup")
