"""The handshake's public-key encryption: HPKE (RFC 9180) with ML-KEM-768 and X25519 together.

A ciphertext stays closed as long as either of the two holds. The `cryptography` package has this
from release 48. All else in secagg runs on older ones, so it is imported only when it is needed.
"""

import os
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import cryptography
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from .._base.errors import UsageError
from .._base.openssl import needing

_LEAST_RELEASE = 48
_MLKEM_SEED_BYTES, _MLKEM_PUBLIC_BYTES, _MLKEM_CIPHERTEXT_BYTES = 64, 1184, 1088
_X25519_BYTES, _AEAD_TAG_BYTES = 32, 16

PRIVATE_BYTES = _MLKEM_SEED_BYTES + _X25519_BYTES
PUBLIC_BYTES = _MLKEM_PUBLIC_BYTES + _X25519_BYTES
OVERHEAD_BYTES = _MLKEM_CIPHERTEXT_BYTES + _X25519_BYTES + _AEAD_TAG_BYTES


class OldCryptographyError(UsageError):
    """The message names no path, so another party may see it."""


def check_available() -> None:
    """Raise a `SecaggError` unless this machine can take part in a handshake."""
    if int(cryptography.__version__.partition(".")[0]) < _LEAST_RELEASE:
        raise OldCryptographyError(
            f"a handshake needs release {_LEAST_RELEASE} or later of the cryptography package, and "
            f'this is {cryptography.__version__}; run pip install "cryptography>={_LEAST_RELEASE}"'
        )
    _try_once()


def new_private() -> bytes:
    return os.urandom(PRIVATE_BYTES)


def public_half(private: bytes) -> bytes:
    return b"".join(key.public_key().public_bytes_raw() for key in _private_keys(private))


def encrypt(public: bytes, content: bytes, info: bytes) -> bytes | None:
    """None if `public` is no valid key. The caller words the error."""
    hpke, mlkem = _modules()
    try:
        key = hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(public[:_MLKEM_PUBLIC_BYTES]),
            X25519PublicKey.from_public_bytes(public[_MLKEM_PUBLIC_BYTES:]),
        )
        return bytes(_suite().encrypt(content, key, info=info))
    except ValueError:
        return None


def decrypter(private: bytes) -> Callable[[bytes, bytes], bytes | None]:
    """A function of a ciphertext and its `info`. It returns None for one that is not authentic."""
    key = _hybrid_key(private)

    def decrypt(ciphertext: bytes, info: bytes) -> bytes | None:
        try:
            return bytes(_suite().decrypt(ciphertext, key, info=info))
        except InvalidTag:
            return None

    return decrypt


def _hybrid_key(private: bytes) -> Any:
    hpke, _ = _modules()
    return hpke.MLKEM768X25519PrivateKey(*_private_keys(private))


def _private_keys(private: bytes) -> tuple[Any, X25519PrivateKey]:
    _, mlkem = _modules()
    return (
        mlkem.MLKEM768PrivateKey.from_seed_bytes(private[:_MLKEM_SEED_BYTES]),
        X25519PrivateKey.from_private_bytes(private[_MLKEM_SEED_BYTES:]),
    )


@cache
def _modules() -> tuple[ModuleType, ModuleType]:
    from cryptography.hazmat.primitives import hpke
    from cryptography.hazmat.primitives.asymmetric import mlkem

    return hpke, mlkem


@cache
def _suite() -> Any:
    hpke, _ = _modules()
    return hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


@cache
def _try_once() -> None:
    with needing("HPKE with ML-KEM-768"):
        _suite().encrypt(b"", _hybrid_key(new_private()).public_key())
