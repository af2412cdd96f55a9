"""How a study on tables is trained. Messages name each setting by its flag in `secagg train`."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from .._base.checks import real
from .._base.errors import UsageError
from .._node.accounting import checked_delta

MEAN_STRATEGIES = ("fedavg", "fedavgm", "fedadam", "fedyogi")  # they need no other sum
STRATEGY_NAMES = (*MEAN_STRATEGIES, "scaffold", "clipped", "regsimagg")
DEFAULT_DELTA = 1e-5

OnNote = Callable[[str], None]
"""Is called with each thing that the user should know of: what was skipped, guessed or doubtful."""


def node_name(number: int) -> str:
    """Nodes are numbered, so a site's name reaches no file name and no cell that we write."""
    return f"site{number + 1}"


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """With `epsilon` the whole run is differentially private. `plan` is FILE.py[:CLASS].

    Raises UsageError for settings that are out of range, or that do not go together.
    """

    rounds: int = 20
    strategy: str = "fedavg"
    scheme: str = "lom"
    bits: int | None = None
    seed: int = 0
    plan: str | None = None
    held_out: float | Fraction = 0.2
    epochs: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    min_nodes: int = 3
    epsilon: float | None = None
    delta: float | None = None
    out: Path | None = None
    resume: bool = False

    def __post_init__(self) -> None:
        if self.resume and self.out is None:
            raise UsageError("--resume needs the --out of the run to go on with")
        if self.rounds < 1:
            raise UsageError("--rounds must be 1 or more")
        if not 0 < self.held_out < 1:
            raise UsageError("--held-out is a share between 0 and 1, such as 0.2")
        if self.is_private:
            self._check_private()
        elif self.delta is not None:
            raise UsageError("--delta goes with --epsilon")

    @property
    def is_private(self) -> bool:
        return self.epsilon is not None

    @property
    def delta_or_default(self) -> float:
        return DEFAULT_DELTA if self.delta is None else self.delta

    def _check_private(self) -> None:
        real("--epsilon", self.epsilon, 0, 1000, above=True)
        checked_delta(self.delta_or_default)
        if self.resume:
            raise UsageError("a run with --epsilon spends all of it, so it cannot be resumed")
        if self.epochs is not None or self.batch_size is not None:
            raise UsageError(
                "with --epsilon a round is one step over all rows; "
                "leave out --epochs and --batch-size"
            )
        if self.bits:
            raise UsageError("with --epsilon the noise sets the size of uploads; leave out --bits")
        if self.scheme == "plain":
            raise UsageError("--epsilon puts noise inside a secure sum; choose another --scheme")
        if self.strategy not in MEAN_STRATEGIES:
            raise UsageError(f"with --epsilon, --strategy is one of {', '.join(MEAN_STRATEGIES)}")
