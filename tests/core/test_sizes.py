"""The C calls for sizes and exact changes, against their slow model."""

import math
import random
import sys

import numpy as np
import pytest
import size_model as model
from change_model import numpy_dtype
from reference import masked

from secagg import UsageError
from secagg._native.changes import Change, exact_words
from secagg._native.sizes import Extent, decode_sizes, draw_sizes
from secagg._native.vectors import FLOATS, STORAGE, OutOfRange

SEED = bytes(range(32))
WEIGHTS = [0, 1, 3, 2**29 + 1, 2**63 - 1, 2**64 - 1]


def number(word):
    return int.from_bytes(word, "little")


def stored(numbers, dtype):
    return np.asarray(numbers, np.float64).astype(numpy_dtype(dtype)).view(STORAGE[dtype])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int16"])
def test_sizes_match_the_model(dtype):
    rng = random.Random(1)
    changes = [0.0, 5e-324, *(2.0**e for e in range(-400, 166))]
    changes += [math.ldexp(rng.uniform(1, 2), e) for e in range(-400, 165)]
    extents = [
        Extent(dtype, change, rng.choice([0, change, 300 * change, math.inf]), weight)
        for change in changes
        for weight in WEIGHTS
    ]
    expected = [model.blurred(model.least_size(*it), SEED, i) for i, it in enumerate(extents)]
    assert list(map(number, draw_sizes(extents, seed=SEED))) == expected


def test_a_size_without_a_peak_has_room_for_the_largest_dither():
    (scale,) = decode_sizes(*draw_sizes([Extent("float16", 2.0**-10, 0.0, 1)]))
    assert 2 <= scale / 2.0**-10 < 2.25


def test_a_fresh_blur_fills_its_eighth_and_every_lower_bit():
    least, extents = 3 * 2**256, [Extent("float32", 1.0, 0.0, 3)] * 4000
    blurs = [number(size) - least for size in draw_sizes(extents) + draw_sizes(extents)]
    assert len(set(blurs)) == len(blurs)
    for bins in ([blur * 8 // (least // 8) for blur in blurs], [blur % 8 for blur in blurs]):
        assert np.bincount(bins) == pytest.approx([1000] * 8, abs=200)  # over 6 deviations


@pytest.mark.parametrize(
    ("largest", "weight"),
    [(math.inf, 0), (math.nan, 1), (math.nextafter(2.0**230, math.inf), 1), (2.0**168, 2**63)],
)
def test_a_size_that_is_too_large_names_its_tensor(largest, weight):
    at_the_limit = [Extent("bfloat16", 2.0**230, math.inf, 1), Extent("float64", 1e308, 0, 0)]
    sizes = [number(size) >> 487 for size in draw_sizes(at_the_limit)]
    assert sizes == [1, 0]
    with pytest.raises(OutOfRange) as raised:
        draw_sizes([*at_the_limit, Extent("float64", largest, 0, weight)])
    assert raised.value.index == 2


def test_scales_are_rounded_up():
    rng, sizes = random.Random(2), [0, 2**512 - 1]
    for bit in range(512):
        sizes += [2**bit, 2**bit - 1, 2**bit + rng.getrandbits(bit)]
        sizes += [2**bit + 2**lower for lower in (0, bit - 52, bit - 53, bit - 127) if lower >= 0]
    words = b"".join(size.to_bytes(64, "little") for size in sizes)
    assert decode_sizes(words) == list(map(model.scale_of, sizes))


def awkward_pair(dtype, count, most):
    """Magnitudes that lie far apart, and values that stay, whether they are finite or not."""
    rng = np.random.default_rng(count)
    magnitudes = 2.0 ** rng.integers(-90, most, (2, count))
    values, base = (stored(each, dtype) for each in rng.uniform(-1, 1, (2, count)) * magnitudes)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 2**-6, -(2**-7), 2**-14, 2**-24, 0.01, 0, 0]
    values[:12] = stored(special, dtype)
    base[:9], base[::3] = values[:9], values[::3]
    return values, base


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("weight", WEIGHTS)
def test_exact_words_match_the_model(dtype, weight):
    values, base = awkward_pair(dtype, 531, most=15 if weight < 2**32 else -5)
    # In this one the largest change, and not the gap, bounds most dithers.
    barely_moved = base.copy()
    barely_moved[-1:], base[-1:] = stored([0], dtype), stored([2**-20], dtype)
    listed = [
        Change(values, base, dtype),
        Change(values[:0], None, dtype),
        Change(values[12:50], None, dtype),
        Change(barely_moved, base, dtype),
        Change(base, base, dtype),
    ]
    expected, first = [], 0
    for change in listed:
        words = model.exact_words(change, weight, SEED, first)
        expected.append(masked([(16, word) for word in words], []))
        first += len(words)
    assert exact_words(listed, [weight] * len(listed), 3, seed=SEED) == expected
    assert not any(expected[-1])


def test_each_double_is_rounded_to_a_word_by_itself():
    # The change is 2^51 + 0.625 units. Its doubles are 2^51 + 0.5 and 0.125, and both round down.
    change = Change(np.float64([2.0**-13 + 2.0**-65]), np.float64([-(2.0**-67)]), "float64")
    assert number(exact_words([change], [1], 3)[0]) == 2**51


@pytest.mark.parametrize(
    ("value", "origin"),
    [(math.nan, 0), (1, math.inf), (math.inf, -math.inf), (sys.float_info.max, -1e308), (2**61, 0)],
)
def test_an_exact_change_that_does_not_fit_names_its_tensor(value, origin):
    fits = Change(np.float64([math.nextafter(2**61, 0)]), None, "float64")
    bad = Change(np.float64([0] * 300 + [value]), np.float64([0] * 300 + [origin]), "float64")
    with pytest.raises(OutOfRange) as raised:
        exact_words([fits, bad], [1, 1], 3)
    assert raised.value.index == 1


def test_a_dither_is_fresh_unless_a_seed_is_given():
    change = Change(stored([1.5] * 8, "float16"), None, "float16")
    assert exact_words([change], [1], 3) != exact_words([change], [1], 3)


def test_each_change_needs_a_weight():
    with pytest.raises(UsageError, match="a weight for each of 1"):
        exact_words([Change(np.zeros(1), None, "float64")], [], 3)
