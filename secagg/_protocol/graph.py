"""Who masks with whom in a cohort, who holds whose shares, and which nodes a sum may cover.

By default every node masks with every other. Under a `SparseGraph` the cohort is shuffled into a
ring, and each node masks with those nearest to it.

Each party builds the graph for itself, from the session and the cohort alone, so a request cannot
state a weaker one. A cohort is refused unless every sum that it could give covers whole groups and
at least two honest nodes. With a threshold on the complete graph, it is also refused if colluders
could get two different survivor lists signed: the difference of two sums could be one update.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from math import floor

import numpy as np

from .._base.checks import quoted
from .._base.errors import UsageError
from .._base.limits import MAX_DENSE_NODES
from .._codec import wire
from .agreement import Agreement, exact_threshold, format_of, roster_of
from .refusals import refusal
from .session import Session, id_of
from .sparse import Sharing, counts_of, sharing, sharing_in_format_1


class Graph:
    """Nodes are roster positions, listed in ascending order. Both relations are symmetric.

    Both sides build it for every request, so both refuse a cohort that the terms forbid.

    Attributes:
        degree: how many neighbours each node masks with.
        holder_count: how many nodes get shares of each node's seeds; 0 if nobody may drop out.
        share_threshold: how many of those shares give a seed; 0 if nobody may drop out.
        min_survivors: the fewest nodes that a sum may cover.
        honest_nodes: the fewest honest nodes in any sum.
    """

    def __init__(self, session: Session, cohort: Sequence[int]) -> None:
        size = len(cohort)
        if size < session.min_nodes:
            raise UsageError(
                f"a cohort of {size} is under the session's min_nodes of {session.min_nodes}"
            )
        if cohort[-1] >= len(session.nodes):
            raise UsageError("the cohort reaches beyond the roster")
        self.cohort = cohort
        self._roster = roster_of(session)
        self.groups = self._groups_in(session)

        threshold, corrupt = exact_threshold(session), session.colluders
        if session.sparse:
            declared_corrupt, dropping = counts_of(session.sparse, size)
            corrupt = max(corrupt, declared_corrupt)
            if format_of(session) == 1:
                shape = sharing_in_format_1(size, corrupt, dropping)
            else:
                shape = sharing(size, corrupt, dropping, threshold)
            fewest = size - dropping
            if threshold is not None:
                fewest = max(fewest, quorum(size, threshold, session.min_nodes))
        elif threshold is not None:
            shape = _complete_sharing(size, threshold)
            fewest = quorum(size, threshold, session.min_nodes)
        else:
            shape = Sharing(degree=size - 1, holder_count=0, share_threshold=0)
            fewest = size
        self.degree, self.holder_count, self.share_threshold = shape
        self.min_survivors = self._whole_size(max(fewest, self.share_threshold, session.min_nodes))
        self.honest_nodes = self.min_survivors - corrupt
        self._check_colluders(session)

        is_complete = self.degree == size - 1
        self._ring = [] if is_complete else _shuffled(session, cohort)
        self._places = {node: place for place, node in enumerate(self._ring)}

    @property
    def survives_dropouts(self) -> bool:
        return self.share_threshold > 0

    def check_counted(self, nodes: Collection[int]) -> None:
        """Refuse a survivor list, or the nodes of a second sum, that no sum may cover."""
        counted = frozenset(nodes)
        if not counted.issubset(self.cohort):
            raise refusal("the survivor list reaches beyond the cohort")
        if len(counted) < self.min_survivors:
            raise refusal(f"the survivor list has {len(counted)} nodes, not {self.min_survivors}")
        for group in self.groups:
            if not (counted.isdisjoint(group) or counted.issuperset(group)):
                names = quoted(self._roster.names(group))
                raise refusal(f"the survivor list holds only a part of the group [{names}]")

    def check_unsigned(self, node: int, nodes: Collection[int]) -> None:
        """As `check_counted`, for a list that `node` is to accept with nobody's signature."""
        self.check_counted(nodes)
        if len(set(self.holders(node)).intersection(nodes)) < self.share_threshold:
            raise refusal("the survivor list holds too few of this node's neighbours")

    def neighbours(self, node: int) -> list[int]:
        if not self._ring:
            return [other for other in self.cohort if other != node]
        place, reach = self._places[node], self.degree // 2
        nearby = (place + offset for offset in range(-reach, reach + 1) if offset != 0)
        return sorted(self._ring[each % len(self._ring)] for each in nearby)

    def holders(self, node: int) -> Sequence[int]:
        """Those who get shares of this node's seeds, and whose shares it gets."""
        if not self.survives_dropouts:
            return ()
        if self.holder_count > self.degree:  # the complete graph, where a node holds its own too
            return self.cohort
        return self.neighbours(node)

    def released_seeds(self, owner: int, survivors: frozenset[int]) -> list[tuple[int, int]]:
        """(place in the owner's list of seeds, partner) for each seed that unmasking needs.

        The self seed comes first, with the owner as its partner; then pair seeds with the dropped.
        """
        seeds = [(0, owner)]
        for place, neighbour in enumerate(self.neighbours(owner), start=1):
            if neighbour not in survivors:
                seeds.append((place, neighbour))
        return seeds

    def _groups_in(self, session: Session) -> tuple[tuple[int, ...], ...]:
        if not session.groups:
            return ()
        members, found = frozenset(self.cohort), []
        for names in session.groups:
            group = tuple(sorted(self._roster.positions[name] for name in names))
            if members.issuperset(group):
                found.append(group)
            elif not members.isdisjoint(group):
                raise UsageError(
                    f"the cohort holds only a part of the group [{quoted(names)}]; under these "
                    "terms it takes all of a group or none"
                )
        return tuple(sorted(found))

    def _whole_size(self, least: int) -> int:
        """The size of the smallest union of the cohort's groups that has `least` nodes or more."""
        if not self.groups:
            return least
        # A set of sizes, as the bits of a number: bit i is set if some union has i nodes.
        sizes = 1
        for group in self.groups:
            sizes |= sizes << len(group)
        large_enough = sizes >> least
        lowest_bit = large_enough & -large_enough
        return least + lowest_bit.bit_length() - 1

    def _check_colluders(self, session: Session) -> None:
        colluders, size, t = session.colluders, len(self.cohort), self.share_threshold
        if self.min_survivors < colluders + 2:
            raise UsageError(
                f"a sum over this cohort may cover just {self.min_survivors} nodes, and with "
                f"colluders={colluders} it needs {colluders + 2}; choose a larger cohort"
            )
        # Two lists with t signatures each have 2t - n signers in common, and one must be honest.
        if self.survives_dropouts and not session.sparse and colluders >= 2 * t - size:
            raise UsageError(
                f"a cohort of {size}, where {t} signatures suffice, withstands at most "
                f"{2 * t - size - 1} colluders, and the terms allow for {colluders}; choose a "
                "cohort of another size, or agree on a higher threshold"
            )


def quorum(size: int, threshold: Fraction, min_nodes: int) -> int:
    """How many of a cohort must keep answering under a plain threshold."""
    return max(floor(threshold * size) + 1, min_nodes)


def whole_groups(terms: Agreement, names: Iterable[str]) -> list[str]:
    """Those of `names` whose whole group is among them: all of them, if there are no groups."""
    listed = list(names)
    present = set(listed)
    left_out = {name for group in terms.groups if not present.issuperset(group) for name in group}
    return [name for name in listed if name not in left_out]


def _complete_sharing(size: int, threshold: Fraction) -> Sharing:
    if size > MAX_DENSE_NODES:
        raise UsageError(
            f"with a threshold a cohort holds at most {MAX_DENSE_NODES} nodes, not {size}; "
            "make a session with sparse=SparseGraph(...), or choose a smaller cohort"
        )
    return Sharing(degree=size - 1, holder_count=size, share_threshold=floor(threshold * size) + 1)


def _shuffled(session: Session, cohort: Sequence[int]) -> list[int]:
    """The cohort in a pseudorandom order, which every party works out alike."""
    source = hashlib.shake_256(b"secagg graph" + id_of(session) + wire.bitmap(cohort))
    ranks = np.frombuffer(source.digest(8 * len(cohort)), "<u8")
    ring: list[int] = np.asarray(cohort)[np.argsort(ranks, kind="stable")].tolist()
    return ring
