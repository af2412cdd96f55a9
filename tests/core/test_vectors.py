"""The C passes over vectors, against the reference model."""

import os
import platform
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import reference
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given, settings
from hypothesis import strategies as st

from secagg import RangeError, UsageError
from secagg._native import base, vectors
from secagg._native.vectors import DTYPES, FLOATS, STORAGE, Mask, OutOfRange, Run, Source

pytestmark = pytest.mark.usefixtures("kernel")
INTEGERS = DTYPES[len(FLOATS) :]


def numpy_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def source(array, word_bytes, fraction_bits=0, weight=1, summands=1, clip=0.0):
    name = array.dtype.name
    return Source(
        array.view(STORAGE[name]), name, word_bytes, fraction_bits, weight, summands, clip
    )


def encode(sources, masks=()):
    words, view = base.allocate(sum(each.word_bytes * each.values.size for each in sources))
    vectors.encode(view, sources, masks)
    return words


def expected(sources, masks=()):
    words = [
        (each.word_bytes, word)
        for each in sources
        for word in reference.quantize(
            each.values.view(numpy_dtype(each.dtype)), each.weight, each.fraction_bits
        )
    ]
    return reference.masked(words, masks)


def some_masks(count):
    return [Mask(random.Random(index).randbytes(32), index % 2 == 1) for index in range(count)]


def mask_stream(seed, size):
    words, view = base.allocate(size)
    vectors.apply_masks(view, None, [Run(4, size // 4)], [Mask(seed, False)])
    return words


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="needs 64-bit Arm")
def test_arm_gets_the_neon_kernel_unless_told_otherwise():
    assert base.kernel_name() == (os.environ["SECAGG_KERNEL"] or "neon")


def test_the_stream_is_nists_aes_256_ctr():
    # SP 800-38A, F.5.5. Its counter does not start at 0, so it vouches for the cipher that ours
    # is then compared with.
    key = bytes.fromhex("603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4")
    counter = bytes.fromhex("f0f1f2f3f4f5f6f7f8f9fafbfcfdfeff")
    plain = bytes.fromhex("6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51")
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor().update(plain)
    assert cipher.hex() == "601ec313775789a5b7a7f504bbf3d228f443e3ca4d62b59aca84e990cacaf5c5"
    from_zero = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(4096))
    assert mask_stream(key, 4096) == from_zero == reference.stream(key, 4096)


def test_the_first_block_matches_nists_known_answers():
    # AESAVS, appendices C.3 and E.3: AES-256 of the zero block, which is our first counter.
    answers = {
        "c47b0294dbbbee0fec4757f22ffeee3587ca4730c3d33b691df38bab076bc558": "46f2fb342d6f0ab477476fc501242c5f",  # noqa: E501
        "80" + "00" * 31: "e35a6dcb19b201a01ebcfa8aa22b5759",
    }
    for key, block in answers.items():
        assert mask_stream(bytes.fromhex(key), 16).hex() == block


def test_seeds_with_their_words_swapped_give_unrelated_masks():
    seed = bytes(range(32))
    first, second = (mask_stream(each, 8192) for each in (seed, seed[4:8] + seed[:4] + seed[8:]))
    differing = np.unpackbits(np.frombuffer(first, "u1") ^ np.frombuffer(second, "u1")).mean()
    assert 0.48 < differing < 0.52


any_encoding = given(
    dtype=st.sampled_from(DTYPES),
    word_bytes=st.sampled_from([4, 8, 16]),
    fraction_bits=st.integers(0, 149),
    weight=st.integers(0, 64).flatmap(lambda bits: st.integers(0, 2**bits - 1)),
    summands=st.integers(1, 1000),
    seed=st.integers(0, 2**32),
)


@settings(max_examples=60)
@any_encoding
def test_any_bits_encode_exactly_or_are_refused(**encoding):
    check_any_bits(**encoding)


@pytest.mark.long
@settings(max_examples=400)
@any_encoding
def test_many_more_bits_encode_exactly_or_are_refused(**encoding):
    check_any_bits(**encoding)


def check_any_bits(dtype, word_bytes, fraction_bits, weight, summands, seed):
    if dtype not in FLOATS:
        fraction_bits = 0
    values = np.frombuffer(random.Random(seed).randbytes(512), numpy_dtype(dtype))
    with np.errstate(invalid="ignore"):
        values = values[np.isfinite(values.astype("f8"))]
    limit = (2 ** (8 * word_bytes - 1) - 1) // summands
    fits = np.array([abs(w) <= limit for w in reference.quantize(values, weight, fraction_bits)])
    good = source(values[fits], word_bytes, fraction_bits, weight, summands)
    assert encode([good]) == expected([good])
    for bad in values[~fits][:8]:
        spoiled = np.append(values[fits], bad)[::-1].astype(values.dtype)
        with pytest.raises(OutOfRange):
            encode([source(spoiled, word_bytes, fraction_bits, weight, summands)])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("word_bytes", "fraction_bits"), [(4, 9), (8, 24), (16, 64)])
def test_every_16_bit_float(dtype, word_bytes, fraction_bits):
    values = np.arange(2**16, dtype="u2").view(numpy_dtype(dtype))
    with np.errstate(invalid="ignore"):
        values = values[np.abs(values.astype("f8")) < 2**16]
    words = np.rint(values.astype("f8") * 3 * 2.0**fraction_bits)  # exact: 13 significant bits
    wanted = reference.masked([(word_bytes, int(word)) for word in words], [])
    assert encode([source(values, word_bytes, fraction_bits, weight=3)]) == wanted


@pytest.mark.parametrize("word_bytes", [4, 8, 16])
@pytest.mark.parametrize("dtype", FLOATS)
def test_ties_go_to_even(dtype, word_bytes):
    halves = source((np.arange(-20, 21) / 2).astype(numpy_dtype(dtype)), word_bytes)
    assert encode([halves]) == expected([halves])


@pytest.mark.parametrize("weight", [1, 2**29 - 1, 2**29 + 1])
@pytest.mark.parametrize("word_bytes", [4, 8])
def test_float32_at_every_magnitude_that_fits(weight, word_bytes):
    rng = np.random.default_rng(weight)
    values = rng.uniform(-1, 1, 3000) * 2.0 ** rng.integers(-3, 8 * word_bytes - 1, 3000) / weight
    sources = [source((values / 2**f).astype("f4"), word_bytes, f, weight) for f in (0, 30, 64, 65)]
    assert encode(sources) == expected(sources)


def test_words_do_not_depend_on_whether_the_cpu_flushes_subnormals():
    torch = pytest.importorskip("torch")  # under qemu, tests/c/test_neon.c sets the mode
    tiny = [np.arange(1, 99, dtype=f"u{size}").view(f"f{size}") for size in (2, 4)]
    sources = [source(each, 8, bits, 2**28) for each, bits in zip(tiny, (20, 140), strict=True)]
    wanted = expected(sources)
    torch.set_flush_denormal(True)
    try:
        assert encode(sources) == wanted
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 511, 512, 513, 1023, 1025, 2047, 2048, 2049])
def test_lengths_around_every_block_edge(count):
    values = np.random.default_rng(count).standard_normal(count, "f4")
    sources = [source(values, width, 14, 999) for width in (4, 16, 8, 4)]
    assert encode(sources, some_masks(3)) == expected(sources, some_masks(3))


def test_every_thread_count_gives_the_models_bytes(monkeypatch):
    values = np.random.default_rng(0).standard_normal(9001, "f4")
    sources = [source(values[:count], width, 20, 7) for count, width in ((9001, 4), (3000, 16))] * 2
    masks = some_masks(40)  # many masks make tasks small, so they start mid-word and mid-block
    wanted = expected(sources, masks)
    for threads in (1, 2, 3, 7):
        monkeypatch.setenv("SECAGG_THREADS", str(threads))
        assert encode(sources, masks) == wanted


@pytest.mark.parametrize("threads", ["1", "3"])
def test_wide_words_carry_through(monkeypatch, threads):
    monkeypatch.setenv("SECAGG_THREADS", threads)
    runs = [Run(4, 3), Run(544, 70), Run(24, 5), Run(8, 0), Run(16, 2)]
    ones = [(run.word_bytes, -1) for run in runs for _ in range(run.count)]
    words, view = base.allocate(vectors.size_of(runs))
    vectors.apply_masks(view, reference.masked(ones, []), runs, some_masks(70))
    assert words == reference.masked(ones, some_masks(70))
    vectors.add(view, reference.masked(ones, []), runs)
    assert words == reference.masked([(width, -2) for width, _ in ones], some_masks(70))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_strided_tensors_are_read_in_row_major_order(dtype):
    cube = np.random.default_rng(1).integers(-99, 99, (13, 17, 21)).astype(dtype)
    for view in (
        cube.T,
        cube[::-1, 2:, ::3],
        cube.swapaxes(0, 1),
        np.broadcast_to(cube[0, 0], (200, 21)),
    ):
        assert encode([source(view, 8)]) == encode([source(view.copy(), 8)])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, -8.5])
@pytest.mark.parametrize("weight", [0, 5, 2**40])
def test_a_bad_value_names_its_tensor_and_leaves_zeros(dtype, bad, weight):
    good = np.full(3000, 8, numpy_dtype(dtype))
    for place in (0, 1500, 2999):
        spoiled = good.copy()
        spoiled[place] = bad
        sources = [source(each, 8, 4, weight, clip=8.0) for each in (good, spoiled, spoiled)]
        words, view = base.allocate(3 * 8 * good.size)
        with pytest.raises(OutOfRange) as caught:
            vectors.encode(view, sources, some_masks(1))
        assert caught.value.index == 1
        assert not any(words)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("word_bytes", [4, 8, 16])
def test_floats_decode_to_the_nearest(dtype, word_bytes):
    rng, bits = random.Random(2), 8 * word_bytes - 1
    words = [rng.choice((-1, 1)) * rng.getrandbits(rng.randint(1, bits)) for _ in range(700)]
    vector = reference.masked([(word_bytes, word) for word in words], [])
    fraction_bits = bits - 10
    values, peak = vectors.decode(vector, Run(word_bytes, 700), dtype, fraction_bits, 77)
    means = [Fraction(word, 77 << fraction_bits) for word in words]
    assert peak == pytest.approx(float(max(map(abs, means))), rel=2**-51)
    values = values.view(numpy_dtype(dtype))
    neighbours = [np.nextafter(values, values.dtype.type(end)) for end in (-np.inf, np.inf)]
    for mean, *candidates in zip(means, *map(reference.exact, (values, *neighbours)), strict=True):
        errors = [abs(candidate - mean) for candidate in candidates]
        assert errors[0] <= min(errors) + abs(mean) / 2**50


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_decode_to_the_nearest_even_or_are_refused(dtype):
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    words = [4 * least, 4 * least + 2, 0, 1, 2, 3, 4 * most - 2, 4 * most]
    vector = reference.masked([(16, word) for word in words], [])
    values = vectors.decode(vector, Run(16, len(words)), dtype, 0, 4)[0]
    assert values.tolist() == [round(Fraction(word, 4)) for word in words]
    for beyond in (least - 1, most + 1):
        with pytest.raises(RangeError):
            vectors.decode(reference.masked([(16, beyond)], []), Run(16, 1), dtype, 0, 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_several_threads_and_a_forked_child_agree():
    sources = [source(np.linspace(-1, 1, 400_000, dtype="f4"), 4, 20)]
    wanted = encode(sources, some_masks(4))
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: encode(sources, some_masks(4)), range(8))) == {wanted}
    child = os.fork()
    if child == 0:
        os._exit(int(encode(sources, some_masks(4)) != wanted))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("setting", ["0", "two", "-1", "257"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("SECAGG_THREADS", setting)
    with pytest.raises(UsageError, match="SECAGG_THREADS"):
        mask_stream(bytes(32), 16)
