"""Who is who in a session. Inside the protocol a party is its position on the roster."""

from collections.abc import Iterable

from .._base.checks import instance, name_list, quoted
from .._base.errors import UsageError
from .identity import Identity, PublicIdentity

AGGREGATOR = 2**32 - 1  # its place among the roster's positions


class Roster:
    def __init__(self, nodes: tuple[PublicIdentity, ...], aggregator: PublicIdentity) -> None:
        self.nodes, self.aggregator = nodes, aggregator
        self.positions = {node.name: index for index, node in enumerate(nodes)}

    def party(self, position: int) -> PublicIdentity:
        return self.aggregator if position == AGGREGATOR else self.nodes[position]

    def names(self, positions: Iterable[int]) -> tuple[str, ...]:
        return tuple(self.nodes[position].name for position in positions)

    def position_of(self, identity: Identity) -> int:
        instance("identity", identity, Identity)
        position = self.positions.get(identity.name)
        if position is None or self.nodes[position] != identity.public:
            raise UsageError(
                f"this identity of {identity.name!r} is not a node of the session; use the one "
                "that the roster was made from, or make a new session"
            )
        return position

    def cohort(self, names: Iterable[str] | None) -> tuple[int, ...]:
        if names is None:
            return tuple(range(len(self.nodes)))
        listed = name_list("cohort", names)
        if unknown := [name for name in listed if name not in self.positions]:
            raise UsageError(f"the cohort names {quoted(unknown)}, which the roster lacks")
        if len(set(listed)) < len(listed):
            raise UsageError("the cohort names a node twice")
        if not listed:
            raise UsageError("the cohort is empty; name at least min_nodes nodes")
        return tuple(sorted(self.positions[name] for name in listed))
