"""A party's long-term keys: Ed25519 to sign, X25519 to agree on pair secrets."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from .._base.checks import quoted, text
from .._base.errors import PeerError, UsageError
from .._base.limits import MAX_NAME_BYTES
from .._base.unpicklable import Unpicklable
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.stored import Stored
from .algorithms import check_key_algorithms

KEY_BYTES = 32
SIGNATURE_BYTES = 64

# The y coordinates of Ed25519's eight points of small order. Anybody can sign for such a key.
_FIELD = 2**255 - 19
_ORDER_8 = 2707385501144840649318225287225658788936804267575313519463743609750303402022
_SMALL_ORDER = frozenset((0, 1, _FIELD - 1, _ORDER_8, _FIELD - _ORDER_8))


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


class Identity(Stored, Unpicklable):
    """A party's name and private keys. Make one with `generate`, and share only `.public`."""

    _kind = Kind.IDENTITY
    _private = True
    _instead = "save it to a file, and call Identity.load in the other process"

    def __init__(self, name: str, signing_key: bytes, exchange_key: bytes, /) -> None:
        check_key_algorithms()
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
        """Make fresh keys, from the operating system's randomness.

        Raises:
            UsageError: `name` is empty, too long, or not printable text.
            SecaggError: OpenSSL's configuration forbids the keys' algorithms.
        """
        return cls(name, os.urandom(KEY_BYTES), os.urandom(KEY_BYTES))

    @property
    def name(self) -> str:
        """The party's name on rosters."""
        return self._public.name

    @property
    def public(self) -> PublicIdentity:
        """The half to give to the other parties."""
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


def party_field(party: PublicIdentity) -> bytes:
    return party._fields()


def read_party(reader: wire.Reader) -> PublicIdentity:
    return PublicIdentity._read(reader)


def check_distinct(parties: Sequence[PublicIdentity]) -> None:
    for part in ("name", "_signing_key", "_exchange_key"):
        uses = Counter(getattr(party, part) for party in parties)
        if len(uses) < len(parties):
            twins = [party.name for party in parties if uses[getattr(party, part)] > 1]
            raise UsageError(
                f"{quoted(twins)} share a name or a key; every node, and the aggregator, needs an "
                "identity of its own"
            )


def check_signing_keys(parties: Sequence[PublicIdentity]) -> None:
    for party in parties:
        # The top bit is the sign of x, and verifiers accept a y that is not reduced.
        if int.from_bytes(party._signing_key, "little") % 2**255 % _FIELD in _SMALL_ORDER:
            raise UsageError(
                f"the signing key of {party.name!r} has small order, so anybody could sign in its "
                "name; it needs a new identity"
            )
