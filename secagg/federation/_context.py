"""What the functions that steer an experiment may know."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from .._torch.seeds import derive_seed
from ._history import History


@dataclass(frozen=True, eq=False)
class RoundContext:
    """What a selection or hyper-parameter function is given.

    `seconds` holds each node's time in the last round in which it trained. `cohorts` maps each
    past round to the nodes whose updates counted in it: none, if it was skipped. `absent` holds
    the remote sites that cannot take part now; they are left out of any cohort.
    """

    round: int
    nodes: tuple[str, ...]
    history: History
    seconds: Mapping[str, float]
    seed: int
    cohorts: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    absent: frozenset[str] = frozenset()

    def rng(self, *labels: int | str) -> np.random.Generator:
        """A generator fixed by the experiment's seed and the labels, so a resumed run agrees."""
        return np.random.default_rng(derive_seed(self.seed, *labels))
