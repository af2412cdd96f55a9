"""How many neighbours a sparse graph needs (Bell et al. 2020). All arithmetic is exact, so
that every party gets the same answer."""

from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from math import comb, floor

from .._base.checks import fraction, whole
from .._base.errors import UsageError
from .._base.limits import MAX_NODES
from .._native.shamir import MAX_HOLDERS

PRIVACY_BITS = 40
CORRECTNESS_BITS = 20


@dataclass(frozen=True, kw_only=True)
class SparseGraph:
    """A session option: masks and shares go to a few neighbours, not to the whole cohort.

    `corrupt` and `dropping` are the fractions of a cohort to withstand. The graph protects
    against an aggregator that follows the protocol, not against one that lies.
    """

    corrupt: float
    dropping: float

    def __post_init__(self) -> None:
        corrupt, dropping = self._fractions
        if corrupt + dropping >= 1:
            raise UsageError("corrupt and dropping must add up to less than 1")
        object.__setattr__(self, "corrupt", float(corrupt))
        object.__setattr__(self, "dropping", float(dropping))

    @property
    def _fractions(self) -> tuple[Fraction, Fraction]:
        return fraction("corrupt", self.corrupt), fraction("dropping", self.dropping)

    def parameters(self, nodes: int) -> tuple[int, int]:
        """Return (k, t) for a cohort: each node's neighbours, and the shares that give a seed."""
        nodes = whole("nodes", nodes, 2, MAX_NODES)
        corrupt, dropping = (floor(share * nodes) for share in self._fractions)
        return _parameters(nodes, corrupt, dropping)


@lru_cache(maxsize=64)
def _parameters(nodes: int, corrupt: int, dropping: int) -> tuple[int, int]:
    # Each of the two ways in which privacy can fail gets half of its budget.
    privacy, correctness = 2 ** (PRIVACY_BITS + 1), 2**CORRECTNESS_BITS
    for k in (*range(2, min(nodes - 1, MAX_HOLDERS + 1), 2), nodes - 1):
        # The honest survivors split only if the ring has two separate runs of k/2 bad nodes.
        placements = nodes * (nodes - k - 1) // 2
        if k > MAX_HOLDERS or placements * comb(corrupt + dropping, k) * privacy >= comb(nodes, k):
            continue
        draws = comb(nodes - 1, k)
        exposed = _tail(nodes - 1, corrupt, k)
        t = next(t for t in range(1, k + 2) if nodes * exposed[t] * privacy < draws)
        if t <= k and nodes * _tail(nodes - 1, dropping, k)[k - t + 1] * correctness < draws:
            return k, t
    raise UsageError(
        f"no graph of up to {MAX_HOLDERS} neighbours withstands {corrupt} corrupt and {dropping} "
        f"dropping nodes out of {nodes}; lower either fraction"
    )


def _tail(population: int, marked: int, draws: int) -> list[int]:
    """Entry i counts the ways to draw at least i marked ones: a hypergeometric tail."""
    ways = (comb(marked, i) * comb(population - marked, draws - i) for i in range(draws, -1, -1))
    return [*reversed(list(accumulate(ways))), 0]
