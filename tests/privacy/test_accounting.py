import math
from itertools import product

import mpmath
import numpy as np
import pytest
from scipy import optimize, special

from secagg import UsageError
from secagg._node.accounting import ORDERS, Cost, _curve, epsilon_of, noise_multiplier


def exact_epsilon(multiplier, steps, delta):
    """Balle and Wang 2018. Several Gaussian steps are one with less noise."""
    mu = math.sqrt(steps) / multiplier

    def excess(epsilon):
        tail = math.exp(epsilon + special.log_ndtr(-epsilon / mu - mu / 2))
        return special.ndtr(-epsilon / mu + mu / 2) - tail - delta

    return optimize.brentq(excess, 0, 1e7) if excess(0) > 0 else 0.0


def test_epsilon_is_never_below_the_exact_gaussian_figure():
    for multiplier, steps, delta in product(
        [0.3, 1, 4, 30, 1000], [1, 40, 5000], [1e-10, 1e-5, 0.1, 0.999]
    ):
        ours = epsilon_of([Cost("joint", multiplier, steps)], delta)
        assert ours >= exact_epsilon(multiplier, steps, delta), (multiplier, steps, delta)


@pytest.mark.parametrize("shares", [{}, {"shares": 5, "deviation": 500.0, "values": 10**9}])
def test_epsilon_is_within_a_percent_of_googles(shares):
    google = pytest.importorskip("dp_accounting")
    for multiplier, rate, steps in [
        (0.7, 1, 1),
        (1.1, 1, 100),
        (25, 1, 40),
        (100, 1, 3),
        (0.6, 0.001, 10_000),
        (1, 0.01, 1000),
        (1.1, 0.004, 14_000),
        (2, 0.1, 50),
        (8, 0.5, 20),
    ]:
        event = google.PoissonSampledDpEvent(rate, google.GaussianDpEvent(multiplier))
        theirs = google.rdp.RdpAccountant().compose(event, steps).get_epsilon(1e-5)
        ours = epsilon_of([Cost("joint", multiplier, steps, rate, **shares)], 1e-5)
        assert ours == pytest.approx(theirs, rel=0.01), (multiplier, rate, steps)


@pytest.mark.parametrize(("multiplier", "rate"), [(0.015, 0.1), (0.4, 0.3), (3, 0.001)])
def test_the_sampled_curve_is_the_integral_or_just_above(multiplier, rate):
    curve = dict(zip(ORDERS, _curve(Cost("local", multiplier, 1, rate), "row"), strict=True))
    for order in 1.5, 2, 7.3:

        def integrand(x, order=order):
            ratio = 1 - rate + rate * mpmath.exp(x / multiplier - 0.5 / multiplier**2)
            return mpmath.npdf(x) * ratio**order

        with mpmath.workdps(25):
            peak = order / multiplier
            moment = mpmath.quad(integrand, sorted([-15, 0, 15, peak - 15, peak, peak + 15]))
            exact = float(mpmath.log(moment) / (order - 1))
        assert exact * (1 - 1e-12) <= curve[order] <= exact * 1.005


@pytest.mark.parametrize("rate", [1, 0.2])
def test_the_curve_covers_a_real_sum_of_discrete_gaussians(rate):
    one = np.exp(-(np.arange(-100, 101) ** 2) / 32)
    without = np.convolve(one, one) / one.sum() ** 2
    shift = 3
    mixed = (1 - rate) * without[shift:] + rate * without[:-shift]
    cost = Cost("joint", math.sqrt(32) / shift, 1, rate, shares=2, deviation=4, values=1)
    for order, bound in zip(ORDERS[:99], _curve(cost, "row"), strict=False):
        for p, q in (mixed, without[shift:]), (without[shift:], mixed):
            assert np.log((p * (p / q) ** (order - 1)).sum()) / (order - 1) <= bound + 1e-12


def test_units():
    update = Cost("update", 4, 10)
    assert epsilon_of([update], 1e-5, "site") == epsilon_of([Cost("joint", 4, 10)], 1e-5)
    assert epsilon_of([update], 1e-5, "row") == epsilon_of([Cost("joint", 2, 10)], 1e-5)
    assert epsilon_of([Cost("joint", 4)], 1e-5, "site") == math.inf
    assert epsilon_of([Cost("update", 4, 10, 0.01)], 1e-5) == epsilon_of([update], 1e-5)


def test_the_ends():
    assert epsilon_of([], 1e-5) == 0
    assert epsilon_of([Cost("local", 10)], 0.999) == 0
    assert epsilon_of([Cost("local", 0), Cost("local", 10)], 1e-5) == math.inf
    assert epsilon_of([Cost("local", 1e-90, 2**62, 1e-300)], 1e-300) > 1e100


@pytest.mark.parametrize(("epsilon", "rounds", "rate"), [(1, 40, 1), (0.1, 1, 1), (8, 2000, 0.01)])
def test_the_multiplier_spends_the_target_and_no_more(epsilon, rounds, rate):
    multiplier = noise_multiplier(epsilon=epsilon, delta=1e-5, rounds=rounds, sample_rate=rate)
    cost = Cost("joint", multiplier, rounds, rate, shares=4, deviation=50, values=10**9)
    assert 0.995 * epsilon < epsilon_of([cost], 1e-5) <= epsilon


@pytest.mark.parametrize(
    "wrong", [{"epsilon": 0}, {"epsilon": 1e-4}, {"delta": 1}, {"rounds": 0}, {"sample_rate": 2}]
)
def test_a_target_that_cannot_be_met_is_refused(wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        noise_multiplier(**{"epsilon": 1, "delta": 1e-5, "rounds": 1, **wrong})
