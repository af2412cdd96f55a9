"""The discrete Gaussian sampler: its tables, its bytes and its distribution."""

import math
from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import pairwise

import noise_model
import numpy as np
import pytest
from noise_model import BATCH, ONE, true_chances
from scipy import stats

from secagg import SecaggError, UsageError
from secagg._native import noise
from secagg._native.base import ffi, lib, options
from secagg._native.vectors import Run

SEED = bytes(range(32))
VARIANCES = [16, Fraction(100, 3), 399.999, 400, 6479.99, 6480, 10**9, 3 * 2**80, 2**112]


def samples(variance, count, seed=SEED, offset=0, width=8):
    words = np.zeros(count, f"<i{width}")
    view = memoryview(words).cast("B")
    noise.add_noise(view, Run(width, count), Fraction(variance), seed=seed, offset=offset)
    return words


def entries(table):
    return [int.from_bytes(bytes(entry), "little") for entry in table]


def table_chances(table):
    """The chance of each value, in units of 2^-113."""
    steps = [left - right for left, right in pairwise([ONE, *entries(table)])]
    return {x: steps[abs(x)] * (2 if x == 0 else 1) for x in range(-255, 256)}


def distance(chances, unit, variance):
    reach = max(chances)
    true = true_chances(variance, 2 * reach)
    gaps = (Decimal(chances.get(x, 0)) / unit - true[abs(x)] for x in range(-2 * reach, 2 * reach))
    return sum(map(abs, gaps)) / 2


@pytest.fixture
def precise():
    with localcontext() as context:
        context.prec = 70
        yield


@pytest.mark.usefixtures("precise")
@pytest.mark.parametrize("asked", VARIANCES)
def test_the_tables_are_correctly_rounded_and_meet_the_bound(asked):
    tables, variance = noise.tables(Fraction(asked)), Fraction(noise.variance_used(Fraction(asked)))
    smoothing = 0
    for _ in range(tables.levels):
        variance = (variance - 80) / 16
        spread = 1 / (Fraction(16, 80) + 1 / variance)
        smoothing += 2.01 * math.exp(-2 * math.pi**2 * spread)
    bound = Decimal(smoothing)
    for table, each, uses in ((tables.top, variance, 1), (tables.lower, 80, tables.levels)):
        assert entries(table) == noise_model.table(each)
        bound += uses * distance(table_chances(table), 2 * ONE, each)
    assert bound < Decimal(2) ** -101


@pytest.mark.usefixtures("precise")
def test_two_levels_add_up_to_a_gaussian_where_the_split_is_tightest():
    tables = noise.tables(Fraction(400))
    assert tables.levels == 1
    joint, lower = {}, table_chances(tables.lower)
    for y, first in table_chances(tables.top).items():
        for z, second in lower.items() if first else ():
            joint[4 * y + z] = joint.get(4 * y + z, 0) + first * second
    assert distance(joint, 4 * ONE**2, 400) < Decimal(2) ** -105


def model_batch(tables, width, batch):
    listed = [entries(tables.top), *[entries(tables.lower)] * tables.levels]
    return noise_model.batch(listed, SEED, width, batch)


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(("variance", "width"), [(16, 4), (399, 8), (2**70, 4), (2**112, 8)])
def test_samples_match_the_model(variance, width):
    tables, batch = noise.tables(Fraction(variance)), 2**52
    expected = [x for each in (batch, batch + 1) for x in model_batch(tables, width, each)][9:300]
    words = np.full(len(expected), 256**width - 3, f"<u{width}")
    view, offset = memoryview(words).cast("B"), (batch * BATCH + 9) * width
    noise.add_noise(view, Run(width, words.size), Fraction(variance), seed=SEED, offset=offset)
    assert words.tolist() == [(x - 3) % 256**width for x in expected]


@pytest.mark.usefixtures("kernel")
def test_every_bit_of_an_entry_counts_and_so_does_every_entry():
    # Random draws never come near an entry, or reach the last ones, so this table is made to fit.
    drawn = noise_model.draws(SEED, 8, 0)
    near = [u + sign * 2 ** (i % 112) for i, (u, sign) in enumerate(drawn[:224])]
    near += [u for u, _ in drawn[224:252]]
    tables, words = ffi.new("secagg_noise *", noise.tables(Fraction(16))[0]), np.zeros(BATCH, "<i8")
    for table in (near, [u + 1 for u, _ in drawn[:252]]):
        table = sorted((entry % ONE for entry in table), reverse=True)
        tables.top = [entry.to_bytes(14, "little") for entry in table]
        words[:] = 0
        output = ffi.from_buffer("uint8_t[]", words)
        assert lib.secagg_add_noise(options(), output, [(8, BATCH)], tables, 0, SEED) == 0
        assert words.tolist() == model_batch(tables, 8, 0)


@pytest.mark.parametrize("variance", [16, 399, 400, 12_345.6, 1.7 * 2**40, 2**80])
def test_the_samples_fit_the_distribution_tails_included(variance):
    count, deviation = 2_000_000, math.sqrt(variance)
    drawn = np.sort(samples(variance, count))
    edges = np.unique(np.floor(np.linspace(-4.4, 4.4, 89) * deviation)) + 0.5
    if deviation < 1000:
        values = np.arange(-20_000, 20_001)
        weights = np.exp(-(values**2) / (2 * variance))
        below = np.array([weights[values < edge].sum() for edge in edges]) / weights.sum()
    else:
        below = stats.norm.cdf(edges / deviation)
    expected = np.diff([0, *below, 1]) * count
    seen = np.diff([0, *np.searchsorted(drawn, edges), count])
    assert stats.chisquare(seen, expected).pvalue > 1e-3
    far = np.r_[:8, -8:0]
    assert stats.binomtest(int(seen[far].sum()), count, expected[far].sum() / count).pvalue > 1e-3
    # A level that was too narrow would leave a ripple in some pair of bits.
    for shift in range(0, int(math.log2(deviation)) - 2, 2):
        assert stats.chisquare(np.bincount(drawn >> shift & 3)).pvalue > 1e-4


def test_samples_are_fresh_and_unrelated():
    first, second = (samples(2**40, 100_000, seed=None) for _ in range(2))
    pairs = [(first, second), *((first[lag:], first[:-lag]) for lag in (1, 32, 256, 4096))]
    assert all(abs(np.corrcoef(*pair)[0, 1]) < 0.03 for pair in pairs)  # 9 deviations


def test_windows_and_threads_give_the_bytes_of_one_call(monkeypatch):
    monkeypatch.setenv("SECAGG_THREADS", "3")
    whole = samples(10**6, 20_000, width=4)
    monkeypatch.setenv("SECAGG_THREADS", "1")
    cuts = pairwise([0, 1, 256, 4095, 8500, 20_000])
    parts = [samples(10**6, end - start, offset=4 * start, width=4) for start, end in cuts]
    assert np.array_equal(np.concatenate(parts), whole)


@pytest.mark.parametrize("asked", [*VARIANCES, 2**80 + 1, Fraction(10**30, 7)])
def test_the_variance_is_never_below_the_one_asked(asked):
    asked = Fraction(asked)
    used, deviation = noise.variance_used(asked), Fraction(noise.deviation_used(asked))
    assert asked <= used <= deviation**2 <= asked * Fraction(1 + 1e-15)


def test_what_the_sampler_cannot_do_is_refused():
    for variance in (0, -20, 16 - Fraction(1, 10**30), 2**112 + 1, 10**400):
        with pytest.raises(UsageError, match=r"from 4 to 2\^56 steps"):
            samples(variance, 1)
    with pytest.raises(SecaggError, match="contract"):
        samples(16, 1, width=2)
