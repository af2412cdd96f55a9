"""libsecagg's Joye-Libert calls against the plain model."""

import math
import random

import jl_model as model
import pytest

from secagg import PeerError, SecaggError
from secagg._native.jl import Group, Keys, draw_keys
from secagg._native.vectors import Run
from secagg._schemes.jl.modulus import RSA_2048


def odd_number(bits):
    return random.Random(bits).getrandbits(bits) | 1 << (bits - 1) | 1


def units(modulus, count, rng):
    candidates = (rng.randrange(modulus**2) for _ in range(100 * count))
    return [number for number in candidates if math.gcd(number, modulus) == 1][:count]


def wide(group, numbers):
    return memoryview(bytearray(model.to_bytes(numbers, group.ciphertext_bytes)))


def make_pads(group, bases, keys, key_bits, *, count=None, negate=False):
    run = Run(key_bits // 8 + 1, len(keys))
    pads = wide(group, [0] * (count or len(bases) * len(keys)))
    exponents = Keys(model.to_bytes(keys, run.word_bytes), run, key_bits, negate)
    group.make_pads(pads, wide(group, bases), exponents, lambda *_: None)
    return pads


def encrypt(group, pads, plaintexts):
    group.encrypt(pads, model.to_bytes(plaintexts, group.plaintext_bytes))
    return model.from_bytes(pads, group.ciphertext_bytes)


def test_every_base_key_and_plaintext_of_a_tiny_group():
    group, keys = Group(15), range(128)
    bases = [base for base in range(225) if math.gcd(base, 15) == 1]
    pads = make_pads(group, bases, keys, 7)
    for x in range(15):
        assert encrypt(group, memoryview(bytearray(pads)), [x] * len(bases) * 128) == [
            (1 + 15 * x) * pow(base, key, 225) % 225 for base in bases for key in keys
        ]


# Moduli next to a limb's edge make every carry and every final subtraction happen.
EDGES = [3, 2**64 - 1, 2**64 + 1, 2**128 - 1, 2**127 + 1, 2**1024 - 1, 2**2048 - 1, 2**2048 + 1]
SIZES = [odd_number(bits) for bits in (33, 96, 97, 1023, 2047, 3072, 8192)]


@pytest.mark.parametrize("modulus", [*EDGES, *SIZES], ids=lambda n: f"{n.bit_length()}bits")
@pytest.mark.parametrize("negate", [False, True])
def test_ciphertexts_match_the_model_for_any_modulus(modulus, negate):
    rng, group = random.Random(1), Group(modulus)
    bases = [1, modulus - 1, modulus + 1, modulus**2 - 1, *units(modulus, 2, rng)]
    keys = [0, 1, 2**67 - 1, 2**66, rng.getrandbits(67)]
    edges = [0, 1, modulus - 1, 2 ** (8 * group.plaintext_bytes) - 1]
    plaintexts = [*edges, rng.randrange(modulus), rng.randrange(modulus)] * 5
    pairs = [(base, -key if negate else key) for base in bases for key in keys]
    assert encrypt(group, make_pads(group, bases, keys, 67, negate=negate), plaintexts) == [
        model.encrypt_one(modulus, x, *pair) for x, pair in zip(plaintexts, pairs, strict=True)
    ]


@pytest.mark.parametrize("threads", ["1", "2", "7"])
@pytest.mark.parametrize(
    ("key_count", "count"),
    [
        (1, 70),
        (3, 130),
        (128, 127),
        (128, 128),
        (128, 257),
        pytest.param(200, 401, marks=pytest.mark.long),
    ],
)
def test_any_thread_count_pairs_keys_and_bases_alike(monkeypatch, threads, key_count, count):
    monkeypatch.setenv("SECAGG_THREADS", threads)
    rng, modulus = random.Random(count), odd_number(128)
    group, bases = Group(modulus), units(modulus, -(-count // key_count), rng)
    keys = [rng.getrandbits(4241) for _ in range(key_count)]
    assert encrypt(group, make_pads(group, bases, keys, 4241, count=count), [5] * count) == [
        model.encrypt_one(modulus, 5, bases[i // key_count], keys[i % key_count])
        for i in range(count)
    ]


def test_a_base_outside_the_group_or_too_few_bases_are_refused():
    for bases, count in (([3], 1), ([225], 1), ([2], 2)):
        with pytest.raises(SecaggError, match="contract"):
            make_pads(Group(15), bases, [1], 8, count=count)


@pytest.mark.parametrize("modulus", [RSA_2048, odd_number(3072), 105 * odd_number(2049)], ids="abc")
def test_hash_matches_the_model_and_is_as_wide_as_the_group(modulus):
    group = Group(modulus)
    bases = model.from_bytes(group.hash(b"context", 100), group.ciphertext_bytes)
    assert bases == [model.hash_to_group(modulus, b"context", block) for block in range(100)]
    assert len(set(bases)) == 100
    assert modulus**2 >> 16 < min(bases) < modulus**2 // 8
    assert modulus**2 * 7 // 8 < max(bases) < modulus**2


def test_hash_refuses_a_short_modulus():
    with pytest.raises(SecaggError, match="contract"):
        Group(odd_number(2047)).hash(b"", 1)


def packed(group, words, word_bits):
    run = Run(word_bits // 8, len(words))
    plaintexts = memoryview(bytearray(group.count_for(run) * group.plaintext_bytes))
    group.pack(plaintexts, model.to_bytes(words, run.word_bytes, signed=True), run)
    return model.from_bytes(plaintexts, group.plaintext_bytes)


def unpacked(group, plaintexts, word_bits, count):
    run = Run(word_bits // 8, count)
    words = memoryview(bytearray(run.size))
    group.unpack(words, model.to_bytes(plaintexts, group.plaintext_bytes), run)
    return model.from_bytes(words, run.word_bytes, signed=True)


# 2^2049 + 1 is the smallest modulus whose slots fill 2,048 bits.
PACKED = [RSA_2048, 2**2048 - 1, 2**2049 + 1, odd_number(3072)]


@pytest.mark.parametrize("modulus", PACKED, ids=lambda n: f"{n.bit_length()}bits")
@pytest.mark.parametrize("word_bits", [32, 64, 128])
class TestPacking:
    def test_every_slot_at_every_edge_beside_every_edge(self, modulus, word_bits):
        group, slots, half = Group(modulus), model.slots(modulus, word_bits), 2 ** (word_bits - 1)
        edges = [-half, -half + 1, -1, 0, 1, half - 1]
        words = [
            edge if i == slot else neighbour
            for neighbour in edges
            for edge in edges
            for slot in range(slots)
            for i in range(slots)
        ]
        plaintexts = packed(group, words, word_bits)
        assert plaintexts == model.pack(modulus, words, word_bits)
        assert unpacked(group, plaintexts, word_bits, len(words)) == words

    def test_sums_at_every_length(self, modulus, word_bits):
        group, rng, quarter = Group(modulus), random.Random(2), 2 ** (word_bits - 2)
        for count in range(2 * model.slots(modulus, word_bits) + 2):
            left = [rng.choice([-quarter, quarter, -1]) for _ in range(count)]
            right = [rng.choice([-quarter, quarter - 1, 1]) for _ in range(count)]
            assert packed(group, left, word_bits) == model.pack(modulus, left, word_bits)
            both = zip(packed(group, left, word_bits), packed(group, right, word_bits), strict=True)
            sums = unpacked(group, [(x + y) % modulus for x, y in both], word_bits, count)
            assert sums == [x + y for x, y in zip(left, right, strict=True)]

    def test_a_plaintext_that_no_words_make_is_refused(self, modulus, word_bits):
        half = 2 ** (word_bits - 1)
        for plaintext in (half, modulus - half - 1, modulus // 2):
            with pytest.raises(PeerError, match="does not fit"):
                unpacked(Group(modulus), [plaintext], word_bits, 1)


@pytest.mark.parametrize("position", [0, 127, 128, 299])
def test_a_ciphertext_outside_the_group_is_refused_and_changes_nothing(position):
    factor = 2**127 - 1
    modulus = factor * (2**89 - 1)
    group, rng = Group(modulus), random.Random(3)
    first, second = units(modulus, 300, rng), units(modulus, 300, rng)
    total = wide(group, first)
    for outsider in (0, modulus, 5 * factor, modulus**2, modulus**2 + 1, 2**512 - 1):
        with pytest.raises(PeerError, match="outside the group"):
            group.multiply(
                total, wide(group, [*second[:position], outsider, *second[position + 1 :]])
            )
    group.multiply(total, wide(group, second))
    assert total == wide(group, [x * y % modulus**2 for x, y in zip(first, second, strict=True)])


def test_only_the_right_key_decrypts():
    group, bases = Group(RSA_2048), units(RSA_2048, 2, random.Random(4))
    ciphertexts = wide(group, [model.encrypt_one(RSA_2048, 7, base, 1000) for base in bases])
    plaintexts = memoryview(bytearray(2 * group.plaintext_bytes))
    group.decrypt(plaintexts, make_pads(group, bases, [1000], 10, negate=True), ciphertexts)
    assert model.from_bytes(plaintexts, group.plaintext_bytes) == [7, 7]
    with pytest.raises(PeerError, match="do not decrypt"):
        group.decrypt(plaintexts, make_pads(group, bases, [1001], 10, negate=True), ciphertexts)
    assert not any(plaintexts)


@pytest.mark.parametrize("bits", [4224, 4226, 4288])
def test_keys_fill_exactly_their_bits(bits):
    run = Run(536, 128)
    data = memoryview(bytearray(run.size))
    draw_keys(data, run, bits)
    keys, seen = model.from_bytes(data, run.word_bytes), 0
    for key in keys:
        seen |= key
    assert seen == 2**bits - 1
    assert len(set(keys)) == 128
