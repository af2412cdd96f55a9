"""Who masks with whom in a cohort, who holds whose shares, and which nodes a sum may cover."""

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
from .sparse import counts_of, sharing, sharing_in_format_1


class Graph:
    """Nodes are roster positions, listed in ascending order. Both relations are symmetric.

    Both sides build it for every request, so both refuse a cohort that the terms forbid.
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
        self.degree = size - 1
        self.share_threshold = self.holder_count = 0  # without dropouts nothing is shared
        threshold, corrupt = exact_threshold(session), session.colluders
        fewest = size if threshold is None else quorum(size, threshold, session.min_nodes)

        if threshold is not None:
            self.share_threshold = floor(threshold * size) + 1
            self.holder_count = size
        if session.sparse:
            declared, dropping = counts_of(session.sparse, size)
            corrupt = max(corrupt, declared)
            fewest = max(size - dropping, self.share_threshold)
            self.degree, self.holder_count, self.share_threshold = (
                sharing_in_format_1(size, corrupt, dropping)
                if format_of(session) == 1
                else sharing(size, corrupt, dropping, threshold)
            )
        elif self.holder_count > MAX_DENSE_NODES:
            raise UsageError(
                f"with a threshold a cohort holds at most {MAX_DENSE_NODES} nodes, not {size}; "
                "make a session with sparse=SparseGraph(...), or choose a smaller cohort"
            )
        self.min_survivors = self._whole_size(max(fewest, self.share_threshold, session.min_nodes))
        self.honest_nodes = self.min_survivors - corrupt  # in any sum, at the least
        self._check_colluders(session)

        self._ring = _shuffled(session, cohort) if self.degree < size - 1 else []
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
        place, reach, size = self._places[node], self.degree // 2, len(self._ring)
        return sorted(
            self._ring[(place + step) % size] for step in range(-reach, reach + 1) if step
        )

    def holders(self, node: int) -> Sequence[int]:
        """Those who get shares of this node's seeds, and whose shares it gets."""
        if not self.survives_dropouts:
            return ()
        return self.cohort if self.holder_count > self.degree else self.neighbours(node)

    def released_seeds(self, owner: int, survivors: frozenset[int]) -> list[tuple[int, int]]:
        """(place in the owner's list of seeds, partner) for each seed that unmasking needs.

        The self seed comes first, with the owner as its partner; then pair seeds with the dropped.
        """
        pairs = enumerate(self.neighbours(owner), start=1)
        return [(0, owner), *((place, other) for place, other in pairs if other not in survivors)]

    def _groups_in(self, session: Session) -> tuple[tuple[int, ...], ...]:
        members, found = frozenset(self.cohort if session.groups else ()), []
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
        sizes = 1  # bit i is set if some union has i nodes
        for group in self.groups:
            sizes |= sizes << len(group)
        sizes >>= least
        return least + (sizes & -sizes).bit_length() - 1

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


def _shuffled(session: Session, cohort: Sequence[int]) -> list[int]:
    source = hashlib.shake_256(b"secagg graph" + id_of(session) + wire.bitmap(cohort))
    ranks = np.frombuffer(source.digest(8 * len(cohort)), "<u8")
    ring: list[int] = np.asarray(cohort)[np.argsort(ranks, kind="stable")].tolist()
    return ring
