"""Trying each algorithm of the protocol once, so that a missing one shows before any round."""

from functools import cache

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .._base.openssl import needing
from .._native import gmac, hashing, vectors

_KEY, _NONCE, _MESSAGE = bytes(range(32)), bytes(12), bytes(8)


@cache
def check_key_algorithms() -> None:
    """Raise `OpenSSLError` unless an identity's keys can be used."""
    with needing("Ed25519"):
        Ed25519PrivateKey.from_private_bytes(_KEY).sign(_MESSAGE)
    with needing("X25519"):
        private = X25519PrivateKey.from_private_bytes(_KEY)
        private.exchange(private.public_key())


@cache
def check_round_algorithms() -> None:
    """Raise `OpenSSLError` unless a party that has its identity can take part in a round."""
    with needing("HKDF with SHA-256"):
        HKDF(SHA256(), len(_KEY), salt=_KEY, info=_MESSAGE).derive(_KEY)
    with needing("AES-GCM"):
        AESGCM(_KEY).encrypt(_NONCE, _MESSAGE, None)
    # Calls into libsecagg raise that error themselves.
    hashing.chunk_digests([_MESSAGE])
    tags = memoryview(bytearray(gmac.tags_size(len(_MESSAGE))))
    gmac.authenticate(tags, _MESSAGE, _KEY, _NONCE)
    word, mask = memoryview(bytearray(8)), vectors.Mask(_KEY, subtract=False)
    vectors.apply_masks(word, None, [vectors.Run(word_bytes=8, count=1)], [mask])
