"""A site's privacy budget, and the SQLite file that holds all that it has spent.

The file outlives sessions, and only ever grows. It keeps each release's noise and not its
epsilon, so the figure can be worked out again at any delta. Each call opens its own connection.
"""

import secrets
import sqlite3
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

from .._base.checks import real
from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import PathLike, as_path, new_file
from .._codec.kinds import Kind
from .accounting import Cost, Unit, checked_delta, epsilon_of
from .database import DRAFT, Work, connected, pragma, transaction

APPLICATION_ID = Kind.LEDGER.application_id
VERSION = Kind.LEDGER.versions[-1]

T = TypeVar("T")

_SCHEMA = f"""
{DRAFT}
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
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
_COSTS = """
SELECT form, multiplier, sum(steps), sample_rate, shares, deviation, words FROM entries
GROUP BY form, multiplier, sample_rate, shares, deviation, words
"""


class LedgerEntry(NamedTuple):
    time: str
    purpose: str
    cost: Cost


@dataclass(frozen=True)
class Budget:
    """The most privacy that a site will ever spend: `epsilon` at `delta`, for a row or the site.

    `ledger` is the file that counts it, and is made if there is none. Keep one for each data
    set, for as long as the data exist: a new ledger starts at zero.
    """

    epsilon: float
    delta: float
    ledger: PathLike
    unit: Unit = "row"
    _ledger_id: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_fields()
        path = as_path(self.ledger)
        _create_if_missing(path)
        object.__setattr__(self, "_ledger_id", _transaction(path, _id_of))

    @property
    def spent(self) -> float:
        """The epsilon of all that the ledger holds, at this budget's delta."""
        costs = self._transaction(partial(_costs, path=self.ledger))
        return epsilon_of(costs, self.delta, self.unit)

    def entries(self) -> list[LedgerEntry]:
        """Each release, oldest first: its `time` in UTC, its `purpose`, and its noise."""
        return self._transaction(partial(_entries, path=self.ledger))

    def check(self, cost: Cost) -> float:
        """Return what `debit` would return, or raise its `PeerError`. Nothing is written."""
        return self._transaction(partial(self._total_with, cost))

    def debit(self, cost: Cost, purpose: str) -> float:
        """Record a release durably before it leaves, or raise `PeerError`. Returns `spent`."""

        def insert(database: sqlite3.Connection) -> float:
            total = self._total_with(cost, database)
            _insert(database, cost, purpose)
            return total

        return self._transaction(insert, changes=True)

    def _check_fields(self) -> None:
        object.__setattr__(self, "epsilon", real("epsilon", self.epsilon, above=True))
        object.__setattr__(self, "delta", checked_delta(self.delta))
        object.__setattr__(self, "ledger", as_path(self.ledger).absolute())
        if self.unit not in get_args(Unit):
            raise UsageError('unit must be "row" or "site"')

    def _total_with(self, cost: Cost, database: sqlite3.Connection) -> float:
        if self.unit == "site" and cost.form != "update":
            raise PeerError(
                "the node's budget protects the whole site, and DP-SGD protects rows only; "
                "put Noise on the whole update"
            )
        total = epsilon_of([*_costs(database, self.ledger), cost], self.delta, self.unit)
        if not total <= self.epsilon:
            raise PeerError(
                f"this would take the node's epsilon to {total:.4g}, past its budget of "
                f"{self.epsilon:g} for a {self.unit}; ask for more noise or fewer steps, or stop"
            )
        return total

    def _transaction(self, work: Work[T], *, changes: bool = False) -> T:
        def checked(database: sqlite3.Connection) -> T:
            if _id_of(database) != self._ledger_id:
                raise StorageError(f"{self.ledger} is now another ledger; put the right file back")
            return work(database)

        return _transaction(self.ledger, checked, changes=changes)


def budget_fields(budget: Budget) -> dict[str, Any]:
    """The budget as JSON values, which name its very ledger and not just the path."""
    return {**vars(budget), "ledger": str(budget.ledger)}


def budget_from_fields(fields: Mapping[str, Any]) -> Budget:
    """Unlike `Budget(...)` this makes no ledger, so one that was lost does not start at zero."""
    budget = object.__new__(Budget)
    for name in ("epsilon", "delta", "ledger", "unit", "_ledger_id"):
        object.__setattr__(budget, name, fields[name])
    budget._check_fields()
    return budget


def read_ledger(path: PathLike) -> list[LedgerEntry]:
    return _transaction(path, partial(_entries, path=path))


def record(path: PathLike, cost: Cost, purpose: str) -> None:
    """Count a release for a site that has set no budget, and so refuses none."""
    _create_if_missing(as_path(path))
    _transaction(path, partial(_insert, cost=cost, purpose=purpose), changes=True)


def _insert(database: sqlite3.Connection, cost: Cost, purpose: str) -> None:
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    query = "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
    database.execute(query, (now, purpose, *astuple(cost)))


def _costs(database: sqlite3.Connection, path: PathLike) -> list[Cost]:
    return [_cost(row, path) for row in database.execute(_COSTS)]


def _entries(database: sqlite3.Connection, path: PathLike) -> list[LedgerEntry]:
    rows = database.execute("SELECT * FROM entries ORDER BY rowid")
    return [LedgerEntry(time, purpose, _cost(rest, path)) for time, purpose, *rest in rows]


def _cost(row: Any, path: PathLike) -> Cost:
    try:
        return Cost(*row)
    except (UsageError, TypeError):
        raise StorageError(f"the ledger {path} is damaged, and cannot tell what is spent") from None


def _id_of(database: sqlite3.Connection) -> Any:
    return database.execute("SELECT max(id) FROM ledger").fetchone()[0]


def _create_if_missing(path: Path) -> None:
    def fill(database: sqlite3.Connection) -> None:
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO ledger VALUES (?)", (secrets.token_hex(16),))

    if path.exists():
        return
    try:
        with new_file(path, private=True) as draft:
            connected(draft, fill, partial(_unusable, draft))
    except StorageError:
        if not path.exists():  # Otherwise another process was first.
            raise


def _transaction(path: PathLike, work: Work[T], *, changes: bool = False) -> T:
    def checked(database: sqlite3.Connection) -> T:
        if pragma(database, "application_id") != APPLICATION_ID:
            raise StorageError(f"{path} is no privacy ledger; give the budget a file of its own")
        if (version := pragma(database, "user_version")) != VERSION:
            raise StorageError(f"the ledger {path} has format version {version}; upgrade secagg")
        return work(database)

    return transaction(as_path(path), checked, partial(_unusable, as_path(path)), changes=changes)


def _unusable(path: Path, error: Exception) -> StorageError:
    if not path.exists():
        return StorageError(
            f"the ledger {path} is gone; put it back, as a new one would forget what is spent"
        )
    return StorageError(f"cannot use the ledger {path}: {error}; nothing was sent")
