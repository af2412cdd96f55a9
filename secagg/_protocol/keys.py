"""One party's keys for one round. Each is bound to the request, to both ends and to its use."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from .._codec import wire
from .._codec.kinds import Kind
from .._native.base import Buffer
from .._native.vectors import SEED_BYTES, Mask
from .identity import Identity, pair_secret
from .session import Session, roster_of

NONCE_BYTES = 12
TAG_BYTES = 16


class RoundKeys:
    def __init__(self, session: Session, identity: Identity, position: int, digest: bytes) -> None:
        self._session, self._identity, self._digest = session, identity, digest
        self.position = position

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
        key = self.message_key(kind, sender, self.position)
        try:
            return AESGCM(key).decrypt(bytes(nonce), bytes(sealed), header)
        except InvalidTag:
            return None

    def _derive(self, label: bytes, first: int, second: int) -> bytes:
        peer = roster_of(self._session).party(second if first == self.position else first)
        info = label + wire.uint(first, 4) + wire.uint(second, 4)
        hkdf = HKDF(SHA256(), SEED_BYTES, salt=self._digest, info=info)
        return hkdf.derive(pair_secret(self._identity, peer))
