"""libsecagg's pads against the slow model and the frozen known answers."""

import functools
import hashlib
import json
import math
from pathlib import Path

import lattice_model as model
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lattice_model import DEGREE, Q

from secagg import SecaggError, UsageError
from secagg._native import digits
from secagg._native.lattice import SECRET, Pad

KNOWN = json.loads((Path(__file__).parent / "known_answers.json").read_text())
PUBLIC_SEED, ERROR_SEED = bytes(range(32)), bytes(range(32, 64))


@pytest.fixture(params=["", "portable"], ids=["fastest", "portable"])
def kernel(request, monkeypatch):
    monkeypatch.setenv("SECAGG_KERNEL", request.param)


def secret_for(coefficients, block=0):
    """The secret for which a block's a * s has these coefficients."""
    pairs = zip(model.evaluate(coefficients), model.public_element(PUBLIC_SEED, block), strict=True)
    return model.to_bytes([value * pow(a, -1, Q) % Q for value, a in pairs], 16)


def last_before_a_step(word):
    return (2 * word + 1) * Q // 2**33


@functools.cache
def secret(name):
    if name == "random":
        return hashlib.shake_256(b"secret").digest(SECRET.size)
    # An error moves one random word in 20,000, so a random secret would hardly notice its loss.
    # Here every coefficient of one block is within 8 of a step of the rounding.
    near = [last_before_a_step(k * 1_000_003) + k % 16 - 7 for k in range(DEGREE)]
    return secret_for(near, int(name.removeprefix("near steps in block ")))


def summary(words):
    sha256 = hashlib.sha256(model.to_bytes(words, 4)).hexdigest()
    return {"start": list(words[:8]), "sha256": sha256}


def words_of(pad, count, first=0):
    words = np.zeros(count, np.uint32)
    pad.add(words.data, None, first)
    return words


def removed(sum_of_secrets, words, first=0):
    result = np.empty_like(words)
    Pad(sum_of_secrets, PUBLIC_SEED, None).remove(result.data, words.data, first)
    return result


def test_the_ring():
    """Proth's theorem: m * 2^32 + 1, with m under 2^32, is prime if 3 is no square modulo it."""
    assert pow(3, (Q - 1) // 2, Q) == Q - 1
    assert pow(model.PSI, DEGREE, Q) == Q - 1
    assert all(pow(3, m * 2**32, m * 2**32 + 1) != 1 for m in range((Q >> 32) + 1, 2**16))


def test_the_model_follows_the_definitions():
    a = model.public_element(PUBLIC_SEED, 0)
    left, right = model.coefficients(a), model.coefficients(model.numbers(secret("random"), 16))
    product = model.coefficients(model.product(secret("random"), PUBLIC_SEED, 0))
    assert model.evaluate(left) == a
    for k in (0, 1, 2047, 2048, 4095):
        assert left[k] == model.coefficient(a, k)
        schoolbook = sum(left[i] * right[k - i] * (1 if i <= k else -1) for i in range(DEGREE))
        assert product[k] == schoolbook % Q


@pytest.mark.parametrize("name", KNOWN)
def test_the_model_gives_the_known_answers(name):
    case = KNOWN[name]
    seed = ERROR_SEED if case["errors"] else None
    words = model.pad(secret(case["secret"]), PUBLIC_SEED, seed, case["count"], case["first"])
    assert summary(words) == case["pad"]


@pytest.mark.parametrize("name", KNOWN)
def test_the_library_gives_the_known_answers(kernel, name):
    case = KNOWN[name]
    key, count, first = secret(case["secret"]), case["count"], case["first"]
    if case["errors"]:
        words = words_of(Pad(key, PUBLIC_SEED, ERROR_SEED), count, first)
    else:
        words = -removed(key, np.zeros(count, np.uint32), first)
    assert summary(words.tolist()) == case["pad"]


def plus(values, errors):
    return [value + error for value, error in zip(values, errors, strict=True)]


FAULTS = {
    "none": lambda product, errors: plus(model.coefficients(product), errors),
    "no error": lambda product, errors: model.coefficients(product),
    "half an error": lambda product, errors: plus(
        model.coefficients(product), [error // 2 for error in errors]
    ),
    "error before the inverse NTT": lambda *parts: model.coefficients(plus(*parts)),
    "all in the NTT domain": plus,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_known_answers_catch_a_wrong_error(fault):
    product = model.product(secret("near steps in block 0"), PUBLIC_SEED, 0)
    values = FAULTS[fault](product, model.errors(ERROR_SEED, 0))
    matches = summary([model.rounded(value) for value in values]) == KNOWN["errors show"]["pad"]
    assert matches == (fault == "none")


@pytest.mark.parametrize("part", ["public_element", "errors"])
def test_the_known_answers_catch_a_repeated_stream(monkeypatch, part):
    case, right = KNOWN["errors show in a later block"], getattr(model, part)
    key = secret(case["secret"])
    monkeypatch.setattr(model, part, lambda seed, block: right(seed, 0))
    words = model.pad(key, PUBLIC_SEED, ERROR_SEED, case["count"], case["first"])
    assert summary(words) != case["pad"]


def test_each_error_is_the_models(kernel):
    """Slides the coefficients past a step of the rounding, which reads the errors off the pad."""
    edge, reach = last_before_a_step(0), 20
    unit = model.numbers(secret_for([1] * DEGREE), 16)
    pads = (
        Pad(model.to_bytes([x * (edge + shift) for x in unit], 16), PUBLIC_SEED, ERROR_SEED)
        for shift in range(1 - reach, 1 + reach)
    )
    errors = sum(words_of(pad, DEGREE).astype(int) for pad in pads) - reach
    assert errors.tolist() == model.errors(ERROR_SEED, 0)
    assert abs(errors.mean()) < 0.2
    assert 3.85 < errors.std() < 4.15


def test_drawn_pads_have_fresh_secrets_and_errors():
    secrets, count = [memoryview(bytearray(SECRET.size)) for _ in range(2)], 250 * DEGREE
    first, _ = (Pad.draw(each, PUBLIC_SEED) for each in secrets)
    assert secrets[0] != secrets[1]
    assert max(model.numbers(secrets[0], 16)).bit_length() == 111
    words = words_of(first, count)
    moved = removed(secrets[0], words).view(np.int32)  # 50 on average; none once in 2^71 runs
    assert np.abs(moved).max() == 1
    assert (words != words_of(Pad(secrets[0], PUBLIC_SEED, bytes(32)), count)).any()


@pytest.mark.parametrize("nodes", [1, 2, 100])
def test_a_sum_of_pads_is_within_the_slack(nodes):
    total, key, keys = np.zeros(DEGREE + 3, np.uint32), bytearray(SECRET.size), 0
    for _ in range(nodes):
        Pad.draw(memoryview(key), PUBLIC_SEED).add(total.data, total.data, 5)
        keys += int.from_bytes(key, "little")
    left = removed(keys.to_bytes(SECRET.size, "little"), total, 5).view(np.int32)
    assert np.abs(left).max() <= math.floor((nodes + 1) / 2 + nodes / 2000)


def test_misuse_is_refused():
    words = memoryview(bytearray(8))
    with pytest.raises(SecaggError, match="contract"):
        Pad(secret("random"), PUBLIC_SEED, None).add(words, None, 0)
    with pytest.raises(UsageError, match="65536 bytes"):
        Pad(bytes(16), PUBLIC_SEED, None)
    pad = Pad(secret("random"), PUBLIC_SEED, ERROR_SEED)
    with pytest.raises(UsageError, match="bytes"):
        pad.add(words[:7], None, 0)
    pad.close()
    with pytest.raises(UsageError, match="closed"):
        pad.add(words, None, 0)
    assert not any(words)


@given(st.sampled_from([1, 2, 4]), st.lists(st.binary(min_size=4, max_size=4), max_size=40))
def test_digits_follow_the_model(word_bytes, groups):
    plain = b"".join(groups)
    words = memoryview(bytearray(plain))
    digits.fold(words, word_bytes)
    assert model.numbers(words, 4) == model.fold(plain, word_bytes)
    digits.unfold(words, word_bytes)
    assert words == plain


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_folded_words_add_up_to_the_edges_of_their_range(dtype):
    edges = np.iinfo(dtype)
    sums = np.random.default_rng(0).choice([edges.min, -1, 0, 1, edges.max], 4000)
    parts = [(sums + index) // 3 for index in range(3)]
    total = np.zeros(len(sums), dtype)
    for part in parts:
        words = part.astype(dtype)
        digits.fold(words.data, words.itemsize)
        total.view(np.uint32)[:] += words.view(np.uint32)
    digits.unfold(total.data, total.itemsize)
    assert (total == sums).all()


def test_the_cost_of_the_primal_attack():
    """As in docs/concepts/schemes.md: Alkim et al.'s 2016 estimate, with errors half as wide."""
    deviation, block_size = 2, np.arange(100, 2000)[:, None]
    samples = np.arange(1, 3 * DEGREE, 16)
    dimension = DEGREE + samples + 1
    log_delta = np.log((np.pi * block_size) ** (1 / block_size) * block_size / (2 * np.pi * np.e))
    log_delta /= 2 * (block_size - 1)
    reached = (2 * block_size - dimension) * log_delta + samples / dimension * math.log(Q)
    least = block_size[(np.log(deviation * np.sqrt(block_size)) <= reached).any(axis=1)].min()
    assert (least, int(0.292 * least)) == (1012, 295)
