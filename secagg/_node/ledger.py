"""A site's privacy budget, and the ledger that counts all that the site has spent.

A release is debited before it leaves. The check against the budget and the new entry are one
transaction, so processes that share a ledger cannot overspend it together, and a crash can only
count a release that was never sent.

The ledger outlives sessions. It keeps each release's noise and not its epsilon, so the figure can
be worked out again at any delta. `ledger_file.py` holds its format, and finds damage to it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from .._base.checks import real
from .._base.errors import PeerError, StorageError, UsageError
from .._base.files import PathLike, as_path
from . import ledger_file
from .accounting import Cost, CostTotals, Unit, checked_delta, epsilon_of_totals, totals_of
from .ledger_file import LedgerEntry as LedgerEntry
from .ledger_file import OpenLedger

T = TypeVar("T")


@dataclass(frozen=True)
class Budget:
    """The most privacy that a site will ever spend: `epsilon` at `delta`, for a row or the site.

    `ledger` is the file that counts it, and is made if there is none. Keep one for each data
    set, for as long as the data exist: a new ledger starts at zero.

    Raises:
        UsageError: `epsilon`, `delta` or `unit` is not valid.
        StorageError: the ledger cannot be made, is damaged, or is another kind of file.
    """

    epsilon: float
    delta: float
    ledger: PathLike
    unit: Unit = "row"
    _ledger_id: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_fields()
        path = as_path(self.ledger)
        ledger_file.create_if_missing(path)
        object.__setattr__(self, "_ledger_id", ledger_file.use(path, lambda ledger: ledger.id))

    @property
    def spent(self) -> float:
        """The epsilon of all that the ledger holds, at this budget's delta.

        Raises:
            StorageError: the ledger is gone, replaced or damaged.
        """
        totals = self._use_ledger(lambda ledger: ledger.totals)
        return epsilon_of_totals(totals, self.delta, self.unit)

    def entries(self) -> list[LedgerEntry]:
        """Each release, oldest first: its `time` in UTC, its `purpose`, and its noise.

        This reads and checks the whole ledger. The other calls need only its totals.

        Raises:
            StorageError: the ledger is gone or replaced, or any entry is lost or altered.
        """
        return self._use_ledger(OpenLedger.entries)

    def check(self, cost: Cost) -> float:
        """Return what `debit` would return. Nothing is written.

        Raises:
            PeerError: the budget does not allow this cost.
            StorageError: the ledger is gone, replaced or damaged.
        """
        return self._use_ledger(lambda ledger: self._epsilon_with(cost, ledger.totals))

    def debit(self, cost: Cost, purpose: str) -> float:
        """Record a release durably before it leaves, and return the new `spent`.

        Raises:
            PeerError: the budget does not allow this cost. Nothing is recorded.
            StorageError: the ledger is gone, replaced or damaged, or cannot be written.
        """

        def check_and_append(ledger: OpenLedger) -> float:
            epsilon = self._epsilon_with(cost, ledger.totals)
            ledger.append(cost, purpose)
            return epsilon

        return self._use_ledger(check_and_append, changes=True)

    def _check_fields(self) -> None:
        object.__setattr__(self, "epsilon", real("epsilon", self.epsilon, above=True))
        object.__setattr__(self, "delta", checked_delta(self.delta))
        object.__setattr__(self, "ledger", as_path(self.ledger).absolute())
        if self.unit not in get_args(Unit):
            raise UsageError('unit must be "row" or "site"')

    def _epsilon_with(self, cost: Cost, spent: CostTotals) -> float:
        if self.unit == "site" and cost.form != "update":
            raise PeerError(
                "the node's budget protects the whole site, and DP-SGD protects rows only; "
                "put Noise on the whole update"
            )
        epsilon = epsilon_of_totals(spent + totals_of([cost]), self.delta, self.unit)
        if not epsilon <= self.epsilon:  # Unlike `>`, this also refuses NaN.
            raise PeerError(
                f"this would take the node's epsilon to {epsilon:.4g}, past its budget of "
                f"{self.epsilon:g} for a {self.unit}; ask for more noise or fewer steps, or stop"
            )
        return epsilon

    def _use_ledger(self, work: Callable[[OpenLedger], T], *, changes: bool = False) -> T:
        def checked(ledger: OpenLedger) -> T:
            if ledger.id != self._ledger_id:
                raise StorageError(f"{self.ledger} is now another ledger; put the right file back")
            return work(ledger)

        return ledger_file.use(as_path(self.ledger), checked, changes=changes)


def ledger_id(budget: Budget) -> str:
    """The random id that the budget's ledger got when it was made."""
    return budget._ledger_id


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
    """Every entry, checked, for an audit. This takes longer as the ledger grows."""
    return ledger_file.use(as_path(path), OpenLedger.entries)


def read_totals(path: PathLike) -> CostTotals:
    """The steps spent for each kind of cost, for a site that counts them with `record`.

    If the file's summary lacks some entries, it is brought up to date, so they are read only once.
    """
    return ledger_file.use(as_path(path), lambda ledger: ledger.totals, changes=True)


def record(path: PathLike, cost: Cost, purpose: str) -> None:
    """Count a release for a site that has set no budget, and so refuses none."""
    ledger_file.create_if_missing(as_path(path))
    ledger_file.use(as_path(path), lambda ledger: ledger.append(cost, purpose), changes=True)
