"""One party's keys for one round.

Each pair of parties has one secret. It is long-term, from X25519, except that under a handshake two
nodes use only the fresh one that it gave them. Every key is derived from that secret by HKDF, with
the request's digest as the salt. HKDF's `info` holds a label for the key's use, and both parties'
positions, in order.

So a key belongs to one request, two parties and one use. Two nodes that were sent different
requests get unrelated masks, which do not cancel. A message cannot be replayed in another round,
sent back to its sender, or passed off as another kind of message.
"""

from collections.abc import Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .._base.errors import PeerError
from .._codec import wire
from .._codec.kinds import Kind
from .._native.base import Buffer
from .._native.vectors import SEED_BYTES, Mask
from .identity import Identity, pair_secret
from .roster import AGGREGATOR
from .session import Session, roster_of

NONCE_BYTES = 12
TAG_BYTES = 16


class RoundKeys:
    """The keys of the party at `position`. `digest` is that of a request, or of a second sum.

    `fresh` holds a node's secret with each member of its handshake, itself included.
    """

    def __init__(
        self,
        session: Session,
        identity: Identity,
        position: int,
        digest: bytes,
        fresh: Mapping[int, bytes] | None = None,
    ) -> None:
        self._session, self._identity, self._digest = session, identity, digest
        self.position, self._fresh = position, fresh or {}

    def mask(self, peer: int) -> Mask:
        """The earlier of two parties adds their stream, and the later subtracts it."""
        first, second = sorted((self.position, peer))
        return Mask(self._derive(b"secagg mask", first, second), subtract=self.position == second)

    def message_key(self, kind: Kind, sender: int, recipient: int) -> bytes:
        return self._derive(kind.prefix(), sender, recipient)

    def encrypt(
        self, kind: Kind, recipient: int, nonce: bytes, content: Buffer, header: bytes = b""
    ) -> bytes:
        key = self.message_key(kind, self.position, recipient)
        return AESGCM(key).encrypt(nonce, bytes(content), header)

    def decrypt(
        self, kind: Kind, sender: int, nonce: Buffer, sealed: Buffer, header: bytes = b""
    ) -> bytes | None:
        """The content, or None if it is not authentic. The caller words the error."""
        key = self.message_key(kind, sender, self.position)
        try:
            return AESGCM(key).decrypt(bytes(nonce), bytes(sealed), header)
        except InvalidTag:
            return None

    def _derive(self, label: bytes, first: int, second: int) -> bytes:
        """One of `first` and `second` is this party."""
        secret = self._secret_with(second if first == self.position else first)
        return derive(secret, self._digest, label + wire.uint(first, 4) + wire.uint(second, 4))

    def _secret_with(self, peer: int) -> bytes:
        party = roster_of(self._session).party(peer)
        if not self._session.handshake or AGGREGATOR in (self.position, peer):
            return pair_secret(self._identity, party)
        if peer not in self._fresh:
            raise PeerError(
                f"this node no longer has that round's key with {party.name!r}; go on to a new "
                "round, after a handshake"
            )
        return self._fresh[peer]


def derive(secret: bytes, salt: bytes, info: bytes) -> bytes:
    return HKDF(SHA256(), SEED_BYTES, salt=salt, info=info).derive(secret)
