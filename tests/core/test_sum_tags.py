"""The sum tags of libsecagg, against their slow model and its stored answers."""

import json
import random
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import tag_model as model
from tag_model import BLOCK_WORDS, NARROW, PRIMES, WIDE

from secagg import SecaggError, UsageError
from secagg._native import changes, vectors
from secagg._native.changes import Change
from secagg._native.sum_tags import Hashing, Span, TagHash
from secagg._native.vectors import Mask, OutOfRange, Run, Source

KEY, SEED = bytes(range(32)), bytes(range(32, 64))
MASKS = [Mask(bytes([index]) * 32, index == 1) for index in range(2)]
KINDS = [(NARROW, 1), (NARROW, 2), (NARROW, 4), (WIDE, 4), (WIDE, 8), (WIDE, 16), (WIDE, 64)]
each_kind = pytest.mark.parametrize(("tag_bytes", "width"), KINDS)
each_prime = pytest.mark.parametrize("tag_bytes", PRIMES)
KNOWN = json.loads((Path(__file__).parent / "sum_tag_answers.json").read_text())


def number(data):
    return int.from_bytes(data, "little")


def word_range(width):
    if width == 64:
        return 0, 2**512 - 1
    return -(2 ** (8 * width - 1)), 2 ** (8 * width - 1) - 1


def to_bytes(words, width):
    return b"".join((word % 256**width).to_bytes(width, "little") for word in words)


def hashed(tag_bytes, words, width, *, first=0, part=0, key=KEY):
    """Return the hash of a message whose last part holds `words`."""
    tag_hash = TagHash(key, [tag_bytes] * (part + 1))
    tag_hash.add(Span(part, first), to_bytes(words, width), Run(width, len(words)))
    return tag_hash


def residue(tag_hash, tag_bytes):
    """Return h of a message of one part."""
    padded = number(tag_hash.tags(0, 1, [False]))
    return (padded - model.pad(KEY, 0, tag_bytes, 0)) % PRIMES[tag_bytes]


def honest_sum(tag_bytes, width, positions=(0, 2, 5), count=BLOCK_WORDS + 3):
    """Return the words and the tag that an aggregator would get by adding up some nodes'."""
    draw, (least, most) = random.Random(width), word_range(width)
    runs = [Run(width, count), Run(tag_bytes, 1)]
    total = memoryview(bytearray(vectors.size_of(runs)))
    for position in positions:
        words = [draw.randint(least // 4, most // 4) for _ in range(count)]
        tag = hashed(tag_bytes, words, width).tags(position, len(positions), [False])
        vectors.add(total, to_bytes(words, width) + tag, runs)
    return model.integers(total[:-tag_bytes], width), bytes(total[-tag_bytes:])


@pytest.mark.parametrize("case", KNOWN, ids=lambda case: case["name"])
def test_the_model_and_the_library_give_the_known_answers(kernel, case):
    part, tag_bytes, width = case["part"], case["tag_bytes"], case["word_bytes"]
    words, position, nodes = case["words"] * case["repeats"], case["position"], case["nodes"]
    assert model.hash_of(KEY, part, tag_bytes, words) == int(case["hash"], 16)
    assert model.pad(KEY, part, tag_bytes, position) == int(case["pad"], 16)
    assert model.tag(KEY, part, tag_bytes, words, position, nodes, SEED).hex() == case["tag"]
    tag_hash = hashed(tag_bytes, words, width, part=part)
    tags = tag_hash.tags(position, nodes, [False] * (part + 1), seed=SEED)
    assert tags[-tag_bytes:].hex() == case["tag"]


@each_kind
def test_the_hash_is_the_models_around_each_edge(kernel, tag_bytes, width):
    draw = random.Random(0)
    counts = (0, 1, 3, 4, 5, 15, 16, 17, 33, BLOCK_WORDS - 1, BLOCK_WORDS, BLOCK_WORDS + 1)
    spans = [(0, count) for count in counts]
    spans += [(first, 40) for first in (1, BLOCK_WORDS - 1, BLOCK_WORDS, 2**42 - 9, 2**64 - 41)]
    for first, count in spans:
        words = model.integers(draw.randbytes(width * count), width)
        found = residue(hashed(tag_bytes, words, width, first=first), tag_bytes)
        assert found == model.hash_of(KEY, 0, tag_bytes, words, first)


@each_kind
def test_extreme_words_overflow_nothing(kernel, tag_bytes, width):
    for word in word_range(width):
        words = [word] * (2 * BLOCK_WORDS)
        found = residue(hashed(tag_bytes, words, width), tag_bytes)
        assert found == model.hash_of(KEY, 0, tag_bytes, words)


@pytest.mark.parametrize(("tag_bytes", "width"), [(NARROW, 4), (WIDE, 16)])
def test_threads_and_windows_give_the_models_hash(monkeypatch, tag_bytes, width):
    draw, count = random.Random(1), 600_000 // width
    data = draw.randbytes(width * count)
    expected = model.hash_of(KEY, 0, tag_bytes, model.integers(data, width))
    for threads, cut_count in [(1, 0), (3, 0), (2, 40)]:
        monkeypatch.setenv("SECAGG_THREADS", str(threads))
        cuts = [0, *sorted(draw.sample(range(count), cut_count)), count]
        windows = list(pairwise(cuts))
        draw.shuffle(windows)
        tag_hash = TagHash(KEY, [tag_bytes])
        for start, end in windows:
            tag_hash.add(Span(0, start), data[width * start : width * end], Run(width, end - start))
        assert residue(tag_hash, tag_bytes) == expected


def test_a_wide_part_mixes_widths_and_parts_stay_apart():
    tag_hash = TagHash(KEY, [NARROW, WIDE, NARROW])
    parts, mixed = [[-3, 4], [-5, 2**511, -(2**100), -(2**40)], []], [4, 64, 16, 8]
    tag_hash.add(Span(0, 0), to_bytes(parts[0], 2), Run(2, 2))
    for first, (word, width) in enumerate(zip(parts[1], mixed, strict=True)):
        tag_hash.add(Span(1, first), to_bytes([word], width), Run(width, 1))
    for flags in ([False] * 3, [False, True, False], [True, False, True]):
        expected = [
            model.tag(KEY, part, tag_bytes, parts[part], 6, 9, SEED, flags[part])
            for part, tag_bytes in enumerate([NARROW, WIDE, NARROW])
        ]
        assert tag_hash.tags(6, 9, flags, seed=SEED) == b"".join(expected)


def fixed_words(words, values, width, masks=(), **options):
    sources = [Source(each, "float32", width, 20, 3, 5) for each in values]
    vectors.encode(words, sources, masks, **options)


def sized_words(words, values, width, masks=(), **options):
    listed = [Change(each, None, "float32", width, 20.0) for each in values]
    changes.encode(words, listed, masks, seed=SEED, **options)


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize(
    ("encode", "width"),
    [*((fixed_words, it) for it in (4, 8, 16)), *((sized_words, it) for it in (1, 2, 4, 8))],
)
def test_the_encoders_hash_their_plain_words(kernel, monkeypatch, threads, encode, width):
    monkeypatch.setenv("SECAGG_THREADS", threads)
    rng, counts = np.random.default_rng(2), [5, 400_000 // width, 0, 1500]
    values = [rng.uniform(-1, 1, count).astype(np.float32) for count in counts]
    spans = [Span(1, 0), Span(0, 1000), Span(0, 0), Span(1, 5)]
    tag_bytes = [NARROW if width <= 4 else WIDE, WIDE]
    plain, masked = (memoryview(bytearray(width * sum(counts))) for _ in range(2))
    encode(plain, values, width)
    expected, at = TagHash(KEY, tag_bytes), 0
    for span, count in zip(spans, counts, strict=True):
        expected.add(span, plain[at : at + width * count], Run(width, count))
        at += width * count

    # Two windows, cut inside a tensor, are added to words that are there already.
    found, cut = TagHash(KEY, tag_bytes), 777
    masked[:] = unhashed = bytearray(rng.bytes(len(plain)))
    offset = width * (counts[0] + cut)
    windows = [
        (0, offset, [values[0], values[1][:cut]], spans[:2]),
        (offset, None, [values[1][cut:], *values[2:]], [Span(0, 1000 + cut), *spans[2:]]),
    ]
    for start, end, tensors, places in windows:
        options = {"accumulate": True, "offset": start, "hashing": Hashing(found, places)}
        encode(masked[start:end], tensors, width, MASKS, **options)
    encode(memoryview(unhashed), values, width, MASKS, accumulate=True)
    assert masked == unhashed
    assert found.tags(0, 1, [False] * 2, seed=SEED) == expected.tags(0, 1, [False] * 2, seed=SEED)


def test_a_hash_that_missed_words_is_refused():
    tag_hash, values = TagHash(KEY, [NARROW]), [np.array([1, np.nan], np.float32)]
    with pytest.raises(OutOfRange):
        fixed_words(memoryview(bytearray(8)), values, 4, hashing=Hashing(tag_hash, [Span(0, 0)]))
    with pytest.raises(SecaggError, match="contract"):
        tag_hash.tags(0, 1, [False])


@each_kind
def test_tags_add_up_and_prove_who_counted(kernel, tag_bytes, width):
    words, tag = honest_sum(tag_bytes, width)
    tag_hash = hashed(tag_bytes, words, width)
    for positions in ([0, 2, 5], [5, 0, 2], [0, 2], [0, 2, 4], [0, 1, 2, 5], [0, 2, 5, 2**17]):
        right = sorted(positions) == [0, 2, 5]
        assert tag_hash.matches(0, tag, positions) == right
        assert model.matches(KEY, 0, words, tag, positions) == right
    assert not hashed(tag_bytes, words, width, key=SEED).matches(0, tag, [0, 2, 5])
    assert not hashed(tag_bytes, words, width, part=1).matches(1, tag, [0, 2, 5])


@each_kind
def test_altered_words_are_caught(tag_bytes, width):
    words, tag = honest_sum(tag_bytes, width)

    def passes(steps):
        altered = [word + steps.get(index, 0) for index, word in enumerate(words)]
        return hashed(tag_bytes, altered, width).matches(0, tag, [0, 2, 5])

    assert passes({})
    half = 2 ** (8 * width - 1)
    for step in (1, half, *PRIMES.values()):
        assert not passes({0: step})
        assert not passes({BLOCK_WORDS + 2: step})
    # Each of these would cancel if two places, or two blocks, had the same coefficient.
    assert not passes({0: 1, 1: -1})
    assert not passes({0: 1, BLOCK_WORDS: -1})
    assert not passes({0: half, 1: half})


@each_prime
def test_every_bit_of_a_tag_counts(tag_bytes):
    words, tag = honest_sum(tag_bytes, 4, count=3)
    tag_hash = hashed(tag_bytes, words, 4)
    for bit in range(8 * tag_bytes):
        assert not tag_hash.matches(0, to_bytes([number(tag) ^ 1 << bit], tag_bytes), [0, 2, 5])


@each_prime
def test_a_sum_of_nobody_and_a_doubled_sum_are_caught(tag_bytes):
    assert not TagHash(KEY, [tag_bytes]).matches(0, bytes(tag_bytes), [])
    tag = number(hashed(tag_bytes, [7], 4).tags(3, 2, [False]))
    assert not hashed(tag_bytes, [14], 4).matches(0, to_bytes([2 * tag], tag_bytes), [3, 3])


@each_prime
def test_a_thousand_positions_are_checked(tag_bytes):
    positions = [*range(700), *range(2**17 - 900, 2**17, 3)]
    pads = sum(model.pad(KEY, 0, tag_bytes, position) for position in positions)
    tag_hash, tag = TagHash(KEY, [tag_bytes]), to_bytes([pads], tag_bytes)
    assert tag_hash.matches(0, tag, positions)
    assert not tag_hash.matches(0, tag, positions[:-1])


@pytest.mark.parametrize(("tag_bytes", "width"), [(NARROW, 8), (NARROW, 64), (WIDE, 72)])
def test_words_too_wide_for_their_prime_are_refused(tag_bytes, width):
    with pytest.raises(SecaggError, match="contract"):
        hashed(tag_bytes, [PRIMES[tag_bytes]], width)


@pytest.mark.parametrize("encode", [fixed_words, sized_words])
def test_the_encoders_refuse_wrong_spans(encode):
    tag_hash, values = TagHash(KEY, [NARROW]), [np.ones(2, np.float32)]
    for width, spans in [(8, [Span(0, 0)]), (4, [Span(1, 0)]), (4, [Span(0, 2**64 - 1)]), (4, [])]:
        words = memoryview(bytearray(2 * width))
        with pytest.raises(SecaggError, match=r"contract|a span for each"):
            encode(words, values, width, hashing=Hashing(tag_hash, spans))
        assert not any(words)
    assert residue(tag_hash, NARROW) == 0


def test_arguments_of_the_wrong_size_are_refused():
    tag_hash = TagHash(KEY, [NARROW, WIDE])
    for call in (
        lambda: TagHash(KEY[1:], [NARROW]),
        lambda: tag_hash.add(Span(0, 0), bytes(3), Run(2, 2)),
        lambda: tag_hash.tags(0, 1, [False]),
        lambda: tag_hash.matches(1, bytes(NARROW), [0]),
        lambda: tag_hash.matches(2, bytes(NARROW), [0]),
    ):
        with pytest.raises(UsageError):
            call()


@each_prime
def test_no_pad_is_used_twice(tag_bytes):
    """A tag of no words is its pad, plus a multiple of the prime."""
    parts, pads = 6, []
    for key in (KEY, SEED):
        tag_hash = TagHash(key, [tag_bytes] * parts)
        for position in (*range(50), 2**16, 2**17):
            tags = tag_hash.tags(position, 3, [False] * parts)
            for at in range(0, len(tags), tag_bytes):
                pads.append(number(tags[at : at + tag_bytes]) % PRIMES[tag_bytes])
    assert len(set(pads)) == len(pads)


@each_prime
@pytest.mark.parametrize("nodes", [1, 3, 8, 9, 100_000, 2**32 - 1])
def test_multiples_of_the_prime_are_fresh_and_fill_their_room(tag_bytes, nodes):
    parts = 50
    tag_hash = TagHash(KEY, [tag_bytes] * parts)
    assert tag_hash.tags(0, nodes, [False] * parts, seed=SEED)[:tag_bytes] == model.tag(
        KEY, 0, tag_bytes, [], 0, nodes, SEED
    )
    data = tag_hash.tags(0, nodes, [False] * parts) + tag_hash.tags(0, nodes, [False] * parts)
    tags = [number(data[at : at + tag_bytes]) for at in range(0, len(data), tag_bytes)]
    assert 256**tag_bytes // 2 < nodes * max(tags) < 256**tag_bytes
    assert len({tag // PRIMES[tag_bytes] for tag in tags}) >= len(tags) - 1


@each_prime
def test_a_random_tag_is_uniform_over_all_its_bits(tag_bytes):
    parts = 400
    tag_hash = TagHash(KEY, [tag_bytes] * parts)
    tags = tag_hash.tags(0, 1000, [True] * parts, seed=SEED)
    ones = np.unpackbits(np.frombuffer(tags, np.uint8)).reshape(parts, -1).mean(axis=0)
    assert 0.38 < ones.min() < ones.max() < 0.62
    assert not tag_hash.matches(0, tags[:tag_bytes], [0])
    assert tag_hash.tags(0, 1000, [True] * parts) != tag_hash.tags(0, 1000, [True] * parts)
