"""What noise costs in privacy: each release has a Renyi curve, and the curves add up.

Two data sets are neighbours if one row's contribution, or one site's, is replaced by zero. A curve
bounds the Renyi divergence between their outputs, at each of a fixed list of orders. Every order
gives a valid epsilon, so the least of them is reported. Wherever a curve is not known exactly,
because noise is discrete or an integral is numerical, the error is added to it. The figure may
therefore be a little too high, but is not too low.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from .._base.checks import real, whole
from .._base.errors import UsageError

Form = Literal["update", "joint", "local"]
Unit = Literal["row", "site"]
Curve = NDArray[np.float64]

# The orders that other accountants use, so that a reviewer's own figure can be set beside ours.
ORDERS = np.array([*(n / 10 for n in range(11, 110)), *range(11, 64), 128, 256, 512, 1024])
MAX_MULTIPLIER = 1e6
LEAST_DEVIATION = 4.0
# Below it noise protects nothing, and the integral would need too fine a grid.
LEAST_INTEGRATED_MULTIPLIER = 0.02
FLOAT_ERROR = 1e-14  # above the error in the logarithm of a moment near 1
# A discrete Gaussian is a continuous one with this much less variance, then rounded at random,
# to within this logarithm of a factor at every point (Poisson summation: 4 exp(-8 pi^2)).
ROUNDING_VARIANCE = 4.0
ROUNDING_ERROR = 1e-33
# What `noise_multiplier` leaves over for that variance, down to a deviation of 100 steps.
MARGIN = 1.0003


@dataclass(frozen=True)
class Cost:
    """One release of `steps` sums, each with noise of `multiplier` times the clipping bound.

    `form` says what was clipped: a site's whole `"update"`, or each row's gradient, under
    `"joint"` or `"local"` DP-SGD. `sample_rate` is that of a Poisson sample drawn in secret.
    Noise inside a sum is made of at least `shares` discrete Gaussians, each with a `deviation`
    in steps, on each of `values` words. Without `shares`, the noise is one continuous Gaussian.
    """

    form: Form
    multiplier: float
    steps: int = 1
    sample_rate: float = 1.0
    shares: int = 0
    deviation: float = 0.0
    values: int = 0

    def __post_init__(self) -> None:
        if self.form not in get_args(Form):
            raise UsageError(f"form must be one of {get_args(Form)}")
        checked = {
            "multiplier": real("multiplier", self.multiplier),
            "steps": whole("steps", self.steps, 1),
            "sample_rate": real("sample_rate", self.sample_rate, 0, 1, above=True),
            "shares": whole("shares", self.shares),
            "deviation": real(
                "deviation", self.deviation, LEAST_DEVIATION if self.shares else 0, 1e100
            ),
            "values": whole("values", self.values),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


# The steps spent for each kind of cost. A kind is a `Cost` of one step.
CostTotals = Counter[Cost]


def one_step_of(cost: Cost) -> Cost:
    return replace(cost, steps=1)


def totals_of(costs: Iterable[Cost]) -> CostTotals:
    totals: CostTotals = Counter()
    for cost in costs:
        totals[one_step_of(cost)] += cost.steps
    return totals


def epsilon_of(costs: Iterable[Cost], delta: float, unit: Unit = "row") -> float:
    """The epsilon of all `costs` together, for one row or one site. No cost gives 0."""
    return epsilon_of_totals(totals_of(costs), delta, unit)


def epsilon_of_totals(totals: CostTotals, delta: float, unit: Unit = "row") -> float:
    """As `epsilon_of`, for costs that are already counted by kind."""
    delta = checked_delta(delta)
    if not totals:
        return 0.0
    with np.errstate(over="ignore"):
        total = sum(float(steps) * _curve(kind, unit) for kind, steps in totals.items())
    # Canonne, Kamath and Steinke 2020, proposition 12.
    epsilons = total + np.log1p(-1 / ORDERS) - (math.log(delta) + np.log(ORDERS)) / (ORDERS - 1)
    return max(0.0, float(epsilons.min()))


def noise_multiplier(
    *, epsilon: float, delta: float, rounds: int, sample_rate: float = 1.0
) -> float:
    """The multiplier with which `rounds` noised sums spend `epsilon` at `delta`, and no more.

    It protects whatever is clipped: a site under `Noise`, a row under DP-SGD, where each step
    counts as a round. To protect a row under `Noise`, double it. `sample_rate` is the chance
    with which DP-SGD puts a row into a step.

    Raises:
        UsageError: an argument is out of range, or no noise reaches this epsilon at this delta.
    """
    epsilon, rounds = real("epsilon", epsilon, 0, 1e6, above=True), whole("rounds", rounds, 1)

    def fits(multiplier: float) -> bool:
        return epsilon_of([Cost("local", multiplier, rounds, sample_rate)], delta) <= epsilon

    # Bisect on a logarithmic scale. `high` always fits, and is what is returned.
    low, high = 1 / MAX_MULTIPLIER, MAX_MULTIPLIER / 2
    if not fits(high):
        raise UsageError(f"no noise reaches epsilon={epsilon:g}; raise epsilon or delta")
    while high > low * 1.0001:
        middle = math.sqrt(low * high)
        if fits(middle):
            high = middle
        else:
            low = middle
    # Five digits, so that it can be copied into a file. They move it by under 0.005%.
    return float(f"{high * MARGIN:.5g}")


def checked_delta(delta: float) -> float:
    if real("delta", delta, 0, 1, above=True) == 1:
        raise UsageError("delta must be under 1, and should be well under 1 / rows")
    return float(delta)


@lru_cache(maxsize=4096)
def _curve(cost: Cost, unit: Unit) -> Curve:
    """One step's Renyi divergence at each order."""
    multiplier = cost.multiplier
    if cost.form == "update" and unit == "row":
        multiplier /= 2  # One row can turn a clipped update around: a move of twice the bound.
    protects_unit = unit == "row" or cost.form == "update"  # DP-SGD protects rows only.
    if multiplier < 1e-100 or not protects_unit:
        return np.full_like(ORDERS, math.inf)

    gap = cost.values * _gap_to_one_gaussian(cost.shares, cost.deviation)
    unsampled: Curve = ORDERS * (0.5 / multiplier**2 + gap)
    if cost.sample_rate == 1 or cost.form == "update":
        return unsampled

    if cost.shares:
        # Rounding reads no data, so the continuous Gaussian's curve holds, but for the factor.
        multiplier *= math.sqrt(1 - ROUNDING_VARIANCE / (cost.shares * cost.deviation**2))
        gap += cost.values * ROUNDING_ERROR
    moments = np.array([_log_moment(order, multiplier, cost.sample_rate) for order in ORDERS])
    sampled: Curve = (moments + FLOAT_ERROR + (2 * ORDERS - 1) * gap) / (ORDERS - 1)
    return np.minimum(unsampled, sampled)


def _gap_to_one_gaussian(shares: int, deviation: float) -> float:
    """Kairouz, Liu and Steinke's tau (2021): a sum of discrete Gaussians is not quite one.

    Each of its `shares - 1` terms is bounded here by the first, which is the largest.
    """
    return 10 * max(shares - 1, 0) * math.exp(-((math.pi * deviation) ** 2))


def _log_moment(order: float, multiplier: float, rate: float) -> float:
    """log E[(P / Q)^order] for the sampled Gaussian (Mironov, Talwar and Zhang 2019)."""
    # The logarithms of the chances that a row is left out of the sample, and that it is taken.
    log_left, log_taken = math.log1p(-rate), math.log(rate)
    slope = 0.5 / multiplier**2  # Without sampling, the divergence is this times the order.
    # Each branch gives the logarithms of terms whose sum is the moment, or a bound on it.
    if order.is_integer():
        # The binomial expansion, which is exact.
        k = np.arange(order + 1)
        log_binomials = np.concatenate([[0.0], np.log((order - k[:-1]) / k[1:]).cumsum()])
        terms = log_binomials + (order - k) * log_left + k * log_taken + k * (k - 1) * slope
    elif multiplier < LEAST_INTEGRATED_MULTIPLIER:
        # By convexity, a mixture's moment is at most the same mixture of its parts' moments.
        terms = np.array([log_left, log_taken + order * (order - 1) * slope])
    else:
        # The trapezoid rule, out to 12 deviations beyond the two peaks. The integrand is analytic
        # within pi * multiplier of the real line, so the error at this step is about exp(-79).
        step = min(multiplier, 1.0) / 4
        x = np.arange(-math.ceil(12 / step), math.ceil((order / multiplier + 12) / step)) * step
        log_ratios = np.logaddexp(log_left, log_taken + x / multiplier - slope)
        terms = order * log_ratios - x * x / 2 + math.log(step / math.sqrt(2 * math.pi))
    # The largest term is factored out, so that no exponential overflows.
    largest = float(terms.max())
    return max(0.0, largest + math.log(np.exp(terms - largest).sum()))
