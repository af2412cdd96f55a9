"""An experiment's terms, and their likeness in a plain run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import Aggregator, Session
from .._base.checks import name_list, quoted, real, whole
from .._base.errors import UsageError
from .._protocol.graph import Graph
from .._protocol.session import roster_of
from .._schemes.registry import SCHEMES
from ..training import TrainingCollector, TrainingRequest
from ._messages import bound_tickets
from ._remote import RemoteSites

PLAIN = "plain"


@dataclass(frozen=True)
class Policy:
    scheme: str
    threshold: float | None
    min_nodes: int
    colluders: int
    groups: tuple[tuple[str, ...], ...]

    @classmethod
    def checked(
        cls,
        nodes: Sequence[str],
        scheme: str,
        threshold: float | None,
        min_nodes: int,
        colluders: int,
        groups: Iterable[Iterable[str]] | None,
    ) -> "Policy":
        if scheme not in (schemes := (*SCHEMES, PLAIN)):
            raise UsageError(f"scheme must be one of {', '.join(schemes)}")
        if len(nodes) < whole("min_nodes", min_nodes, 2):
            raise UsageError(
                f"there are {len(nodes)} nodes and min_nodes is {min_nodes}; add nodes, or allow "
                "min_nodes=2, where each node can work out the other's update"
            )
        if groups is not None and not isinstance(groups, Iterable):
            raise UsageError('groups must be lists of node names, as in [["a", "b", "c"], ...]')
        listed = sorted(tuple(sorted(name_list("a group", each))) for each in groups or ())
        if listed and sorted(name for group in listed for name in group) != sorted(nodes):
            raise UsageError(f"groups must hold each of {quoted(nodes)} exactly once")
        return cls(
            scheme,
            None if threshold is None else real("threshold", threshold, 0.5, 1),
            int(min_nodes),
            whole("colluders", colluders),
            tuple(listed),
        )

    def new_session(self, sites: RemoteSites) -> Session | None:
        if self.scheme == PLAIN:
            return None
        return Session(
            sites.roster,
            sites.identity.public,
            scheme=self.scheme,
            threshold=self.threshold,
            min_nodes=self.min_nodes,
            colluders=self.colluders,
            groups=self.groups or None,
        )

    def whole_groups(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of the nodes whose whole group is among them."""
        listed = tuple(names)
        broken = {name for group in self.groups if set(group) - set(listed) for name in group}
        return tuple(name for name in listed if name not in broken)

    def accepts(self, cohort: Sequence[str], aggregator: Aggregator | None) -> bool:
        if aggregator is None:
            return len(cohort) >= self.min_nodes
        try:
            Graph(aggregator.session, roster_of(aggregator.session).cohort(cohort))
        except UsageError:
            return False
        return True

    def collector(
        self,
        request: TrainingRequest,
        aggregator: Aggregator | None,
        tickets: Mapping[str, str],
        **options: Any,
    ) -> TrainingCollector:
        if aggregator is None:  # Plain rounds fail where secure ones do.
            options |= {"threshold": self.threshold, "min_nodes": self.min_nodes}
        else:
            options |= {"tickets": bound_tickets(tickets)}
        return TrainingCollector(request, aggregator, cohort=list(tickets), **options)
