"""The C passes over changes from a base, against their slow model."""

import hashlib
import itertools
import math
import random
from fractions import Fraction

import change_model as model
import ml_dtypes
import numpy as np
import pytest

from secagg import SecaggError, UsageError
from secagg._native import changes, hashing, vectors
from secagg._native.changes import Change
from secagg._native.vectors import DTYPES, FLOATS, STORAGE, Mask, Run, Source

pytestmark = pytest.mark.usefixtures("kernel")
SEED = bytes(range(32))
MASKS = [Mask(bytes([index]) * 32, index == 1) for index in range(3)]
WIDTHS = [1, 2, 4, 8]
HALVES = ["float16", "bfloat16"]


def stored(numbers, dtype):
    with np.errstate(over="ignore"):
        return np.asarray(numbers, np.float64).astype(model.numpy_dtype(dtype)).view(STORAGE[dtype])


def any_bits(rng, count, dtype):
    return np.frombuffer(rng.bytes(count * STORAGE[dtype].itemsize), STORAGE[dtype]).copy()


def every_pattern(dtype):
    return np.arange(2**16, dtype=np.uint16).view(STORAGE[dtype])


def awkward_pair(dtype, count, seed=0):
    """Ordinary values, any bits at all, and every pair of special ones, in a random order."""
    rng = np.random.default_rng(seed)
    special = stored([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan], dtype)
    special = np.concatenate([special, np.ones(1, f"u{special.itemsize}").view(special.dtype)])
    order = rng.permutation(2 * count + special.size**2)[:count]
    return [
        np.concatenate([stored(rng.normal(size=count), dtype), any_bits(rng, count, dtype), each])[
            order
        ]
        for each in (np.repeat(special, special.size), np.tile(special, special.size))
    ]


def encode(listed, masks=(), offset=0, seed=SEED):
    words = bytearray(sum(change.word_bytes * change.values.size for change in listed))
    changes.encode(memoryview(words), listed, masks, offset=offset, seed=seed)
    return bytes(words)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_words_match_the_model(dtype, width):
    values, base = awkward_pair(dtype, 331)
    factor = 0.3 * 2 ** (8 * width - 1)
    listed = [
        Change(values, base, dtype, width, factor),
        Change(values[:0], None, dtype, width, factor),
        Change(values[:37], None, dtype, 1, 40.0),
        Change(values[:70], base[:70], dtype, width, factor, random=True),
        *(Change(values[:41], base[:41], dtype, width, odd) for odd in (0.0, math.inf, 1e-300)),
    ]
    for offset in (0, 2**63 + 5):
        assert encode(listed, MASKS, offset) == model.encode(listed, MASKS, offset, SEED)


@pytest.mark.parametrize("width", WIDTHS)
def test_rounding_is_exact_where_the_draw_just_reaches_the_next_word(width):
    count, size = 64, max(width, 4)
    draws = np.frombuffer(model.stream(SEED, width << 68, count * size), "<u4")[:: size // 4]
    for whole in (0, 1, -100, 2 ** (8 * width - 2), 2 - 2 ** (8 * width - 1)):
        edge = whole - draws / 2**32
        for values in (edge, np.nextafter(edge, -np.inf), np.nextafter(edge, np.inf)):
            listed = [Change(values, None, "float64", width, 1.0)]
            assert encode(listed) == model.encode(listed, [], 0, SEED)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_a_change_that_just_reaches_the_limit_of_its_word_counts_as_zero(dtype, width):
    limit = 2.0 ** (8 * width - 1)
    values = stored([1, -1] * 8, dtype)
    at, under = (
        [Change(values, None, dtype, width, factor)] for factor in (limit, math.nextafter(limit, 0))
    )
    assert not any(encode(at))
    assert encode(under) == model.encode(under, [], 0, SEED) != encode(at)


def test_rounding_is_fresh_and_unbiased_and_leaves_no_change_at_zero():
    values = np.repeat(np.float32([0.25, -0.75, 0, np.inf]), 40_000)
    listed = [Change(values, np.where(values == np.inf, values, 0), "float32", 2, 1.0)]
    first, second = encode(listed, seed=None), encode(listed, seed=None)
    assert first != second
    words = np.frombuffer(first, "<i2").reshape(4, -1)
    assert [set(row.tolist()) for row in words] == [{0, 1}, {-1, 0}, {0}, {0}]
    assert words[:2].mean(axis=1) == pytest.approx([0.25, -0.75], abs=0.02)  # 9 deviations


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("width", WIDTHS)
def test_dithered_words_match_the_model(dtype, width):
    values, base = awkward_pair(dtype, 203)
    values[:40] = stored(-((-2.0) ** np.arange(-28, 12)), dtype)  # with a smaller gap on one side
    base[::2] = values[::2]
    half = 2.0 ** (8 * width - 1)
    listed = [
        Change(values, base, dtype, width, factor, dither=cap)
        for factor in (0.3 * half, -100 * half, 2.0**12, 2.0**12 + 2.0**-33, 2.0**140, math.inf)
        for cap in (math.inf, 3e-4)
    ]
    listed += [
        Change(values[:37], None, dtype, width, 2.0**27, dither=1.0),
        Change(values[:37], base[:37], dtype, width, half, random=True, dither=1.0),
    ]
    for offset in (0, 2**63 + 5):
        assert encode(listed, MASKS, offset) == model.encode(listed, MASKS, offset, SEED)


@pytest.mark.parametrize(("dtype", "gap"), [("float16", 2**-10), ("bfloat16", 2**-7)])
def test_an_unchanged_value_stays_below_a_bound_that_is_exactly_whole(dtype, gap):
    values = stored(np.full(64, 1.5), dtype)
    factor = 4 / gap * (1 + 2**-40)  # which cancels the margin, so the bound is 2
    listed = [Change(values, values, dtype, 1, factor, dither=math.inf)]
    words = encode(listed)
    assert words == model.encode(listed, [], 0, SEED)
    assert set(np.frombuffer(words, np.int8)) == {-1, 0, 1}


@pytest.mark.parametrize("dtype", FLOATS)
def test_only_a_positive_cap_on_16_bit_values_changes_the_words(dtype):
    values, base = awkward_pair(dtype, 331)
    factor = 2.0**13
    plain = encode([Change(values, base, dtype, 2, factor)])
    for cap in (-0.0, -1.0, math.nan, 1.0):
        differs = encode([Change(values, base, dtype, 2, factor, dither=cap)]) != plain
        assert differs == (cap > 0 and dtype in HALVES)


@pytest.mark.parametrize(("dtype", "gap"), [("float16", 2**-10), ("bfloat16", 2**-7)])
@pytest.mark.parametrize(("cap", "reach"), [(math.inf, 8), (0.25, 4)])
def test_the_dither_is_uniform_and_independent_of_the_rounding(dtype, gap, cap, reach):
    count = 100_000
    values, base = stored(np.full(count, 1.5 + gap), dtype), stored(np.full(count, 1.5), dtype)
    change = Change(values, base, dtype, 1, 16 / gap, dither=cap * gap)
    words = np.frombuffer(encode([change]), np.int8) - 16
    shares = np.bincount(words + reach) / count * 2 * reach
    assert shares == pytest.approx([0.5, *[1] * (2 * reach - 1), 0.5], abs=0.06)  # 5 deviations
    rounding_draws = np.frombuffer(model.stream(SEED, 1 << 68, 4 * count), "<i4")
    assert abs(np.corrcoef(words, rounding_draws)[0, 1]) < 0.2


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("weights", [[1], [3, 1], [7, 300, 41]])
def test_values_that_no_node_changed_are_decoded_as_they_were(dtype, weights):
    base = every_pattern(dtype)
    run = Run(4, base.size)
    for step in (2.0**-30, 2.0**-12, 0.37):
        total = memoryview(bytearray(run.size))
        for weight in weights:
            change = Change(base, base, dtype, 4, weight / step, dither=step * 1e5)
            changes.encode(total, [change], accumulate=True)
        assert np.count_nonzero(np.frombuffer(total, "<i4")) > 2000
        mean, _ = changes.decode(total, run, dtype, base, step / sum(weights))
        moved = mean.view(np.uint16) != base.view(np.uint16)
        assert not any(model.numbers(mean[moved], dtype) + model.numbers(base[moved], dtype))


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_windows_and_threads_give_the_bytes_of_one_call(threads, dtype, monkeypatch):
    values = stored(np.random.default_rng(1).normal(size=200_003), dtype)
    listed = [Change(values, None, dtype, width, 20.0, dither=1.0) for width in (1, 8, 2, 4)]
    monkeypatch.setenv("SECAGG_THREADS", threads)
    pieces = b""
    for change in listed:
        for part in np.split(values, [1, 1000, 1000, 150_001]):
            pieces += encode([change._replace(values=part)], MASKS, len(pieces))
    assert encode(listed, MASKS) == pieces
    tail = [listed[-1]._replace(values=values[-50:])]
    assert pieces[-200:] == model.encode(tail, MASKS, len(pieces) - 200, SEED)

    words, runs = memoryview(bytearray(len(pieces))), [Run(w, values.size) for w in (1, 8, 2, 4)]
    vectors.apply_masks(words[: runs[0].size], None, runs[:1], MASKS)
    vectors.apply_masks(words[runs[0].size :], None, runs[1:], MASKS, runs[0].size)
    added = bytearray(words)
    vectors.add(memoryview(added), encode(listed), runs)
    changes.encode(words, listed, accumulate=True, seed=SEED)
    assert words == pieces == added


def test_exact_words_can_be_made_in_a_window():
    whole, window = bytearray(800), bytearray(704)
    for words, first in ((whole, 0), (window, 12)):
        source = Source(np.arange(first, 100, dtype=np.int64), "int64", 8, 0, 3, 2)
        vectors.encode(memoryview(words), [source], MASKS, offset=8 * first)
    assert whole[96:] == window


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_largest_change_is_found_wherever_it_lies(dtype):
    values, base = awkward_pair(dtype, 400)
    listed = [Change(values[i : i + 1], base[i : i + 1], dtype) for i in range(400)]
    listed += [Change(values[:0], None, dtype), Change(values, values.copy(), dtype)]
    for i in range(400):  # each pair in turn, in a tensor that is otherwise unchanged
        moved, origin = values[:71].copy(), values[:71].copy()
        moved[i % 71], origin[i % 71] = values[i], base[i]
        listed += [Change(moved, origin, dtype), Change(np.repeat(values[i], 33), None, dtype)]
    assert changes.largest(listed) == [model.largest(change) for change in listed]


@pytest.mark.parametrize("dtype", DTYPES[len(FLOATS) :])
def test_integers_are_subtracted_exactly(dtype):
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    pairs = [(most, most), (most, most - 1), (least, most), (most, least), (least, least + 1)]
    listed = [Change(*(np.array([0, n], dtype) for n in pair), dtype) for pair in pairs]
    assert changes.largest(listed) == [float(abs(a - b)) for a, b in pairs]
    assert changes.largest([Change(np.array([least], dtype), None, dtype)]) == [-float(least)]


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("float16", 1), ("bfloat16", 1e37), ("float32", 1e-42), ("float32", 1e37)]
    + [("float64", scale) for scale in (1e-310, 1e-200, 1, 1e300)],
)
def test_norms_are_tight_upper_bounds(dtype, scale):
    values, base = stored(np.random.default_rng(2).normal(size=(2, 301)) * scale, dtype)
    values[7] = base[7] = stored([np.nan], dtype)[0]
    change = Change(values, base, dtype)
    exact = sum(Fraction(d) ** 2 for d in model.differences(change))
    bound, nothing, endless = changes.norms(
        [change, Change(values, values, dtype), Change(values, None, dtype)]
    )
    assert exact <= Fraction(bound) ** 2 <= exact * Fraction(1 + 1e-9)
    assert (nothing, endless) == (0, math.inf)


def test_measures_of_long_tensors_are_the_same_however_they_are_run(monkeypatch):
    values = np.random.default_rng(3).normal(size=600_011).astype(np.float32)
    listed = [Change(values[:size], None, "float32") for size in (5, 65_536, 0, 600_011)]
    norms, largest = changes.norms(listed), changes.largest(listed)
    wide = [change.values.astype(np.float64) for change in listed]
    assert norms == pytest.approx([math.sqrt((each**2).sum()) for each in wide], rel=1e-10)
    assert largest == [np.abs(each).max(initial=0) for each in wide]
    monkeypatch.setenv("SECAGG_THREADS", "1")
    monkeypatch.setenv("SECAGG_KERNEL", "portable")
    assert (changes.norms(listed), changes.largest(listed)) == (norms, largest)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [*WIDTHS, 16])
@pytest.mark.parametrize("count", [77, pytest.param(301, marks=pytest.mark.long)])
def test_decoding_matches_the_model(dtype, width, count):
    rng, half = random.Random(4), 2 ** (8 * width - 1)
    base = awkward_pair(dtype, count)[0]
    numbers = [rng.choice([0, 1, -half, half - 1, rng.randrange(-half, half)]) for _ in base]
    words = b"".join(number.to_bytes(width, "little", signed=True) for number in numbers)
    for factor in (0.7 / half, 1e-7 / half, 3e-41 / half, 1e5 / half, 1e39 / half, 1e307):
        for origin in (base, None):
            values, peak = changes.decode(words, Run(width, base.size), dtype, origin, factor)
            expected = model.decode(
                numbers, dtype, np.zeros_like(base) if origin is None else origin, factor
            )
            assert (values.tobytes(), peak) == (expected[0].tobytes(), expected[1])


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("late", [1.0, np.finfo(np.float32).max, -np.inf, np.nan])
def test_float32_decoding_matches_the_model_before_and_after_an_extreme_value(width, late):
    base = np.repeat(np.float32([0.0, -0.0, 1e-45, -0.3, 7e30, late, -0.0, 2.5]), 5)
    numbers = [0, 1, -1, 127, -128] * 8
    words = np.array(numbers, f"<i{width}").tobytes()
    for factor in (0.0, -0.0, 1e-3, -1e-3, 5e-324, 1e-45, 1e31):
        values, peak = changes.decode(words, Run(width, base.size), "float32", base, factor)
        expected = model.decode(numbers, "float32", base, factor)
        assert (values.tobytes(), peak) == (expected[0].tobytes(), expected[1])


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8), ("float32", 24)])
def test_decoding_rounds_once(dtype, bits):
    tie = 2 ** (30 - bits)
    numbers = [sign * (odd * tie + by) for sign in (1, -1) for odd in (1, 3) for by in (-1, 0, 1)]
    base, words = stored(np.sign(numbers * 4), dtype), np.int32(numbers * 4).tobytes()
    values, _ = changes.decode(words, Run(4, base.size), dtype, base, 2.0**-30)
    steps = (np.abs(model.numbers(values, dtype)) - 1) * 2 ** (bits - 1)
    assert steps.tolist() == [0, 0, 1, 1, 2, 2] * 8


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_decoding_rounds_the_product_before_it_adds(dtype, width):
    """3 * (1 / 3) rounds to 1, where a fused multiply-add would leave a remainder."""
    base, words = stored([-1] * 16, dtype), np.full(16, 3, f"<i{width}").tobytes()
    values, peak = changes.decode(words, Run(width, 16), dtype, base, 1 / 3)
    assert (values.tobytes(), peak) == (bytes(base.nbytes), 0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", WIDTHS)
def test_lengths_around_each_vector_edge_match_the_model(dtype, width):
    counts = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65)
    factor = 0.3 * 2 ** (8 * width - 1)
    for count in counts:
        values, base = awkward_pair(dtype, count, seed=count)
        change = Change(values, base, dtype, width, factor, dither=1.0)
        words = encode([change], MASKS[:2])
        assert words == model.encode([change], MASKS[:2], 0, SEED)
        assert changes.largest([change]) == [model.largest(change)]
        decoded, peak = changes.decode(words, Run(width, count), dtype, base, 1 / factor)
        expected = model.decode(
            np.frombuffer(words, f"<i{width}").tolist(), dtype, base, 1 / factor
        )
        assert (decoded.tobytes(), peak) == (expected[0].tobytes(), expected[1])


@pytest.mark.parametrize("width", WIDTHS)
def test_float32_rounding_is_exact_where_the_draw_just_reaches_the_next_word(width):
    """No float32 is that close to an edge, but the difference of two can be."""
    count, size = 64, max(width, 4)
    draws = np.frombuffer(model.stream(SEED, width << 68, count * size), "<u4")[:: size // 4]
    for whole, nudge in itertools.product((0, 1, -100), (-(2**-34), 0, 2**-34)):
        edge = whole - draws / 2**32 + nudge
        values = edge.astype(np.float32)
        listed = [Change(values, (values - edge).astype(np.float32), "float32", width, 1.0)]
        assert encode(listed) == model.encode(listed, [], 0, SEED)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_16_bit_pattern_is_dithered_as_in_the_model(dtype):
    """Each run of 1,024 patterns has a factor that lets its values and their gaps show."""
    listed = []
    for values in np.split(every_pattern(dtype), 64):
        base = values[::-1].copy()
        base[::3] = values[::3]
        greatest = max(filter(math.isfinite, np.abs(model.numbers(values, dtype))), default=1)
        listed.append(Change(values, base, dtype, 4, 2**29 / greatest, dither=math.inf))
    assert encode(listed) == model.encode(listed, [], 0, SEED)
    assert changes.largest(listed) == [model.largest(change) for change in listed]


@pytest.mark.parametrize("dtype", HALVES)
def test_every_midpoint_of_two_16_bit_floats_is_decoded_to_the_even_one(dtype):
    """Words of 2^30 move a value half way to the next, and one more or less breaks the tie.

    The model is too slow for every value, so it takes those at the ends of each exponent's range.
    """
    info, ends = ml_dtypes.finfo(model.numpy_dtype(dtype)), [0, 1, -2, -1]
    for base in np.split(every_pattern(dtype), 2**16 >> info.nmant):
        first, second = model.numbers(base[:2], dtype)
        factor = (second - first) / 2**31 if math.isfinite(first) else 1.0
        bits = base.view(np.uint16)
        has_next = np.isfinite(model.numbers(bits + 1, dtype)) & math.isfinite(first)
        further = np.where(has_next, bits + 1, bits)
        even = np.where(bits % 2, further, bits)
        for word, expected in ((2**30 - 1, bits), (2**30, even), (2**30 + 1, further)):
            words = np.full(base.size, word, "<i4").tobytes()
            values, _ = changes.decode(words, Run(4, base.size), dtype, base, factor)
            assert values.tobytes() == expected.tobytes()
            modelled, _ = model.decode([word] * len(ends), dtype, base[ends], factor)
            assert values[ends].tobytes() == modelled.tobytes()


def test_a_caller_that_flushes_subnormals_gets_the_same_bytes():
    torch = pytest.importorskip("torch")  # under qemu, tests/c/test_neon.c sets the mode
    values = np.arange(40, dtype=np.uint32).view(np.float32)
    listed = [Change(values, None, "float32", 2, 2.0**149)]
    torch.set_flush_denormal(True)
    try:
        words, largest = encode(listed), changes.largest(listed)
        decoded, _ = changes.decode(words, Run(2, 40), "float32", None, 2.0**-149)
    finally:
        torch.set_flush_denormal(False)
    assert (decoded.tobytes(), largest) == (values.tobytes(), [39 * 2.0**-149])


def test_arrays_that_c_would_misread_are_refused():
    values = np.zeros(8, np.float32)
    for base in (values[:7], values.astype(np.float16), np.zeros(16, np.float32)[::2]):
        with pytest.raises(UsageError, match="contiguous array of 8 values of float32"):
            changes.largest([Change(values, base, "float32")])
        with pytest.raises(UsageError, match="contiguous array of 8 values of float32"):
            changes.decode(bytes(8), Run(1, 8), "float32", base, 1.0)
    with pytest.raises(UsageError, match="32 bytes"):
        encode([Change(values, None, "float32", 2)], seed=b"short")
    for change in (Change(values, None, "float32", 3), Change(values.view("i4"), None, "int32", 4)):
        with pytest.raises(SecaggError, match="contract"):
            encode([change])
    assert repr(Change(values, None, "float32", 2, 0.125)) == "Change(...)"


def test_each_chunk_of_each_buffer_is_hashed():
    size, rng = hashing.CHUNK_BYTES, random.Random(5)
    buffers = [rng.randbytes(n) for n in (0, 1, size, 0, 0, size + 1, 3 * size - 4, 0)]
    chunks = [each[at : at + size] for each in buffers for at in range(0, len(each), size)]
    expected = b"".join(hashlib.sha256(chunk).digest() for chunk in chunks)
    assert hashing.chunk_digests(buffers) == expected
    assert hashing.chunk_digests([np.frombuffer(buffers[-2], np.float32)]) == expected[-96:]
    assert hashing.chunk_digests([]) == b""
