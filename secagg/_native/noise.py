"""Discrete Gaussian noise, added to words."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import Any

from .._base.errors import UsageError
from .base import check, ffi, lib, options, pointer, seed_pointer
from .vectors import Run

MIN_DEVIATION: int = lib.SECAGG_NOISE_MIN_DEVIATION
MAX_DEVIATION: int = 1 << lib.SECAGG_NOISE_MAX_DEVIATION_BITS


def add_noise(
    words: memoryview, run: Run, variance: Fraction, *, seed: bytes | None = None, offset: int = 0
) -> None:
    """Add an independent sample to each word, of 4 or 8 bytes, modulo its width.

    The seed is fresh unless it is given. Windows under one seed need their byte `offset`.
    """
    output, noise = pointer(words, run.size), tables(variance)
    check(lib.secagg_add_noise(options(), output, [run], noise, offset, seed_pointer(seed)))


def variance_used(variance: Fraction) -> float:
    """Return the sampler's variance parameter: the least float that is not below `variance`."""
    if not MIN_DEVIATION**2 <= variance <= MAX_DEVIATION**2:
        raise UsageError(
            f"the noise's deviation must be from {MIN_DEVIATION} to "
            f"2^{lib.SECAGG_NOISE_MAX_DEVIATION_BITS} steps"
        )
    nearest = float(variance)
    return nearest if nearest >= variance else math.nextafter(nearest, math.inf)


def deviation_used(variance: Fraction) -> float:
    """Return the square root of the sampler's variance parameter, rounded up."""
    used = variance_used(variance)
    root = math.sqrt(used)
    return root if Fraction(root) ** 2 >= used else math.nextafter(root, math.inf)


@lru_cache(maxsize=16)
def tables(variance: Fraction) -> Any:
    """Return the `secagg_noise` of a variance, which nobody may change."""
    noise = ffi.new("secagg_noise *")
    check(lib.secagg_prepare_noise(noise, variance_used(variance)))
    return noise
