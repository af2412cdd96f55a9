"""What the functions that steer an experiment may know."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..training._seeds import derive_seed
from ._history import History


@dataclass(frozen=True, eq=False)
class RoundContext:
    """`seconds` holds each node's simulated time in the last round in which it trained."""

    round: int
    nodes: tuple[str, ...]
    history: History
    seconds: Mapping[str, float]
    seed: int

    def rng(self, *labels: int | str) -> np.random.Generator:
        """A generator fixed by the experiment's seed and the labels, so a resumed run agrees."""
        return np.random.default_rng(derive_seed(self.seed, *labels))
