"""The handshake's messages, and the secrets that follow from them.

Long-term keys can be stolen, and a quantum computer could break them. So once a run, the nodes
agree on fresh secrets, in three exchanges that the aggregator only carries:

1. Offer. Each node signs the public half of a new hybrid key pair.
2. Seal. Each node gets all offers, whose hash is the transcript. To every other member it encrypts
   a secret for their pair, and its contribution to the group key.
3. Open. Each node decrypts what the others have sealed for it, and erases its private half.

The transcript is in every ciphertext and every signature of step 2. It holds the node's own new
offer, so nothing that was recorded earlier fits it. Nodes that were shown different offers have
different transcripts, and cannot finish with each other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._base.errors import PeerError, UsageError
from .._codec import wire
from .._codec.kinds import PROTOCOL_PREFIX_BYTES, Kind
from .._codec.wire import DIGEST_BYTES
from .._native.base import Buffer
from . import hybrid
from .graph import Graph
from .identity import SIGNATURE_BYTES, Identity, has_signed, sign
from .keys import derive
from .roster import AGGREGATOR
from .session import Session, check_session_digest, digest_of, roster_of

ID_BYTES = SECRET_BYTES = 32
# Each ask, and the reply to it.
REPLY_TO = {
    Kind.OFFER_ASK: Kind.OFFER,
    Kind.SEAL_ASK: Kind.SEAL_REPLY,
    Kind.OPEN_ASK: Kind.OPEN_REPLY,
}
_FRAME_BYTES = PROTOCOL_PREFIX_BYTES + DIGEST_BYTES + ID_BYTES + 4 + SIGNATURE_BYTES
OFFER_BYTES = _FRAME_BYTES + hybrid.PUBLIC_BYTES
_CIPHERTEXT_BYTES = 2 * SECRET_BYTES + hybrid.OVERHEAD_BYTES
SEALED_BYTES = _CIPHERTEXT_BYTES + SIGNATURE_BYTES


@dataclass(frozen=True)
class HandshakeMessage:
    """An ask or a reply. Its `sender`, a node's position or `AGGREGATOR`, signs all of it."""

    kind: Kind
    handshake_id: bytes
    sender: int
    content: bytes = b""

    def signed_by(self, identity: Identity, session: Session) -> bytes:
        sender = wire.uint(self.sender, 4)
        body = self.kind.prefix() + digest_of(session) + self.handshake_id + sender + self.content
        return body + sign(identity, body)

    @classmethod
    def parse(cls, data: Buffer, session: Session | None, *kinds: Kind) -> "HandshakeMessage":
        """Without a session, the signature goes unchecked: that is for inspection only."""
        view = wire.as_bytes(data)
        reader = wire.open_message(view, *kinds)
        signature = bytes(reader.take_last(SIGNATURE_BYTES))
        session_digest, handshake_id = reader.raw(DIGEST_BYTES), reader.raw(ID_BYTES)
        message = cls(reader.kind, handshake_id, reader.uint(4), reader.raw(reader.remaining))
        if session is None:
            return message
        check_session_digest(session, session_digest, reader.label)
        if message.kind in REPLY_TO:
            may_send = message.sender == AGGREGATOR
        else:
            may_send = message.sender < len(session.nodes)
        if not may_send:
            raise reader.damaged("its sender is no party that sends such messages")
        sender = roster_of(session).party(message.sender)
        if not has_signed(sender, signature, bytes(view[:-SIGNATURE_BYTES])):
            raise PeerError(
                f"this {reader.label} is damaged, or {sender.name!r} did not sign it; have it "
                "sent again"
            )
        return message


class Secrets(NamedTuple):
    """What one node seals for another."""

    contribution: bytes  # to the group key; every member gets the same
    pair: bytes

    def __repr__(self) -> str:
        return "Secrets(...)"


def exchange_number(kind: Kind) -> int:
    """Which of the three exchanges an ask or a reply belongs to, counted from 1."""
    return next(number for number, pair in enumerate(REPLY_TO.items(), 1) if kind in pair)


def transcript_of(offers: bytes) -> bytes:
    """`offers` lie end to end, in roster order, as a seal ask holds them."""
    return wire.sha256(b"secagg transcript", offers)


def read_offers(session: Session, ask: HandshakeMessage) -> dict[int, bytes]:
    """Check the offers of a seal ask, and return each member's public key, in roster order."""
    reader, keys, previous = wire.Reader(ask.content, ask.kind), {}, -1
    while reader.remaining:
        offer = HandshakeMessage.parse(reader.take(OFFER_BYTES), session, Kind.OFFER)
        if offer.handshake_id != ask.handshake_id:
            name = session.nodes[offer.sender].name
            raise handshake_refusal(f"the offer of {name!r} is from another handshake")
        if offer.sender <= previous:
            raise reader.damaged("it must hold one offer of each member, in roster order")
        keys[offer.sender], previous = offer.content, offer.sender
    try:
        Graph(session, tuple(keys))
    except UsageError as error:
        raise handshake_refusal(f"its members break the session's policy: {error}") from None
    return keys


def seal(
    identity: Identity, transcript: bytes, route: tuple[int, int], public: bytes, secrets: Secrets
) -> bytes | None:
    """Encrypt and sign. `route` is (sender, recipient). None if `public` is no valid key."""
    info = _info(transcript, route)
    ciphertext = hybrid.encrypt(public, b"".join(secrets), info)
    if ciphertext is None:
        return None
    return ciphertext + sign(identity, info + ciphertext)


def open_sealed(
    session: Session,
    private: bytes,
    transcript: bytes,
    recipient: int,
    senders: Sequence[int],
    content: bytes,
) -> dict[int, Secrets]:
    """Check an open ask's content, which must hold one sealed message of each of `senders`."""
    if len(content) != SEALED_BYTES * len(senders):
        raise handshake_refusal("it lacks one sealed message from every other member")
    reader, decrypt, opened = wire.Reader(content, Kind.OPEN_ASK), hybrid.decrypter(private), {}
    for sender in senders:
        ciphertext, signature = reader.raw(_CIPHERTEXT_BYTES), reader.raw(SIGNATURE_BYTES)
        party, info = session.nodes[sender], _info(transcript, (sender, recipient))
        # HPKE does not say who encrypted: anybody who has the public half can.
        if not has_signed(party, signature, info + ciphertext):
            raise handshake_refusal(
                f"{party.name!r} did not seal these secrets for this node, or saw other offers"
            )
        if (plain := decrypt(ciphertext, info)) is None:
            raise handshake_refusal(f"the secrets that {party.name!r} sealed are damaged")
        opened[sender] = Secrets(plain[:SECRET_BYTES], plain[SECRET_BYTES:])
    return opened


def fresh_pair_secret(
    transcript: bytes, one: tuple[int, bytes], other: tuple[int, bytes], static: bytes
) -> bytes:
    """`one` and `other` are each a position, and the secret that it drew for this pair.

    The pair's static secret goes in too, so the result is never weaker than that.
    """
    (first, first_secret), (second, second_secret) = sorted((one, other))
    info = b"secagg pair" + wire.uint(first, 4) + wire.uint(second, 4)
    return derive(first_secret + second_secret + static, transcript, info)


def group_key_of(transcript: bytes, contributions: Mapping[int, bytes]) -> bytes:
    in_roster_order = b"".join(contributions[member] for member in sorted(contributions))
    return derive(in_roster_order, transcript, b"secagg group key")


def confirmation(transcript: bytes, group_key: bytes) -> bytes:
    """An open reply's content. It shows whether two nodes have the same key, and not the key."""
    return transcript + derive(group_key, transcript, b"secagg group key check")


def handshake_refusal(reason: str) -> PeerError:
    return PeerError(f"this handshake is refused: {reason}; start a new one")


def _info(transcript: bytes, route: tuple[int, int]) -> bytes:
    positions = b"".join(wire.uint(position, 4) for position in route)
    return Kind.SEALED_SECRETS.prefix() + transcript + positions
