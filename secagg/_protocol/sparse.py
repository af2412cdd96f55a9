"""How many neighbours a sparse graph needs (Bell et al. 2020).

Nodes lie on a ring in a random order. Each has k neighbours, and t of their shares give its seeds.
This module finds the least k, and a t, for which three events are unlikely:

- The corrupt and the dropped nodes cut the ring in two, so that each part's sum can be opened.
- Some node has t corrupt neighbours, who can rebuild its seeds.
- Some node has fewer than t neighbours left, so that the round cannot finish.

The first two together have a chance under 2^-PRIVACY_BITS, and the third under
2^-CORRECTNESS_BITS. All arithmetic is exact, so that every party gets the same answer.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from math import comb, floor
from typing import NamedTuple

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

    Raises:
        UsageError: either is not a fraction, or they add up to 1 or more.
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

        Raises:
            UsageError: `nodes` is out of range, or no graph withstands these fractions.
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
    found = _search(nodes, corrupt, dropping, least_t=2, share=share)
    if found is not None:
        return found
    # No graph has such a t and survives all the dropouts too. Privacy comes first.
    if nodes <= MAX_DENSE_NODES:
        return Sharing(nodes - 1, nodes, max(2, corrupt + 1, floor(share * nodes) + 1))
    k, _, t = _smallest_graph(nodes, corrupt, dropping, least_t=2)
    t = max(t, floor(share * (k + 1)) + 1)
    return Sharing(k, k, min(k, t))


def sharing_in_format_1(nodes: int, corrupt: int, dropping: int) -> Sharing:
    """A stored session keeps the graph that it had, in which one share may give a seed."""
    return _smallest_graph(nodes, corrupt, dropping, least_t=1)


@lru_cache(maxsize=64)
def _search(
    nodes: int, corrupt: int, dropping: int, *, least_t: int, share: Fraction
) -> Sharing | None:
    """Each chance is a ratio of two counts, which are cross-multiplied to stay whole numbers."""
    # Each of the two ways in which privacy can fail gets half of the allowed chance.
    privacy, correctness = 2 ** (PRIVACY_BITS + 1), 2**CORRECTNESS_BITS
    # On a ring k is even. The last candidate is the complete graph.
    for k in (*range(2, nodes - 1, 2), nodes - 1):
        if k > MAX_HOLDERS:
            break
        # The honest survivors split only if the ring has two separate runs of k/2 bad nodes.
        placements = nodes * (nodes - k - 1) // 2
        if placements * comb(corrupt + dropping, k) * privacy >= comb(nodes, k):
            continue

        neighbourhoods = comb(nodes - 1, k)
        with_corrupt = _tail(nodes - 1, corrupt, k)
        t = 1
        while nodes * with_corrupt[t] * privacy >= neighbourhoods:
            t += 1
        t = max(t, least_t, floor(share * (k + 1)) + 1)
        if t > k:
            continue

        with_dropped = _tail(nodes - 1, dropping, k)
        if nodes * with_dropped[k - t + 1] * correctness < neighbourhoods:
            return Sharing(k, k, t)
    return None


def _smallest_graph(nodes: int, corrupt: int, dropping: int, *, least_t: int) -> Sharing:
    found = _search(nodes, corrupt, dropping, least_t=least_t, share=Fraction(0))
    if found is None:
        raise UsageError(
            f"no graph of up to {MAX_HOLDERS} neighbours withstands {corrupt} corrupt and "
            f"{dropping} dropping nodes out of {nodes}; lower either fraction"
        )
    return found


def _tail(population: int, marked: int, draws: int) -> list[int]:
    """Entry i counts the ways to draw at least i marked ones: a hypergeometric tail."""
    tail = [0] * (draws + 2)
    for i in range(draws, -1, -1):
        exactly_i = comb(marked, i) * comb(population - marked, draws - i)
        tail[i] = tail[i + 1] + exactly_i
    return tail
