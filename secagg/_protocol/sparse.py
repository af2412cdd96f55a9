"""How many neighbours a sparse graph needs (Bell et al. 2020). All arithmetic is exact, so
that every party gets the same answer."""

from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from math import comb, floor
from typing import NamedTuple, NoReturn

from .._base.checks import fraction, whole
from .._base.errors import UsageError
from .._base.limits import MAX_DENSE_NODES, MAX_NODES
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
        corrupt, dropping = fractions_of(self)
        if corrupt + dropping >= 1:
            raise UsageError("corrupt and dropping must add up to less than 1")
        object.__setattr__(self, "corrupt", float(corrupt))
        object.__setattr__(self, "dropping", float(dropping))

    def parameters(self, nodes: int) -> tuple[int, int]:
        """Return (k, t) for a cohort: each node's neighbours, and the shares that give a seed.

        A session's `threshold` or `colluders` may raise both.
        """
        nodes = whole("nodes", nodes, 2, MAX_NODES)
        found = sharing(nodes, *counts_of(self, nodes), None)
        return found.degree, found.share_threshold


class Sharing(NamedTuple):
    degree: int
    holder_count: int  # the neighbours or, if that is one more, the node itself too
    share_threshold: int


def fractions_of(graph: SparseGraph) -> tuple[Fraction, Fraction]:
    return fraction("corrupt", graph.corrupt), fraction("dropping", graph.dropping)


def counts_of(graph: SparseGraph, nodes: int) -> tuple[int, int]:
    """How many of a cohort may be corrupt, and how many may drop out."""
    corrupt, dropping = fractions_of(graph)
    return floor(corrupt * nodes), floor(dropping * nodes)


def sharing(nodes: int, corrupt: int, dropping: int, threshold: Fraction | None) -> Sharing:
    """No seed rests on one share, nor on less than the threshold's share of a neighbourhood."""
    share = threshold or Fraction(0)
    if found := _search(nodes, corrupt, dropping, 2, share):
        return found
    # No graph has such a t and survives all the dropouts too. Privacy comes first.
    if nodes <= MAX_DENSE_NODES:
        return Sharing(nodes - 1, nodes, max(2, corrupt + 1, floor(share * nodes) + 1))
    k, _, t = _search(nodes, corrupt, dropping, 2, Fraction(0)) or _refuse(nodes, corrupt, dropping)
    return Sharing(k, k, min(k, max(t, floor(share * (k + 1)) + 1)))


def sharing_in_format_1(nodes: int, corrupt: int, dropping: int) -> Sharing:
    return _search(nodes, corrupt, dropping, 1, Fraction(0)) or _refuse(nodes, corrupt, dropping)


@lru_cache(maxsize=64)
def _search(nodes: int, corrupt: int, dropping: int, least: int, share: Fraction) -> Sharing | None:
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
        t = max(t, least, floor(share * (k + 1)) + 1)
        if t <= k and nodes * _tail(nodes - 1, dropping, k)[k - t + 1] * correctness < draws:
            return Sharing(k, k, t)
    return None


def _refuse(nodes: int, corrupt: int, dropping: int) -> NoReturn:
    raise UsageError(
        f"no graph of up to {MAX_HOLDERS} neighbours withstands {corrupt} corrupt and {dropping} "
        f"dropping nodes out of {nodes}; lower either fraction"
    )


def _tail(population: int, marked: int, draws: int) -> list[int]:
    """Entry i counts the ways to draw at least i marked ones: a hypergeometric tail."""
    ways = (comb(marked, i) * comb(population - marked, draws - i) for i in range(draws, -1, -1))
    return [*reversed(list(accumulate(ways))), 0]
