"""The handshake's secrets, from docs/reference/format-handshake.md. It shares no code with secagg.

HPKE is written out here, so that the page's account of it is tested and not only its name.
"""

import hashlib
import hmac
import struct

from cryptography.hazmat.primitives.asymmetric.mlkem import MLKEM768PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

HPKE_SUITE = b"HPKE" + struct.pack(">HHH", 0x647A, 0x0001, 0x0002)
HYBRID_LABEL = b"\\.//^\\"


def extract(salt, secret):
    return hmac.digest(salt, secret, "sha256")


def expand(key, info, size=32):
    return hmac.digest(key, info + b"\1", "sha256")[:size]


def hkdf(secret, salt, info):
    return expand(extract(salt, secret), info)


def positions(a, b):
    return struct.pack("<II", a, b)


def transcript(offers):
    return hashlib.sha256(b"secagg transcript" + offers).digest()


def pair_secret(transcript, a, b, drawn_by_a, drawn_by_b, static):
    return hkdf(drawn_by_a + drawn_by_b + static, transcript, b"secagg pair" + positions(a, b))


def group_key(transcript, contributions):
    return hkdf(b"".join(contributions), transcript, b"secagg group key")


def key_check(transcript, group_key):
    return hkdf(group_key, transcript, b"secagg group key check")


def round_key(secret, digest, label, a, b):
    return hkdf(secret, digest, label + positions(a, b))


def tag_key(group_key, digest):
    return hkdf(group_key, digest, b"secagg sum tag")


def private_keys(private):
    lattice = MLKEM768PrivateKey.from_seed_bytes(private[:64])
    return lattice, X25519PrivateKey.from_private_bytes(private[64:])


def public_half(private):
    return b"".join(key.public_key().public_bytes_raw() for key in private_keys(private))


def decrypt(private, ciphertext, info):
    lattice, curve = private_keys(private)
    encapsulated, ephemeral, sealed = ciphertext[:1088], ciphertext[1088:1120], ciphertext[1120:]
    both = lattice.decapsulate(encapsulated)
    both += curve.exchange(X25519PublicKey.from_public_bytes(ephemeral))
    own = curve.public_key().public_bytes_raw()
    shared = hashlib.sha3_256(both + ephemeral + own + HYBRID_LABEL).digest()

    # The key schedule of RFC 9180, section 5.1, in the base mode.
    label = b"HPKE-v1" + HPKE_SUITE
    context = b"\0" + extract(b"", label + b"psk_id_hash")
    context += extract(b"", label + b"info_hash" + info)
    secret = extract(shared, label + b"secret")
    key = expand(secret, struct.pack(">H", 32) + label + b"key" + context)
    nonce = expand(secret, struct.pack(">H", 12) + label + b"base_nonce" + context, 12)
    return AESGCM(key).decrypt(nonce, sealed, None)
