"""The payload of a Joye-Libert round, byte for byte."""

import jl_model as model
import numpy as np
import pytest

from secagg import PeerError, RangeError
from secagg._native import vectors
from secagg._native.vectors import Mask, Run, Source
from secagg._schemes.jl.modulus import RSA_2048
from secagg._schemes.jl.scheme import JoyeLibert
from secagg._schemes.scheme import no_progress
from secagg._schemes.vector import HEAD, Vector

DIGEST = bytes(range(32))


class Sources(list):
    random = ()

    def write(self, out, start):
        vectors.encode(out, self)


def layout(counts):
    runs = [HEAD, *(Run(size, count) for size, count in counts.items())]
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-1000, 1000, run.count).astype(np.float32) for run in runs]
    sources = [
        Source(array, "float32", run.word_bytes, 0, 1, 2)
        for array, run in zip(arrays, runs, strict=True)
    ]
    return JoyeLibert(Vector(exact=tuple(runs[1:])), DIGEST, RSA_2048), Sources(sources)


def protect(scheme, sources, masks=(), *, precomputed=False):
    payload = memoryview(bytearray(scheme.payload_size))
    if precomputed:
        scheme.precompute(payload, masks, no_progress)
    scheme.protect(payload, sources, masks, no_progress, precomputed=precomputed)
    return payload


def integers(source):
    return source.values.astype(int).tolist()


@pytest.mark.parametrize(
    ("counts", "precomputed"),
    [
        ({}, False),
        ({4: 1}, True),
        ({16: 16, 8: 31, 4: 127}, False),
        pytest.param({16: 15 * 129 + 1}, True, marks=pytest.mark.long),
    ],
)
def test_payload_matches_the_model(counts, precomputed):
    scheme, sources = layout(counts)
    masks = [Mask(b"m" * 32, subtract=False)]
    payload = protect(scheme, sources, masks, precomputed=precomputed)

    plaintexts = [
        plaintext
        for source in sources[1:]
        for plaintext in model.pack(RSA_2048, integers(source), 8 * source.word_bytes)
    ]
    runs = [HEAD, Run(model.key_bytes(RSA_2048), min(128, len(plaintexts)))]
    masked = payload[: vectors.size_of(runs)]
    vectors.apply_masks(masked, masked, runs, [Mask(b"m" * 32, subtract=True)])
    keys = model.from_bytes(masked[48:], 536)
    assert model.from_bytes(masked[:48], 16, signed=True) == integers(sources[0])
    assert all(4224 - 64 < key.bit_length() <= 4224 for key in keys)
    assert len(set(keys)) == len(keys)
    ciphertexts = model.encrypt(RSA_2048, b"round" + DIGEST, plaintexts, keys)
    assert payload[len(masked) :] == model.to_bytes(ciphertexts, 512)


def test_a_refused_payload_leaves_the_total_and_opening_gives_the_sum():
    scheme, sources = layout({16: 2, 8: 32, 4: 63})
    first, second = protect(scheme, sources), protect(scheme, sources)
    assert first[-512:] != second[-512:]  # fresh keys
    total = memoryview(bytearray(scheme.payload_size))
    scheme.start_total(total)
    scheme.add(total, first)
    with pytest.raises(PeerError, match="outside the group"):
        scheme.add(total, bytes(second[:-512]) + bytes(512))
    assert total == first
    scheme.add(total, second)
    assert scheme.open(total, (), no_progress)(0, 48 + 2 * 16 + 32 * 8 + 63 * 4) == b"".join(
        model.to_bytes([2 * x for x in integers(source)], source.word_bytes, signed=True)
        for source in sources
    )


def test_the_sum_of_100000_of_the_largest_keys_decrypts():
    scheme, _ = layout({4: 1})
    key_sum = 100_000 * (2**4224 - 1)
    total = bytes(48) + model.to_bytes([key_sum], 536)
    total += model.to_bytes(model.encrypt(RSA_2048, b"round" + DIGEST, [9], [key_sum]), 512)
    assert scheme.open(memoryview(total), (), no_progress)(48, 4) == model.to_bytes([9], 4)


def test_a_bad_value_is_refused_before_the_long_step():
    scheme, sources = layout({4: 5})
    sources[1].values[3] = np.nan
    payload, calls = memoryview(bytearray(scheme.payload_size)), []
    with pytest.raises(RangeError):
        scheme.protect(payload, sources, (), lambda *call: calls.append(call), precomputed=False)
    assert not calls


def test_cancelling_wipes_keys_and_pads(monkeypatch):
    monkeypatch.setenv("SECAGG_THREADS", "1")
    scheme, _ = layout({4: 63 * 1000})
    payload, calls = memoryview(bytearray(scheme.payload_size)), []

    def cancel(done, total):
        calls.append((done, total))
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        scheme.precompute(payload, (), cancel)
    assert calls == [(0, 1000), (128, 1000)]
    assert not any(payload)
