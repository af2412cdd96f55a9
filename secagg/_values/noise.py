"""Noise inside the sum: what a caller asks for, and the steps and words that follow from it.

Each node clips its change to `clip_norm`, rounds it to whole steps, and adds a discrete Gaussian
to every word. Rounding moves each of n values by less than a step, so one contribution has an L2
norm under `steps + sqrt(n)`. That is the sensitivity, and the noise is calibrated to it. With
`max_rows`, `clip_norm` bounds each row, and the sensitivity is to one row.

The variance is divided among the fewest honest nodes that any sum covers. So the sum has enough
noise even if nodes drop out, and even if the server knows its colluders' noise.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

from .._base.checks import real, whole
from .._base.errors import UsageError

MIN_DEVIATION = 4  # in steps; a sum of narrower discrete Gaussians is far from one itself
_MAX_DEVIATION = 2**40  # the sampler's limit
_MAX_STEPS = 2**40  # in a change's norm, so that a double's rounding stays far under one step
# Any of 2^34 values passes 11.5 deviations with probability under 2^-60. The rest is room for
# the sampler, which may round its variance up by 0.5%.
_TAIL = 12
_ROUNDING_SHARE = 100  # 32-bit words will do while rounding adds under 1% to the sensitivity


@dataclass(frozen=True)
class Noise:
    """Asks the nodes to add Gaussian noise inside the sum, for differential privacy.

    Attributes:
        multiplier: the deviation of the noise in the sum, over `clip_norm`.
        clip_norm: each node scales its whole change down to this L2 norm.
        max_rows: for joint DP-SGD, where a node's values are the sum of its rows' gradients,
            each clipped to `clip_norm`: the most rows that a node may have.

    Raises:
        UsageError: a number is not positive, or is outside the range that a round can work with.
    """

    multiplier: float
    clip_norm: float
    max_rows: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "multiplier", real("multiplier", self.multiplier, 0, 1e6, above=True)
        )
        object.__setattr__(self, "clip_norm", real("clip_norm", self.clip_norm, 1e-30, 1e30))
        if self.max_rows is not None:
            object.__setattr__(self, "max_rows", whole("max_rows", self.max_rows, 1, 2**32))


@dataclass(frozen=True)
class NoisePlan:
    """Every party works this out for itself, in exact arithmetic."""

    noise: Noise
    values: int
    word_bits: int
    steps: int  # in `clip_norm`; a power of two

    @classmethod
    def of(cls, noise: Noise, *, values: int, nodes: int, honest: int, slack: int) -> "NoisePlan":
        """The finest step at which the sum cannot wrap, in 32-bit words if that is fine enough."""
        for word_bits in (32, 64):
            plan = cls._finest(noise, values, word_bits, nodes=nodes, honest=honest, slack=slack)
            if plan is None or plan.variance(honest) < MIN_DEVIATION**2:
                continue
            rounding_is_small = plan.steps >= _ROUNDING_SHARE * _root_up(values)
            if rounding_is_small or word_bits == 64:
                return plan
        raise UsageError(
            f"with multiplier={noise.multiplier:g} no step gives each of {nodes} nodes a deviation "
            f"from {MIN_DEVIATION} to 2^40 steps; choose a multiplier nearer to 1"
        )

    @classmethod
    def _finest(
        cls, noise: Noise, values: int, word_bits: int, *, nodes: int, honest: int, slack: int
    ) -> "NoisePlan | None":
        """The plan with the most steps whose sum, noise included, fits in words of this width."""
        # Each node's rounding may add a step to the sum, and the scheme `slack` more.
        room = 2 ** (word_bits - 1) - 1 - nodes - slack
        exponents = range((_MAX_STEPS // (noise.max_rows or 1)).bit_length())
        for exponent in reversed(exponents):
            plan = cls(noise, values, word_bits, 2**exponent)
            variance = plan.variance(honest)
            room_for_noise = room - nodes * plan.max_steps
            if room_for_noise < 0 or variance > _MAX_DEVIATION**2:
                continue
            # `_TAIL` deviations of all the nodes' noise must fit. Squares keep this exact.
            if _TAIL**2 * nodes * variance <= room_for_noise**2:
                return plan
        return None

    @property
    def step(self) -> float:
        return self.noise.clip_norm / self.steps

    @property
    def max_norm(self) -> float:
        return self.noise.clip_norm * (self.noise.max_rows or 1)

    @property
    def max_steps(self) -> int:
        """`max_norm`, in steps."""
        return self.steps * (self.noise.max_rows or 1)

    @property
    def sensitivity(self) -> int:
        """In steps. Rounding moves each value by less than one."""
        return self.steps + _root_up(self.values)

    def variance(self, honest: int) -> Fraction:
        """Of one node's noise, in steps, if at least `honest` nodes add theirs."""
        return (Fraction(self.noise.multiplier) * self.sensitivity) ** 2 / honest

    def deviation(self, honest: int) -> float:
        return math.sqrt(self.variance(honest))


def _root_up(number: int) -> int:
    """The square root, rounded up."""
    return math.isqrt(number - 1) + 1 if number else 0
