"""`secagg.jl`, with long-term keys."""

import hashlib
import stat
import struct

import gmpy2
import jl_model as model
import numpy as np
import pytest

from secagg import DropoutError, PeerError, RangeError, StorageError, UsageError, jl

HEADER_BYTES = 44


@pytest.fixture
def keys():
    return jl.generate_keys(3)


def stored_key(index, secret, version=1):
    """A key of a two-node set, written from the format's description."""
    body = struct.pack("<4sH16sIIQH", b"SAJK", version, b"s" * 16, index, 2, 0, 256)
    body += model.to_bytes([jl.RSA_2048], 256) + model.to_bytes([secret], 536)
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("word_bits", [32, 64])
def test_messages_match_the_model_and_the_format(word_bits):
    secrets, values = [2**4224 - 1, 3**2600], list(range(-35, 35))
    context = b"period" + model.to_bytes([7], 8)
    messages = []
    for index, secret in enumerate(secrets, 1):
        key = jl.Key.from_bytes(stored_key(index, secret))
        assert key.to_bytes() == stored_key(index, secret)
        plaintexts = model.pack(jl.RSA_2048, values, word_bits)
        messages.append(
            struct.pack("<4sH16sIQHQ", b"SAJM", 1, b"s" * 16, index, 7, word_bits // 8, 70)
            + model.to_bytes(model.encrypt(jl.RSA_2048, context, plaintexts, [secret]), 512)
        )
        assert jl.protect(key, 7, values, word_bits=word_bits) == messages[-1]
    hub = jl.Key.from_bytes(stored_key(0, sum(secrets)))
    assert jl.aggregate(hub, 7, messages).tolist() == [2 * value for value in values]


@pytest.mark.parametrize("word_bits", [32, 64])
@pytest.mark.parametrize("nodes", [2, 3, 5])
def test_the_largest_values_sum_and_larger_ones_are_refused(word_bits, nodes):
    hub, node_keys = jl.generate_keys(nodes)
    limit = (2 ** (word_bits - 1) - 1) // nodes
    for value in (limit + 1, -limit - 1):
        with pytest.raises(RangeError, match=f"{limit:,}"):
            jl.protect(node_keys[0], 0, [0, value], word_bits=word_bits)
    values = np.array([limit, -limit, -limit, limit, limit, 0, -1])
    messages = (jl.protect(key, 0, values, word_bits=word_bits) for key in reversed(node_keys))
    assert jl.aggregate(hub, 0, messages).tolist() == (nodes * values).tolist()


@pytest.mark.parametrize("dtype", ["bool", "uint8", ">i4", "uint64"])
def test_any_integer_array_is_read_by_value(keys, dtype):
    values = np.array([1, 1, 0, 1], dtype)[::2]
    assert jl.aggregate(keys[0], 0, [jl.protect(k, 0, values) for k in keys[1]]).tolist() == [3, 0]


@pytest.mark.parametrize("values", [[0.5], [], [[1]], [[1], [2, 3]], 3, "12", [2**70], None])
def test_other_values_are_refused(keys, values):
    with pytest.raises(UsageError, match="sequence of integers"):
        jl.protect(keys[1][0], 0, values)


@pytest.mark.parametrize("bits", [2048, 3072])
def test_a_generated_modulus_works(bits):
    modulus = jl.generate_modulus(bits)
    assert modulus.bit_length() == bits
    hub, node_keys = jl.generate_keys(2, modulus=modulus)
    assert jl.aggregate(hub, 1, [jl.protect(key, 1, [-4]) for key in node_keys]).tolist() == [-8]


def test_the_default_modulus_is_the_challenge_number():
    digest = hashlib.sha256(str(jl.RSA_2048).encode()).hexdigest()
    assert digest == "b3c2468add10e2a0c4a251d9d2bac4ba04d4b3527156ceead43a1305e03f1fc0"


def test_weak_moduli_are_refused():
    prime = int(gmpy2.next_prime(3 << 1022))
    weak = {
        "2,047 bits": [jl.RSA_2048 >> 1],
        "8,193 bits": [2**8192 + 1],
        "must be": [-jl.RSA_2048, "7", None],
        "anyone can factor": [
            2 * jl.RSA_2048,
            997 * jl.RSA_2048,
            2**2203 - 1,
            prime**2,
            prime**3,
            prime * int(gmpy2.next_prime(prime)),
        ],
    }
    for reason, moduli in weak.items():
        for modulus in moduli:
            with pytest.raises(UsageError, match=reason):
                jl.generate_keys(2, modulus=modulus)
    with pytest.raises(UsageError, match="2048 or 3072"):
        jl.generate_modulus(1024)


def test_a_period_is_protected_once_also_after_saving(keys, tmp_path):
    key, path = keys[1][0], tmp_path / "node.key"
    jl.protect(key, 5, [1])
    key.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    for same_key in (key, jl.Key.load(path)):
        for period in (4, 5):
            with pytest.raises(UsageError, match="has protected period 5"):
                jl.protect(same_key, period, [2])
    with pytest.raises(StorageError, match="exists"):
        key.save(path)


def test_a_cancelled_protect_spends_nothing(keys):
    with pytest.raises(ZeroDivisionError):
        jl.protect(keys[1][0], 0, [1], progress=lambda done, total: 1 / (total - done))
    assert keys[1][0].next_period == 0


def test_bad_messages_are_refused_by_name(keys):
    hub, (a, b, c) = keys
    good = [jl.protect(key, 1, [1, 2]) for key in (a, b)]
    copy = jl.Key.from_bytes(c.to_bytes())
    last = jl.protect(c, 1, [1, 2])
    bad = {
        "two messages from node 1": good[0],
        "node 3's message is for period 2": jl.protect(c, 2, [1, 2]),
        "node 3 sent 3 words": jl.protect(copy, 1, [1, 2, 3]),
        "node 3 used a key": jl.protect(jl.generate_keys(3)[1][2], 1, [1, 2]),
        "node 3: a ciphertext is outside": last[:HEADER_BYTES] + model.to_bytes([jl.RSA_2048], 512),
        "cut short": last[:-1],
        "no secagg Joye-Libert message": b"",
    }
    for reason, message in bad.items():
        with pytest.raises(PeerError, match=reason):
            jl.aggregate(hub, 1, [*good, message])
    for at in [*range(HEADER_BYTES), 300]:
        with pytest.raises(PeerError):
            jl.aggregate(hub, 1, [last[:at] + bytes([last[at] ^ 1]) + last[at + 1 :], *good])
    with pytest.raises(DropoutError, match="no message from node 3"):
        jl.aggregate(hub, 1, good)
    assert jl.aggregate(hub, 1, [*good, last]).tolist() == [3, 6]


def test_mistaken_arguments_are_refused(keys):
    hub, (node, *_) = keys
    for mistake in (
        lambda: jl.generate_keys(1),
        lambda: jl.protect(hub, 0, [1]),
        lambda: jl.protect(node, -1, [1]),
        lambda: jl.protect(node, 1.5, [1]),
        lambda: jl.protect(node, 0, [1], word_bits=16),
        lambda: jl.aggregate(node, 0, []),
        lambda: jl.aggregate(hub, 0, b"one message"),
        lambda: jl.aggregate(hub, 0, ["text"]),
        lambda: jl.Key.from_bytes("text"),
    ):
        with pytest.raises(UsageError):
            mistake()


def test_a_damaged_or_newer_key_is_refused(tmp_path):
    data = stored_key(1, 5)
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(UsageError):
                jl.Key.from_bytes(damaged)
    (tmp_path / "key").write_bytes(stored_key(1, 5, version=2))
    with pytest.raises(StorageError, match="version 2"):
        jl.Key.load(tmp_path / "key")


def test_a_key_shows_no_secret(keys):
    assert repr(keys[1][1]) == "Key(index=2, nodes=3, next_period=0)"
