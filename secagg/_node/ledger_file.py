"""A ledger's SQLite file: a list of releases that only grows, and a checksummed summary of it.

The summary holds the steps spent for each kind of cost. Epsilon is worked out from the summary,
so a round takes no longer in a long ledger than in a short one. Damage cannot lower that epsilon:
a summary that has changed fails its checksum, and nothing is ever subtracted from one.

Every use checks the summary, the newest entry and the file's length. `entries` also checks all
older entries, against a chain of hashes in the summary. Entries beyond those that the summary
covers are added to it, which can only raise epsilon. That is also how a file of version 2 is read:
it has no summary, and gets one when it is next opened for changes.

The checksums find accidents. They have no key, so they do not stop someone who may write to the
file, and they cannot tell that the whole file was replaced by an older copy.
"""

import json
import secrets
import sqlite3
import struct
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, field
from datetime import datetime, timezone
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import new_file
from .._base.openssl import new_sha256
from .._codec import wire
from .._codec.kinds import Kind
from .accounting import Cost, CostTotals, one_step_of
from .database import DRAFT, connected, pragma, transaction

T = TypeVar("T")
_Fetched = tuple[Any, ...]  # a row of the table `entries`, or some of its columns

_FORMAT_2 = f"""
{DRAFT}
PRAGMA application_id = {Kind.LEDGER.application_id};
PRAGMA user_version = 2;
CREATE TABLE ledger (id TEXT NOT NULL);
CREATE TABLE entries (
    time TEXT NOT NULL,
    purpose TEXT NOT NULL,
    form TEXT NOT NULL,
    multiplier REAL NOT NULL,
    steps INTEGER NOT NULL,
    sample_rate REAL NOT NULL,
    shares INTEGER NOT NULL,
    deviation REAL NOT NULL,
    words INTEGER NOT NULL
);
"""
_TO_FORMAT_3 = (
    "CREATE TABLE summary (content TEXT NOT NULL, checksum BLOB NOT NULL)",
    "PRAGMA user_version = 3",
)
_COST_COLUMNS = slice(3, None)  # An entry is read as its `rowid`, time and purpose, then its cost.
_TEXT_LENGTHS = struct.Struct("<II")  # of an entry's time and purpose
_COST_NUMBERS = struct.Struct("<dQdQdQ")  # the fields of a `Cost` after its form
_NO_HASH = bytes(wire.DIGEST_BYTES)


class LedgerEntry(NamedTuple):
    time: str
    purpose: str
    cost: Cost


class _Damaged(Exception):
    """Says what is wrong with a file. `use` turns it into a `StorageError` that names the file."""


@dataclass
class _Summary:
    """What the first `count` entries of a ledger come to."""

    count: int = 0
    chain: bytes = _NO_HASH  # a hash of all of them, in order
    previous: bytes = _NO_HASH  # the chain before the last of them, with which to check that one
    totals: CostTotals = field(default_factory=Counter)

    def add(self, rows: list[_Fetched]) -> None:
        """Take in the next entries."""
        for row in rows:
            if row[0] != self.count + 1:
                raise _Damaged(f"entry {self.count + 1} is missing")
            self.count += 1
            self.previous, self.chain = self.chain, _next_hash(self.chain, row)
        for columns, times in Counter(row[_COST_COLUMNS] for row in rows).items():
            cost = _read_cost(columns)
            self.totals[one_step_of(cost)] += times * cost.steps

    def to_json(self) -> str:
        return json.dumps(
            {
                "count": self.count,
                "chain": self.chain.hex(),
                "previous": self.previous.hex(),
                "totals": [[astuple(kind), steps] for kind, steps in self.totals.items()],
            }
        )

    @classmethod
    def from_json(cls, content: str) -> "_Summary":
        fields = json.loads(content)
        totals = Counter({_read_cost(kind): steps for kind, steps in fields["totals"]})
        chain, previous = bytes.fromhex(fields["chain"]), bytes.fromhex(fields["previous"])
        return cls(fields["count"], chain, previous, totals)


class OpenLedger:
    """A ledger within one transaction. Its summary is checked, and covers every entry."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.id = self._read_id()
        self._has_summary = pragma(database, "user_version") >= 3
        if self._has_summary:
            self._summary = self._read_summary()
            self._check_newest_entry()
        else:
            self._check_that_there_is_no_summary()
            self._summary = _Summary()
        self._stored_count = self._summary.count
        self._summary.add(self._rows_after(self._summary.count))

    @property
    def totals(self) -> CostTotals:
        return self._summary.totals

    def entries(self) -> list[LedgerEntry]:
        """All entries, oldest first, once they are found to be what the summary was made from."""
        rows = self._rows_after(0)
        recomputed = _Summary()
        recomputed.add(rows)
        if recomputed != self._summary:
            raise _Damaged("an entry has changed since it was written")
        return [LedgerEntry(time, purpose, _read_cost(cost)) for _, time, purpose, *cost in rows]

    def append(self, cost: Cost, purpose: str) -> None:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        insert = "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._database.execute(insert, (now, purpose, *astuple(cost)))
        self._summary.add(self._rows_after(self._summary.count))

    def store_summary(self) -> None:
        """Bring the file's summary up to date. The file is then of version 3."""
        if self._has_summary and self._stored_count == self._summary.count:
            return
        if not self._has_summary:
            for statement in _TO_FORMAT_3:
                self._database.execute(statement)
        content = self._summary.to_json()
        row = (content, self._checksum(content))
        self._database.execute("DELETE FROM summary")
        self._database.execute("INSERT INTO summary VALUES (?, ?)", row)

    def _read_id(self) -> str:
        match self._database.execute("SELECT id FROM ledger").fetchall():
            case [(str(ledger_id),)]:
                return ledger_id
        raise _Damaged("its id is missing")

    def _read_summary(self) -> _Summary:
        match self._database.execute("SELECT content, checksum FROM summary").fetchall():
            case [(str(content), checksum)] if checksum == self._checksum(content):
                return _Summary.from_json(content)
        raise _Damaged("its totals do not match their checksum")

    def _checksum(self, content: str) -> bytes:
        return wire.sha256(wire.text(self.id), content.encode())

    def _check_newest_entry(self) -> None:
        count = self._summary.count
        if count == 0:
            return
        query = "SELECT rowid, * FROM entries WHERE rowid = ?"
        row = self._database.execute(query, (count,)).fetchone()
        if row is None or _next_hash(self._summary.previous, row) != self._summary.chain:
            raise _Damaged(f"entry {count} is missing or has changed")

    def _check_that_there_is_no_summary(self) -> None:
        """One flipped bit turns version 3 into version 2, whose entries are taken on trust."""
        query = "SELECT 1 FROM sqlite_master WHERE name = 'summary'"
        if self._database.execute(query).fetchone():
            raise _Damaged("its version does not match its tables")

    def _rows_after(self, count: int) -> list[_Fetched]:
        query = "SELECT rowid, * FROM entries WHERE rowid > ? ORDER BY rowid"
        return self._database.execute(query, (count,)).fetchall()


def create_if_missing(path: Path, costs: Iterable[Cost] = (), purpose: str = "") -> None:
    """Make a ledger that starts with `costs`. It appears with all of them, or not at all."""

    def fill(database: sqlite3.Connection) -> None:
        database.executescript(_FORMAT_2)
        database.execute("INSERT INTO ledger VALUES (?)", (secrets.token_hex(16),))
        ledger = OpenLedger(database)
        for cost in costs:
            ledger.append(cost, purpose)
        ledger.store_summary()

    if path.exists():
        return
    try:
        with new_file(path, private=True) as draft:
            connected(draft, fill, partial(_unusable, draft))
    except StorageError:
        if not path.exists():  # Otherwise another process was first.
            raise


def use(path: Path, work: Callable[[OpenLedger], T], *, changes: bool = False) -> T:
    """Do `work` in one transaction. With `changes` it may append, and the summary is stored.

    A missing, foreign or damaged file raises `StorageError`.
    """

    def checked(database: sqlite3.Connection) -> T:
        _check_header(database, path)
        ledger = OpenLedger(database)
        result = work(ledger)
        if changes:
            ledger.store_summary()
        return result

    try:
        return transaction(path, checked, partial(_unusable, path), changes=changes)
    except _Damaged as damage:
        raise StorageError(
            f"the ledger {path} is damaged: {damage}. Nothing was sent. Put back a copy only if it "
            "holds every release so far, as an older or a new ledger would forget what is spent"
        ) from None


def _check_header(database: sqlite3.Connection, path: Path) -> None:
    if pragma(database, "application_id") != Kind.LEDGER.application_id:
        raise StorageError(f"{path} is no privacy ledger; give the budget a file of its own")
    try:
        Kind.LEDGER.check_version(pragma(database, "user_version"))
        size = path.stat().st_size
    except (PeerError, OSError) as error:
        raise _unusable(path, error) from None
    # SQLite reads the missing end of a last page as zeros, without an error.
    if size < pragma(database, "page_count") * pragma(database, "page_size"):
        raise _Damaged("its end is cut off")


def _read_cost(columns: Iterable[Any]) -> Cost:
    try:
        return Cost(*columns)
    except (UsageError, TypeError):
        raise _Damaged("an entry holds no valid cost") from None


@lru_cache(maxsize=1024)  # A ledger repeats a few costs many times, and checking one is slow.
def _encoded_cost(columns: _Fetched) -> bytes:
    form, *numbers = astuple(_read_cost(columns))
    return wire.text(form) + _COST_NUMBERS.pack(*numbers)


def _next_hash(chain: bytes, row: _Fetched) -> bytes:
    try:
        time, purpose = row[1].encode(), row[2].encode()
    except AttributeError:
        raise _Damaged("an entry's time or purpose is not text") from None
    lengths = _TEXT_LENGTHS.pack(len(time), len(purpose))
    cost = _encoded_cost(row[_COST_COLUMNS])
    return new_sha256(chain + lengths + time + purpose + cost).digest()


def _unusable(path: Path, error: Exception) -> StorageError:
    if not path.exists():
        return StorageError(
            f"the ledger {path} is gone; put it back, as a new one would forget what is spent"
        )
    return StorageError(f"cannot use the ledger {path}: {error}; nothing was sent")
