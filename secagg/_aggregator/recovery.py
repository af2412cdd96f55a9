"""The aggregator's side of dropouts: what to ask of whom, and the masks that the answers give."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache

from .._codec import wire
from .._codec.kinds import Kind
from .._native import shamir
from .._native.vectors import SEED_BYTES, Mask
from .._protocol import shares
from .._protocol.graph import Graph


class Recovery:
    """Everything here follows from the graph and the set of survivors."""

    def __init__(self, graph: Graph, survivors: Collection[int]) -> None:
        self._graph, self._threshold = graph, graph.share_threshold
        self.survivors = frozenset(survivors)
        self.bitmap = wire.bitmap(survivors)
        # For each survivor: its surviving holders, and the index of each one's share.
        self._holders = {
            owner: {
                holder: index
                for index, holder in enumerate(graph.holders(owner))
                if holder in self.survivors
            }
            for owner in sorted(survivors)
        }
        self._partners = {
            owner: [partner for _, partner in graph.released_seeds(owner, self.survivors)]
            for owner in self._holders
        }

    def suffices(self, answering: Collection[int]) -> bool:
        """Whether these nodes hold enough shares of every survivor's seeds."""
        return all(self._covered(owner, answering) for owner in self._holders)

    def convinced(self, signers: Collection[int]) -> set[int]:
        """The signers who can be shown enough signatures."""
        return {signer for signer in signers if self._covered(signer, signers)}

    def shares_ask(
        self, holder: int, signatures: Mapping[int, bytes], sealed: Callable[[int, int, int], bytes]
    ) -> bytes:
        size, owners = shares.sealed_size(self._graph), self._holders[holder]
        starts = {owner: self._holders[owner][holder] * size for owner in owners}
        return shares.shares_ask(
            self.bitmap,
            {signer: signatures[signer] for signer in self._first(holder, signatures)},
            (sealed(owner, start, size) for owner, start in starts.items()),
        )

    def reply_size(self, holder: int) -> int:
        return sum(map(self._seeds_size, self._holders[holder]))

    def masks(
        self, replies: Mapping[int, bytes], cancel: Callable[[list[Mask]], bool]
    ) -> list[Mask] | None:
        """Return masks that `cancel` accepts, working around one node's damaged shares."""
        held: dict[int, dict[int, memoryview]] = {owner: {} for owner in self._holders}
        for holder, reply in replies.items():
            reader = wire.Reader(reply, Kind.SHARES_REPLY)
            for owner in self._holders[holder]:
                held[owner][holder] = reader.take(self._seeds_size(owner))

        @cache
        def masks_of(owner: int, holders: tuple[int, ...]) -> list[Mask]:
            chosen = {self._holders[owner][holder]: held[owner][holder] for holder in holders}
            return list(self._undo(owner, shamir.combine(chosen, self._seeds_size(owner))))

        for suspect in (None, *replies):
            trusted = replies.keys() - {suspect}
            if self.suffices(trusted):
                masks = [
                    mask
                    for owner in self._holders
                    for mask in masks_of(owner, self._first(owner, trusted))
                ]
                if cancel(masks):
                    return masks
        return None

    def _undo(self, owner: int, seeds: bytes) -> Iterator[Mask]:
        """The owner added its self mask and those with later nodes, and subtracted the rest."""
        for place, partner in enumerate(self._partners[owner]):
            yield Mask(seeds[place * SEED_BYTES : (place + 1) * SEED_BYTES], owner <= partner)

    def _seeds_size(self, owner: int) -> int:
        return SEED_BYTES * len(self._partners[owner])

    def _first(self, owner: int, among: Collection[int]) -> tuple[int, ...]:
        return tuple(holder for holder in self._holders[owner] if holder in among)[
            : self._threshold
        ]

    def _covered(self, owner: int, among: Collection[int]) -> bool:
        return len(self._first(owner, among)) == self._threshold
