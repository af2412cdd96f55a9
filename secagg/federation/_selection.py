"""Who trains in a round. A choice depends on the context alone, so it survives a resume."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

from .._base.checks import real, whole
from .._base.errors import UsageError
from ._context import RoundContext

Selection = Callable[[RoundContext], Iterable[str]]


@dataclass(frozen=True)
class Everyone:
    """All nodes train in every round."""

    def __call__(self, context: RoundContext) -> Sequence[str]:
        return context.nodes


@dataclass(frozen=True)
class Fastest:
    """Everyone until `count` nodes have been timed; then the fastest that are there.

    Raises:
        UsageError: a setting is out of its range.
    """

    count: int

    def __post_init__(self) -> None:
        whole("count", self.count, 1)

    def __call__(self, context: RoundContext) -> Sequence[str]:
        timed = context.seconds.keys() - context.absent
        if len(timed) < self.count:
            return context.nodes
        return sorted(timed, key=lambda node: (context.seconds[node], node))[: self.count]


@dataclass(frozen=True)
class SlidingWindow:
    """A window over the shuffled nodes. No cohort repeats while a new one remains.

    Raises:
        UsageError: a setting is out of its range.
    """

    fraction: float

    def __post_init__(self) -> None:
        real("fraction", self.fraction, 0, 1, above=True)

    def __call__(self, context: RoundContext) -> Sequence[str]:
        return sorted(next(islice(self._cohorts(context), context.round - 1, None)))

    def _cohorts(self, context: RoundContext) -> Iterator[frozenset[str]]:
        nodes, rng = context.nodes, context.rng("window")
        size = max(1, round(self.fraction * len(nodes)))
        possible = math.comb(len(nodes), size)
        seen: set[frozenset[str]] = set()
        for _ in count():
            order = [nodes[index] for index in rng.permutation(len(nodes))]
            for start in range(0, len(nodes), size):
                # A pass's last window wraps round, so that it leaves no node out.
                cohort = frozenset((order + order)[start : start + size])
                if cohort not in seen:
                    yield cohort
                    seen.add(cohort)
                    if len(seen) == possible:
                        seen.clear()


@dataclass(frozen=True)
class FixedGroups:
    """Groups that never overlap take turns: lists of names, or a size to split the nodes by.

    Raises:
        UsageError: the groups are no lists of names, or they overlap.
    """

    groups: int | Sequence[Sequence[str]]

    def __post_init__(self) -> None:
        if not isinstance(self.groups, Iterable):
            whole("the size of a group", self.groups, 1)
            return
        if not self.groups or any(
            isinstance(group, str) or not isinstance(group, Iterable) for group in self.groups
        ):
            raise UsageError('groups must be lists of node names, as in [["a", "b", "c"], ...]')
        groups = tuple(tuple(sorted(group)) for group in self.groups)
        if len({name for group in groups for name in group}) < sum(map(len, groups)):
            raise UsageError(
                "fixed groups must not overlap: overlapping cohorts leak across rounds"
            )
        object.__setattr__(self, "groups", groups)

    def __call__(self, context: RoundContext) -> Sequence[str]:
        if isinstance(self.groups, Iterable):
            return self.groups[(context.round - 1) % len(self.groups)]
        order = context.rng("groups").permutation(len(context.nodes))
        groups = max(1, len(order) // self.groups)  # Left-over nodes make some groups larger.
        return [context.nodes[index] for index in order[(context.round - 1) % groups :: groups]]


def select(selection: Selection, context: RoundContext, min_nodes: int) -> tuple[str, ...]:
    """The checked cohort, in the order of the experiment's nodes."""
    chosen = selection(context)
    if isinstance(chosen, str) or not isinstance(chosen, Iterable):
        raise UsageError("a selection function must return a list of node names")
    names = list(chosen)
    if unknown := [name for name in names if name not in context.nodes]:
        raise UsageError(f"round {context.round} selects {unknown[0]!r}, which is not a node")
    cohort = tuple(name for name in context.nodes if name in names)
    if len(cohort) < min_nodes:
        raise UsageError(
            f"round {context.round} selects {len(cohort)} nodes, and min_nodes is {min_nodes}; "
            "select more, as a smaller sum hides too little"
        )
    return cohort
