"""Who masks with whom in a cohort, who holds whose shares, and how many must stay."""

import hashlib
from collections.abc import Sequence
from math import floor

import numpy as np

from .._base.errors import UsageError
from .._base.limits import MAX_DENSE_NODES
from .._codec import wire
from .session import Session


class Graph:
    """Nodes are roster positions, listed in ascending order. Both relations are symmetric."""

    def __init__(self, session: Session, cohort: Sequence[int]) -> None:
        size = len(cohort)
        if size < session.min_nodes:
            raise UsageError(
                f"a cohort of {size} is under the session's min_nodes of {session.min_nodes}"
            )
        if cohort[-1] >= len(session.nodes):
            raise UsageError("the cohort reaches beyond the roster")
        self.cohort = cohort
        self.degree = size - 1
        self.share_threshold = self.holder_count = 0  # without dropouts nothing is shared
        self.min_survivors = size
        self._ring: list[int] = []

        if session._threshold is not None:
            self.share_threshold = floor(session._threshold * size) + 1
            self.min_survivors = max(self.share_threshold, session.min_nodes)
            self.holder_count = size
        if session.sparse:
            surviving = size - floor(session.sparse._fractions[1] * size)
            self.min_survivors = max(surviving, self.share_threshold, session.min_nodes)
            self.degree, self.share_threshold = session.sparse.parameters(size)
            self.holder_count = self.degree
        elif self.holder_count > MAX_DENSE_NODES:
            raise UsageError(
                f"with a threshold a cohort holds at most {MAX_DENSE_NODES} nodes, not {size}; "
                "make a session with sparse=SparseGraph(...), or choose a smaller cohort"
            )
        if self.degree < size - 1:
            self._ring = _shuffled(session, cohort)
            self._places = dict(zip(self._ring, range(size), strict=True))

    @property
    def survives_dropouts(self) -> bool:
        return self.share_threshold > 0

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


def _shuffled(session: Session, cohort: Sequence[int]) -> list[int]:
    source = hashlib.shake_256(b"secagg graph" + session._id + wire.bitmap(cohort))
    ranks = np.frombuffer(source.digest(8 * len(cohort)), "<u8")
    ring: list[int] = np.asarray(cohort)[np.argsort(ranks, kind="stable")].tolist()
    return ring
