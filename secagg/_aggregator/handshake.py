"""The aggregator's side of a handshake. It passes messages on, and learns no secret."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

from .._base.checks import quoted
from .._base.errors import DropoutError, PeerError, UsageError
from .._base.files import PathLike, new_stream, starts_with
from .._base.limits import MAX_NODES
from .._base.unpicklable import Uncopyable
from .._codec import wire
from .._codec.file_reader import FileReader
from .._codec.kinds import Kind
from .._native.base import Buffer
from .._protocol import hybrid
from .._protocol.graph import Graph, whole_groups
from .._protocol.handshake import (
    ID_BYTES,
    REPLY_TO,
    SEALED_BYTES,
    SECRET_BYTES,
    HandshakeMessage,
    exchange_number,
    transcript_of,
)
from .._protocol.identity import SIGNATURE_BYTES
from .._protocol.roster import AGGREGATOR
from .._protocol.session import check_session_digest, digest_of, roster_of
from .asks import asks_from
from .party import AggregatingParty, Agreed, identity_of, set_agreed
from .spool import Inbox

log = logging.getLogger("secagg")

_ASKS = tuple(REPLY_TO)  # in the order of the steps
_OFFER, _SEAL, _OPEN, _DONE = range(4)


class Handshake(Uncopyable):
    """Gives the nodes fresh keys. Get one from `Aggregator.handshake`, and pass it to `drive`.

    Nodes reply to each of its messages with `Node.answer`. If one is silent, it goes on without
    that node and its group, as long as the terms allow a round among the rest.
    """

    _instead = "in another process, use Handshake.save and load"

    def __init__(self, party: AggregatingParty, invited: Sequence[int], /) -> None:
        self._party, self._session, self._roster = party, party.session, roster_of(party.session)
        self._lock = threading.RLock()
        self._start(os.urandom(ID_BYTES), invited)

    @property
    def pending(self) -> tuple[str, ...]:
        """The nodes that have yet to reply in the current step."""
        with self._lock:
            return self._roster.names(self._silent())

    def pending_messages(self) -> Mapping[str, bytes]:
        """What each silent node is to be sent now."""
        with self._lock:
            silent = self._silent()
            if self._step == _OPEN:
                nodes = self._roster.nodes
                return asks_from({nodes[n].name: partial(self._open_ask, n) for n in silent})
            if not silent:
                return {}
            content = self._offers() if self._step == _SEAL else b""
            return dict.fromkeys(self._roster.names(silent), self._ask(content))

    def add(self, reply: Buffer) -> str:
        """Verify and keep a reply, and return the sender's name. A duplicate is ignored.

        Raises:
            PeerError: the reply is damaged, forged, late, or for another handshake.
            UsageError: `reply` is no bytes.
            StorageError: it cannot be held on disk.
        """
        view = wire.as_bytes(reply)
        message = HandshakeMessage.parse(view, self._session, *REPLY_TO.values())
        node, step = message.sender, exchange_number(message.kind) - 1
        name, fingerprint = self._roster.nodes[node].name, wire.sha256(view)
        what = f"the {message.kind.label} from {name!r}"
        with self._lock:
            if message.handshake_id != self._id:
                raise PeerError(f"{what} is for another handshake; send the node this one's ask")
            if self._replies[step].fingerprints.get(node) == fingerprint:
                return name
            if step != self._step or node not in self._silent():
                raise PeerError(f"{what} is not awaited: it is late, unasked, or the node's second")
            if not self._fits(message.content):
                raise PeerError(f"{what} does not hold what was asked for")
            self._replies[step].put(node, fingerprint, view)
        return name

    def follow_ups(self) -> Mapping[str, bytes]:
        """Close the current step and return the next asks by node; in the end, `{}`.

        If a node falls silent after its offer, these asks start the handshake anew without it.

        Raises:
            DropoutError: too few nodes have replied. The step stays open.
            PeerError: some node gave its peers different parts of the group key.
        """
        with self._lock:
            if self._step != _DONE:
                remaining = self._remaining()
                if left_out := sorted(set(self._members).difference(remaining)):
                    names = quoted(self._roster.names(left_out))
                    log.warning("secagg: the handshake goes on without %s", names)
                if left_out and self._step != _OFFER:
                    self._start(os.urandom(ID_BYTES), remaining)
                else:
                    self._advance(remaining)
            return self.pending_messages()

    def finish(self) -> tuple[str, ...]:
        """Have the aggregator open its rounds under these keys, and return the members' names.

        Raises:
            UsageError: follow-ups are still to be sent.
        """
        with self._lock:
            if self._step != _DONE:
                raise UsageError("the handshake is not over: send follow_ups() until it returns {}")
            set_agreed(self._party, Agreed(self._transcript, self._members))
            return self._roster.names(self._members)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the handshake so far. It holds no secret, and replaces an earlier save.

        Raises:
            StorageError: the file cannot be written, or holds anything but a handshake of this
                session and `overwrite` is not set.
        """
        start = Kind.HANDSHAKE.prefix() + digest_of(self._session)
        with self._lock:
            overwrite = overwrite or starts_with(path, start)
            with new_stream(path, overwrite=overwrite) as draft:
                draft.writelines(wire.checksummed(self._fields(start)))

    @classmethod
    def load(cls, path: PathLike, aggregator: AggregatingParty) -> "Handshake":
        """Resume a saved handshake. If it is over, `finish` puts it to use.

        Raises:
            StorageError: the file is missing, damaged, or from another session.
            UsageError: `aggregator` is no `Aggregator`.
        """
        if not isinstance(aggregator, AggregatingParty):
            raise UsageError("pass the Aggregator of the handshake's session")
        return wire.load_stream(path, partial(cls._read, party=aggregator))

    def __repr__(self) -> str:
        return f"Handshake(nodes={len(self._members)})"

    def _start(self, handshake_id: bytes, invited: Sequence[int]) -> None:
        self._id, self._step, self._transcript = handshake_id, _OFFER, b""
        self._invited = self._members = tuple(invited)
        self._replies = [Inbox() for _ in _ASKS]

    def _advance(self, members: tuple[int, ...]) -> None:
        if self._step == _OPEN:
            self._check_one_group_key()
        self._members, self._step = members, self._step + 1
        if self._step == _SEAL:
            self._transcript = transcript_of(self._offers())

    def _silent(self) -> list[int]:
        if self._step == _DONE:
            return []
        return [node for node in self._members if node not in self._replies[self._step]]

    def _remaining(self) -> tuple[int, ...]:
        """The nodes that have replied, with all of their group. They must make a cohort."""
        replied = self._roster.names(sorted(self._replies[self._step]))
        remaining = tuple(self._roster.positions[n] for n in whole_groups(self._session, replied))
        try:
            Graph(self._session, remaining)
        except UsageError as error:
            raise DropoutError(
                f"the handshake waits for {quoted(self.pending)}, as it cannot do without them: "
                f"{error}. Add their replies when they come",
                self.pending,
            ) from None
        return remaining

    def _fits(self, content: bytes) -> bool:
        """Only a sealed message's recipient checks it. Here that would take n^2 signatures."""
        if self._step == _OFFER:
            return len(content) == hybrid.PUBLIC_BYTES
        if self._step == _SEAL:
            return len(content) == SEALED_BYTES * (len(self._members) - 1)
        return content[:-SECRET_BYTES] == self._transcript

    def _check_one_group_key(self) -> None:
        """Otherwise honest sums would later fail their check, as if the aggregator had cheated."""
        checks = {
            reply[-SIGNATURE_BYTES - SECRET_BYTES : -SIGNATURE_BYTES]
            for reply in self._replies[_OPEN].values()
        }
        if len(checks) > 1:
            raise PeerError(
                "the nodes have different group keys, so one of them broke the protocol; check "
                "their software, and start a new handshake"
            )

    def _offers(self) -> bytes:
        return b"".join(self._replies[_OFFER][member] for member in self._members)

    def _open_ask(self, recipient: int) -> bytes:
        with self._lock:
            if self._step != _OPEN:
                raise UsageError("the handshake has moved on; send its pending_messages()")
            seals, place, parts = self._replies[_SEAL], self._members.index(recipient), []
            for sender in self._members:
                if sender != recipient:
                    # A sender seals for each member but itself, and its signature comes last.
                    index = place - 1 if sender < recipient else place
                    from_end = SEALED_BYTES * (len(self._members) - 1 - index) + SIGNATURE_BYTES
                    parts.append(seals.part(sender, seals.size(sender) - from_end, SEALED_BYTES))
            return self._ask(b"".join(parts))

    def _ask(self, content: bytes) -> bytes:
        ask = HandshakeMessage(_ASKS[self._step], self._id, AGGREGATOR, content)
        return ask.signed_by(identity_of(self._party), self._session)

    def _fields(self, start: bytes) -> Iterator[bytes]:
        yield start + self._id + wire.blob(wire.bitmap(self._invited)) + wire.uint(self._step, 1)
        for inbox in self._replies:
            yield wire.uint(len(inbox), 4)
            yield from map(wire.blob, inbox.values())

    @classmethod
    def _read(cls, file: BinaryIO, party: AggregatingParty) -> "Handshake":
        """The replies are added again, so only a state that they lead to can be loaded."""
        reader, session = FileReader(file, Kind.HANDSHAKE), party.session
        check_session_digest(session, reader.raw(wire.DIGEST_BYTES), reader.label)
        handshake_id, invited = reader.raw(ID_BYTES), wire.positions(reader.blob(MAX_NODES // 8))
        with reader.validating():
            Graph(session, invited)
        loaded, last_step = cls(party, invited), reader.uint(1, _DONE, "the step")
        loaded._start(handshake_id, invited)
        for step in range(_DONE):
            for _ in range(reader.uint(4, len(invited), "the number of replies")):
                loaded.add(reader.blob())
            if step < last_step:
                if not loaded._replies[step] or (step != _OFFER and loaded._silent()):
                    raise reader.damaged("its parts do not belong together")
                try:
                    loaded._advance(loaded._remaining())
                except DropoutError:
                    raise reader.damaged("its parts do not belong together") from None
        reader.end()
        return loaded


class SavedHandshake(NamedTuple):
    """How far a saved handshake has come. No reply is checked: this is for inspection only."""

    session_digest: bytes
    id: bytes
    invited: int
    exchanges_done: int
    replies: list[int]  # how many, in each exchange

    @classmethod
    def read(cls, file: BinaryIO) -> "SavedHandshake":
        reader = FileReader(file, Kind.HANDSHAKE)
        session_digest, handshake_id = reader.raw(wire.DIGEST_BYTES), reader.raw(ID_BYTES)
        invited = len(wire.positions(reader.blob(MAX_NODES // 8)))
        done, replies = reader.uint(1, _DONE, "the step"), []
        for _ in _ASKS:
            replies.append(reader.uint(4, invited, "the number of replies"))
            for _ in range(replies[-1]):
                reader.blob()
        reader.end()
        return cls(session_digest, handshake_id, invited, done, replies)
