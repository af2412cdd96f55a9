"""The rule that gives each tensor its words, so that a sum cannot wrap and nothing needs tuning."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

from .._base.errors import RangeError
from .._native.vectors import FLOATS, MAX_FRACTION_BITS, STORAGE, Run
from .tensors import PRECISION

SMALL_TENSOR = 4096  # norms, biases and counters: few values, but of any magnitude
WIDE_BITS, WIDE_FRACTION_BITS = 128, 64
PRODUCT_BITS = 30  # in 64-bit words, abs(weight * value) stays under 2^30


@dataclass(frozen=True, kw_only=True)
class TensorEncoding:
    """How one tensor travels, in signed words of `word_bits` bits; with 0, it takes none.

    A word is `round(weight * value * 2^fraction_bits)` or, given a `step`, the weighted change
    from the base in such steps, rounded at random.
    """

    shape: tuple[int, ...]
    dtype: str
    word_bits: int
    fraction_bits: int
    clip: float | None
    """The declared range, if the words rely on one. A value beyond it is an error."""
    weighted: bool
    """False for an aux var that gets a plain mean."""
    step: float | None = None
    """What one unit of a narrow word stands for, in a sized or noisy round."""
    tied_to: str | None = None
    """The tensor that shares this one's storage, and travels for both."""


def run_of(encoding: TensorEncoding) -> Run:
    return Run(encoding.word_bits // 8, math.prod(encoding.shape))


def choose(
    name: str,
    dtype: str,
    shape: tuple[int, ...],
    *,
    weighted: bool,
    clip: float | None,
    max_weight: int | None,
    nodes: int,
) -> TensorEncoding:
    wide = math.prod(shape) <= SMALL_TENSOR or STORAGE[dtype].itemsize == 8
    if dtype not in FLOATS:
        word_bits, fraction_bits, clip = WIDE_BITS if wide else 64, 0, None
    elif wide:
        word_bits, fraction_bits, clip = WIDE_BITS, WIDE_FRACTION_BITS, None
    elif clip is None or max_weight is None:
        word_bits, fraction_bits, clip = 64, 63 - PRODUCT_BITS - (nodes - 1).bit_length(), None
    else:
        word_bits = 32
        fraction_bits = _largest_fit(admitted(clip, dtype), max_weight if weighted else 1, nodes)
        if fraction_bits < 0:
            raise RangeError(
                f"tensor {name!r}: {nodes} nodes at clip={clip:g} and max_weight={max_weight} can "
                "sum to more than 32-bit words hold (2^31); lower either, or leave clip out"
            )
    return TensorEncoding(
        shape=shape,
        dtype=dtype,
        word_bits=word_bits,
        fraction_bits=fraction_bits,
        clip=clip,
        weighted=weighted,
    )


def summands(encoding: TensorEncoding, nodes: int) -> int:
    """A node's word may take up this share of the range."""
    if encoding.word_bits == 64 and encoding.dtype in FLOATS:
        return 1 << (nodes - 1).bit_length()
    return nodes


def admitted(clip: float, dtype: str) -> float:
    """A tensor clamped to 0.1 holds the nearest float32, which is a little more. Admit it."""
    digits, least_exponent = PRECISION[dtype]
    step = max(math.frexp(clip)[1] - digits, least_exponent)
    return max(clip, round(math.ldexp(clip, -step)) * 2.0**step)


@lru_cache(maxsize=256)
def _largest_fit(clip: float, max_weight: int, nodes: int) -> int:
    if clip >= 2**31:
        return -1
    largest, limit = Fraction(clip) * max_weight, (2**31 - 1) // nodes
    bits = min(MAX_FRACTION_BITS, math.floor(limit / largest).bit_length())
    while bits >= 0 and round(largest * 2**bits) > limit:
        bits -= 1
    return bits
