"""The scheme's payload, byte by byte, apart from any round."""

import math
import os
from fractions import Fraction

import lattice_model as model
import numpy as np
import pytest

from secagg._native import vectors
from secagg._native.lattice import SECRET
from secagg._native.vectors import Mask, Run
from secagg._schemes import vector as vector_module
from secagg._schemes.lattice import Lattice, slack
from secagg._schemes.scheme import no_progress
from secagg._schemes.vector import HEAD, Vector, runs_within

DIGEST = bytes(range(32))
MASKS = [Mask(b"a" * 32, subtract=False), Mask(b"b" * 32, subtract=True)]
CANCELLING = [Mask(mask.seed, not mask.subtract) for mask in MASKS]


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(vector_module, "WINDOW_BYTES", 10_000)


def vector_of(word_bytes):
    narrow = tuple(Run(word_bytes, size // word_bytes) for size in (304, 30_000, 5004))
    return Vector((HEAD,), (Run(16, 700), Run(8, 3)), narrow)


class RandomWords:
    def __init__(self, vector):
        self.runs, self.plain = vector.runs, os.urandom(vector.size)

    def write(self, out, start, masks=(), *, accumulate=False):
        runs, plain = runs_within(self.runs, start, len(out)), self.plain[start : start + len(out)]
        if accumulate:
            vectors.add(out, plain, runs)
        else:
            out[:] = plain
        if masks:
            vectors.apply_masks(out, out, runs, masks, offset=start)


def payload_of(scheme, words, way, progress=no_progress, payload=None):
    if way == "streamed":
        return b"".join(bytes(part) for part in scheme.stream(words, MASKS, progress))
    payload = payload or memoryview(bytearray(scheme.payload_size))
    if precomputed := way == "precomputed":
        scheme.precompute(payload, MASKS, progress)
    scheme.protect(payload, words, () if precomputed else MASKS, progress, precomputed=precomputed)
    return bytes(payload)


def without_masks(vector, payload):
    """The exact words and the secret."""
    opened = memoryview(bytearray(payload[: vector.narrow_start + SECRET.size]))
    vectors.apply_masks(opened, opened, (*vector.head, *vector.exact, SECRET), CANCELLING)
    return bytes(opened[: vector.narrow_start]), bytes(opened[vector.narrow_start :])


@pytest.mark.parametrize(
    ("way", "word_bytes"), [("whole", 1), ("precomputed", 2), ("streamed", 2), ("whole", 4)]
)
def test_the_payload_is_the_models(way, word_bytes):
    vector = vector_of(word_bytes)
    words = RandomWords(vector)
    payload = payload_of(Lattice(vector, DIGEST), words, way)
    exact, secret = without_masks(vector, payload)
    assert exact == words.plain[: vector.narrow_start]
    assert max(model.numbers(secret, 16)).bit_length() == 111
    digits = np.uint32(model.fold(words.plain[vector.narrow_start :], word_bytes))
    sent = np.frombuffer(payload[vector.narrow_start + SECRET.size :], np.uint32)
    moved = (sent - digits - np.uint32(model.pad(secret, DIGEST, None, len(digits)))).view(np.int32)
    assert np.abs(moved).max() <= 1  # by the errors, whose seed is gone
    assert np.count_nonzero(moved) < 20


@pytest.mark.parametrize("way", ["whole", "precomputed", "streamed"])
def test_each_payload_has_its_own_secret_and_has_errors(monkeypatch, way):
    monkeypatch.setattr(vector_module, "WINDOW_BYTES", 2**20)
    vector = Vector(narrow=(Run(4, 10**6),))
    scheme, words = Lattice(vector, DIGEST), RandomWords(vector)
    first, second = (payload_of(scheme, words, way) for _ in range(2))
    assert without_masks(vector, first)[1] != without_masks(vector, second)[1]
    opened = scheme.open(memoryview(first), CANCELLING, no_progress)(HEAD.size, 4 * 10**6)
    moved = np.frombuffer(opened, np.int32) - np.frombuffer(words.plain[HEAD.size :], np.int32)
    assert np.abs(moved).max() == 1  # about 50 words move


def test_a_sum_is_added_by_windows_and_read_by_tensors():
    vector = vector_of(2)
    scheme, words = Lattice(vector, DIGEST), RandomWords(vector)
    payload, total = payload_of(scheme, words, "whole"), memoryview(bytearray(scheme.payload_size))
    for window in scheme.windows:
        scheme.add(total, payload[window], window.start)
    read, start = scheme.open(total, CANCELLING, no_progress), 0
    for run in (*vector.head, *vector.exact, *vector.narrow):
        sent = np.frombuffer(words.plain[start : start + run.size], np.int16)
        moved = np.frombuffer(read(start, run.size), np.int16) - sent
        assert np.abs(moved).max() <= (start >= vector.narrow_start)
        start += run.size
    assert total == payload


@pytest.mark.parametrize("way", ["whole", "precomputed"])
def test_a_payload_that_is_stopped_is_wiped(way):
    def stop(done, total):
        if done == total - 1:
            raise KeyboardInterrupt

    vector = vector_of(2)
    scheme = Lattice(vector, DIGEST)
    payload = memoryview(bytearray(scheme.payload_size))
    with pytest.raises(KeyboardInterrupt):
        payload_of(scheme, RandomWords(vector), way, stop, payload)
    assert not any(payload)


@pytest.mark.parametrize("nodes", [1, 2, 3, 100, 1999, 2000, 2001, 2**17])
def test_the_slack_covers_every_rounding_and_error(nodes):
    assert slack(nodes) == math.ceil(Fraction(nodes + 1, 2) + Fraction(nodes, 2000))
    assert slack(nodes) >= Fraction(nodes + 1, 2) + Fraction(32 * nodes * 2**32, model.Q)
