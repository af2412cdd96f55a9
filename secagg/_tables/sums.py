"""Secure sums of what each site counts over its rows: exact, or with noise that is accounted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .._node.accounting import Cost
from .._simulate import simulate
from .._values.noise import Noise
from .columns import Floats

_ROUNDING = 1 + 1e-9  # of a row's norm, in floating point


@dataclass(frozen=True)
class ExactSums:
    min_nodes: int = 3

    def mean(self, per_site: Sequence[Floats], weights: Sequence[int]) -> Floats:
        return np.asarray(simulate(per_site, weights, min_nodes=self.min_nodes).mean)

    def total(self, per_site: Sequence[Floats]) -> Floats:
        return np.asarray(simulate(per_site, min_nodes=self.min_nodes).sum)


@dataclass
class NoisySums:
    """The privacy of one set of rows, spent in shares.

    Gaussian releases compose by adding 1 / multiplier^2. So shares that add up to 1 cost what
    one release at `multiplier` does.
    """

    multiplier: float
    max_rows: int
    min_nodes: int = 3
    left: float = 1.0
    costs: list[Cost] = field(default_factory=list)

    def spend(self, share: float, steps: int = 1) -> float:
        """Count `steps` releases that take `share` together, and return their multiplier."""
        multiplier = self.multiplier * math.sqrt(steps / share)
        self.left -= share
        self.costs.append(Cost("joint", multiplier, steps))
        return multiplier

    def total(self, per_site: Sequence[Floats], norm: float, share: float) -> tuple[Floats, float]:
        """The sum and its noise's deviation. One row adds at most `norm` to a site's values."""
        noise = Noise(self.spend(share), norm * _ROUNDING, max_rows=self.max_rows)
        result = simulate(per_site, noise=noise, min_nodes=self.min_nodes)
        return np.asarray(result.sum), noise.multiplier * noise.clip_norm
