"""The discrete Gaussian sampler against OpenDP's, in CPU time on one thread."""

import time
from fractions import Fraction

import opendp.prelude as dp
import pytest

from secagg._native.noise import add_noise
from secagg._native.vectors import Run

OURS, THEIRS = Run(8, 500_000), 5_000


@pytest.mark.parametrize("bits", [2, 20, 40])
def test_against_opendp(race, report, threads, bits):
    threads(1)
    dp.enable_features("contrib")
    space = dp.vector_domain(dp.atom_domain(T="i64")), dp.l2_distance(T="i64")
    opendp, zeros = dp.m.make_gaussian(*space, scale=2.0**bits), [0] * THEIRS
    words = memoryview(bytearray(OURS.size))
    best = race(
        clock=time.process_time,
        ours=lambda: add_noise(words, OURS, Fraction(4**bits)),
        opendp=lambda: opendp(zeros),
    )
    ours, theirs = best["ours"] / OURS.count * 1e9, best["opendp"] / THEIRS * 1e9
    label = f"Noise of deviation 2^{bits}"
    report(f"{label}: secagg", ours, "ns a sample")
    report(f"{label}: OpenDP", theirs, "ns a sample")
    report(f"{label}: OpenDP / secagg", theirs / ours, at_least=100)
