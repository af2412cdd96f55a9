"""A node's three steps of a handshake. `_protocol/handshake.py` says what they achieve.

Each step is one transaction on the node's file, and its reply leaves only after that. So a node can
restart at any point, and a repeated ask gets the same reply.
"""

import os
import time

from .._base.errors import PeerError
from .._codec import wire
from .._codec.kinds import Kind, claimed_kind
from .._native.base import Buffer
from .._protocol import handshake, hybrid
from .._protocol.handshake import (
    REPLY_TO,
    SECRET_BYTES,
    HandshakeMessage,
    Secrets,
    handshake_refusal,
)
from .._protocol.identity import Identity, pair_secret
from .._protocol.session import roster_of
from .key_store import HandshakeKeys
from .node_file import NodeFile

Stored = dict[bytes, HandshakeKeys]  # by the handshake's id, oldest first
# More than one, so that a late copy of an old ask does not end the handshake that is under way.
_MOST_PENDING = 8


def is_handshake_ask(ask: Buffer) -> bool:
    return claimed_kind(ask) in REPLY_TO


def answer(file: NodeFile, identity: Identity, ask: Buffer) -> bytes:
    asked = HandshakeMessage.parse(ask, file.session, *REPLY_TO)
    if not file.session.handshake:
        raise PeerError("this ask starts a handshake, and the session's terms have none")
    hybrid.check_available()
    steps = _Steps(file, identity, asked)
    step = {Kind.OFFER_ASK: steps.offer, Kind.SEAL_ASK: steps.seal, Kind.OPEN_ASK: steps.open}
    return file.change_keys(step[asked.kind])


class _Steps:
    """Each step changes what is stored, in place, and returns the reply."""

    def __init__(self, file: NodeFile, identity: Identity, ask: HandshakeMessage) -> None:
        self._session, self._identity, self._ask = file.session, identity, ask
        self._id = ask.handshake_id
        self._position = roster_of(file.session).position_of(identity)

    def offer(self, stored: Stored) -> bytes:
        if self._ask.content:
            raise handshake_refusal("its first ask has bytes left over")
        if self._id not in stored:
            private = hybrid.new_private()
            offer = self._reply(hybrid.public_half(private))
            stored[self._id] = HandshakeKeys(self._id, time.time(), offer, private)
            pending = [keys.id for keys in stored.values() if keys.private]
            for abandoned in pending[:-_MOST_PENDING]:
                del stored[abandoned]
        return stored[self._id].offer

    def seal(self, stored: Stored) -> bytes:
        own, transcript = self._pending(stored), handshake.transcript_of(self._ask.content)
        if own.seal_reply:
            if own.transcript != transcript:
                raise handshake_refusal("this node has sealed once already, for other offers")
            return own.seal_reply
        publics = handshake.read_offers(self._session, self._ask)
        if publics.get(self._position) != hybrid.public_half(own.private):
            raise handshake_refusal("the offers lack the one that this node has just made")

        drawn = os.urandom(SECRET_BYTES * (1 + len(publics)))
        own = own._replace(transcript=transcript, members=wire.bitmap(publics), drawn=drawn)
        parts = []
        for member, secrets in _drawn_for(own).items():
            if member == self._position:
                continue
            route = (self._position, member)
            sealed = handshake.seal(self._identity, transcript, route, publics[member], secrets)
            if sealed is None:
                name = self._session.nodes[member].name
                raise handshake_refusal(f"the offer of {name!r} holds no valid key")
            parts.append(sealed)
        stored[self._id] = own._replace(seal_reply=self._reply(b"".join(parts)))
        return stored[self._id].seal_reply

    def open(self, stored: Stored) -> bytes:
        if self._id in stored and stored[self._id].pair_secrets:
            return self._confirm(stored[self._id])
        own = self._pending(stored)
        if not own.seal_reply:
            raise handshake_refusal("this node has sealed nothing for it")
        drawn, transcript, position = _drawn_for(own), own.transcript, self._position
        others = [member for member in drawn if member != position]
        received = handshake.open_sealed(
            self._session, own.private, transcript, position, others, self._ask.content
        )
        received[position] = drawn[position]
        pair_secrets = b"".join(
            handshake.fresh_pair_secret(
                transcript,
                (position, drawn[member].pair),
                (member, received[member].pair),
                pair_secret(self._identity, self._session.nodes[member]),
            )
            for member in drawn
        )
        contributions = {member: secrets.contribution for member, secrets in received.items()}

        _keep_only_group_keys(stored)
        stored[self._id] = own._replace(
            private=b"",
            drawn=b"",
            seal_reply=b"",
            pair_secrets=pair_secrets,
            group_key=handshake.group_key_of(transcript, contributions),
        )
        return self._confirm(stored[self._id])

    def _confirm(self, keys: HandshakeKeys) -> bytes:
        return self._reply(handshake.confirmation(keys.transcript, keys.group_key))

    def _pending(self, stored: Stored) -> HandshakeKeys:
        if self._id not in stored or not stored[self._id].private:
            raise handshake_refusal("this node has no offer that is still open for it")
        return stored[self._id]

    def _reply(self, content: bytes) -> bytes:
        reply = HandshakeMessage(REPLY_TO[self._ask.kind], self._id, self._position, content)
        return reply.signed_by(self._identity, self._session)


def _drawn_for(keys: HandshakeKeys) -> dict[int, Secrets]:
    contribution, pairs = keys.drawn[:SECRET_BYTES], keys.by_member(keys.drawn[SECRET_BYTES:])
    return {member: Secrets(contribution, pair) for member, pair in pairs.items()}


def _keep_only_group_keys(stored: Stored) -> None:
    """An earlier handshake's last sum may still have to be checked. A group key opens no upload."""
    for keys in list(stored.values()):
        if keys.group_key:
            stored[keys.id] = keys._replace(pair_secrets=b"")
        else:
            del stored[keys.id]
