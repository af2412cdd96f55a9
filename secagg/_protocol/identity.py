"""A party's long-term keys: Ed25519 to sign, X25519 to agree on pair secrets."""

import os
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from .._base.checks import text
from .._base.errors import PeerError
from .._base.limits import MAX_NAME_BYTES
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.stored import Stored

KEY_BYTES = 32
SIGNATURE_BYTES = 64


@dataclass(frozen=True)
class PublicIdentity(Stored):
    """The half of an identity that goes into rosters. Get one from `Identity.public`."""

    name: str
    _signing_key: bytes = field(repr=False)
    _exchange_key: bytes = field(repr=False)

    _kind = Kind.PUBLIC_IDENTITY

    @property
    def fingerprint(self) -> str:
        """For operators to compare over a channel that the aggregator does not control."""
        return self.to_bytes()[-wire.DIGEST_BYTES :].hex()

    def _fields(self) -> bytes:
        return wire.text(self.name) + self._signing_key + self._exchange_key

    @classmethod
    def _read(cls, reader: wire.Reader) -> "PublicIdentity":
        name = text("a name", reader.text(MAX_NAME_BYTES), MAX_NAME_BYTES, in_bytes=True)
        return cls(name, reader.raw(KEY_BYTES), reader.raw(KEY_BYTES))


class Identity(Stored):
    """A party's name and private keys. Make one with `generate`, and share only `.public`."""

    _kind = Kind.IDENTITY
    _private = True

    def __init__(self, name: str, signing_key: bytes, exchange_key: bytes, /) -> None:
        self._signer = Ed25519PrivateKey.from_private_bytes(signing_key)
        self._exchanger = X25519PrivateKey.from_private_bytes(exchange_key)
        self._keys = signing_key + exchange_key
        self._pair_secrets: dict[bytes, bytes] = {}
        self._public = PublicIdentity(
            text("a name", name, MAX_NAME_BYTES, in_bytes=True),
            self._signer.public_key().public_bytes_raw(),
            self._exchanger.public_key().public_bytes_raw(),
        )

    @classmethod
    def generate(cls, name: str) -> "Identity":
        return cls(name, os.urandom(KEY_BYTES), os.urandom(KEY_BYTES))

    @property
    def name(self) -> str:
        return self._public.name

    @property
    def public(self) -> PublicIdentity:
        return self._public

    def __repr__(self) -> str:
        return f"Identity(name={self.name!r})"

    def _fields(self) -> bytes:
        return wire.text(self.name) + self._keys

    @classmethod
    def _read(cls, reader: wire.Reader) -> "Identity":
        return cls(reader.text(MAX_NAME_BYTES), reader.raw(KEY_BYTES), reader.raw(KEY_BYTES))


def sign(identity: Identity, message: bytes) -> bytes:
    return identity._signer.sign(message)


def has_signed(party: PublicIdentity, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(party._signing_key).verify(signature, message)
    except InvalidSignature:
        return False
    return True


def pair_secret(identity: Identity, peer: PublicIdentity) -> bytes:
    key = peer._exchange_key
    if key not in identity._pair_secrets:
        try:
            secret = identity._exchanger.exchange(X25519PublicKey.from_public_bytes(key))
        except ValueError:
            raise PeerError(
                f"the public key of {peer.name!r} gives no secret; it needs a new identity"
            ) from None
        identity._pair_secrets[key] = secret
    return identity._pair_secrets[key]
