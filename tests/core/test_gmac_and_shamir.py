import itertools
import random

import pytest
import reference
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secagg import SecaggError
from secagg._native import gmac, shamir

CHUNK = 262144


@pytest.mark.parametrize("size", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 9 * CHUNK + 5])
def test_tags_are_gmac_of_each_chunk(size):
    rng = random.Random(size)
    key, nonce, message = rng.randbytes(32), rng.randbytes(12), rng.randbytes(size)
    wanted = b"".join(
        AESGCM(key).encrypt(
            (int.from_bytes(nonce, "big") ^ index).to_bytes(12, "big"),
            b"",
            message[at : at + CHUNK],
        )
        for index, at in enumerate(range(0, max(size, 1), CHUNK))
    )
    tags = bytearray(gmac.tags_size(size))
    gmac.authenticate(memoryview(tags), message, key, nonce)
    assert tags == wanted
    assert gmac.is_authentic(tags, message, key, nonce)
    tags[-1] ^= 1
    assert not gmac.is_authentic(tags, message, key, nonce)


def test_chunks_cannot_change_places():
    first, second, tags = bytes(CHUNK), b"\1" * CHUNK, bytearray(32)
    gmac.authenticate(memoryview(tags), first + second, bytes(32), bytes(12))
    assert not gmac.is_authentic(tags[16:] + tags[:16], second + first, bytes(32), bytes(12))


def split(secrets, holders, threshold):
    joined, size = shamir.split(secrets, holders, threshold), len(secrets)
    return {index: joined[index * size : (index + 1) * size] for index in range(holders)}


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("size", [1, 31, 32, 33, 100])
def test_the_models_shares_combine(size):
    coefficients = [random.Random(degree).randbytes(size) for degree in range(4)]
    shares = {i: reference.shamir_share(coefficients, i + 1) for i in (0, 7, 128, 254)}
    assert shamir.combine(shares, size) == coefficients[0]


@pytest.mark.usefixtures("kernel")
def test_exactly_the_subsets_that_reach_the_threshold_give_the_secrets():
    secrets = random.Random(0).randbytes(77)
    shares = split(secrets, 6, 4)
    for count in range(1, 7):
        for chosen in itertools.combinations(shares, count):
            combined = shamir.combine({index: shares[index] for index in chosen}, 77)
            assert (combined == secrets) == (count >= 4)


def test_shares_are_fresh_and_spread_over_the_field():
    first, second = (split(bytes(20_000), 255, 2)[254] for _ in range(2))
    assert first != second
    assert len(set(first)) == 256


@pytest.mark.parametrize(("holders", "threshold"), [(3, 0), (3, 4), (256, 2)])
def test_impossible_sharings_are_refused(holders, threshold):
    with pytest.raises(SecaggError):
        shamir.split(b"secret", holders, threshold)
