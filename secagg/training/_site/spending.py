"""The privacy that a node without a budget has spent. No request can lower the figure."""

from pathlib import Path

from ..._node.accounting import Cost, Unit, epsilon_of_totals
from ..._node.ledger import read_totals, record
from ..._node.ledger_file import create_if_missing
from .state import StateStore

NO_NOISE = Cost("local", 0.0)
LARGEST_DELTA = 1e-5  # At a delta near 1, any epsilon is true and none means anything.


class UnbudgetedLedger:
    """A ledger in the state folder. It starts with the first round that has noise."""

    def __init__(self, folder: Path, states: StateStore) -> None:
        self._path, self._states = folder / "spent.ledger", states

    def record(self, cost: Cost | None, purpose: str) -> None:
        """Count one round of training; None stands for one without noise."""
        if not self._path.exists():
            if cost is None:
                return  # The state counts its updates, so a later ledger will start with them.
            create_if_missing(self._path, self._earlier_costs(), "rounds before this ledger")
        record(self._path, cost or NO_NOISE, purpose)

    def epsilon(self, delta: float | None) -> float | None:
        """For the whole site if every round had `Noise`, else for a row. None before any noise."""
        if not self._path.exists():
            return None
        totals = read_totals(self._path)
        unit: Unit = "site" if all(kind.form == "update" for kind in totals) else "row"
        return epsilon_of_totals(totals, min(delta or LARGEST_DELTA, LARGEST_DELTA), unit)

    def _earlier_costs(self) -> list[Cost]:
        """A state counts its updates and, if release 0.1 made it, those that had noise."""
        longest: dict[str, list[Cost]] = {}
        for lineage, state in self._states.all():
            rows = state["privacy"].tolist() if "privacy" in state else []
            costs = [Cost("local", noise, int(steps), rate) for noise, rate, steps in rows]
            if _steps(costs) < int(state.get("updates", 0)):
                return [NO_NOISE]
            longest[lineage] = max(longest.get(lineage, []), costs, key=_steps)
        return [cost for costs in longest.values() for cost in costs]


def _steps(costs: list[Cost]) -> int:
    return sum(cost.steps for cost in costs)
