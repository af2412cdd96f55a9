"""The aggregator's signed description of one round.

A request holds all that the nodes must agree on: the session and its handshake, the round, the
cohort, the digests of the model and the base, and the layout of the words. Its digest is in every
key of the round. An aggregator that tells two nodes different things therefore gets masks that do
not cancel. A random salt gives fresh keys even to a round that is opened twice.

A node does not take the words' widths and steps on trust. It works them out again from the
declared tensors, writes the request again, and refuses one whose bytes differ.
"""

from dataclasses import dataclass
from functools import cached_property

from .._base.checks import text
from .._base.errors import PeerError
from .._base.limits import MAX_INTEGER, MAX_NAME_BYTES, MAX_NODES
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.wire import DIGEST_BYTES
from .._native.base import Buffer
from .._values.layout import Layout
from .identity import SIGNATURE_BYTES, Identity, has_signed, sign
from .layout_fields import read_layout, shapes_field, words_field
from .session import Session, check_session_digest

SALT_BYTES = 32
MAX_REQUEST_BYTES = 2**27  # the most tensors, with the longest names and shapes, take less
MARK_BYTES = 8
ASPECTS = ("session", "tag", "cohort", "model", "layout", "range")


@dataclass(frozen=True, kw_only=True)
class Request:
    session_digest: bytes
    round: int
    salt: bytes
    tag: str
    cohort: tuple[int, ...]
    model_digest: bytes  # or empty
    layout: Layout
    base_digest: bytes = b""
    transcript: bytes = b""  # of the handshake, if the session has one

    @property
    def version(self) -> int:
        return 3 if self.transcript else self.layout.version

    @cached_property
    def _aspects(self) -> tuple[bytes, ...]:
        """The encoded fields, one for each of `ASPECTS`."""
        session, model_digests = self.session_digest, wire.blob(self.model_digest)
        if self.version > 1:
            model_digests += wire.blob(self.base_digest)
        if self.version > 2:
            session += wire.blob(self.transcript)
        return (
            session,
            wire.text(self.tag),
            wire.blob(wire.bitmap(self.cohort)),
            model_digests,
            shapes_field(self.layout),
            words_field(self.layout, self.version),
        )

    @cached_property
    def body(self) -> bytes:
        """All that is signed."""
        session, *other_aspects = self._aspects
        prefix = Kind.REQUEST.prefix(self.version)
        return b"".join((prefix, session, wire.uint(self.round, 8), self.salt, *other_aspects))

    @cached_property
    def digest(self) -> bytes:
        return wire.sha256(self.body)

    @cached_property
    def marks(self) -> bytes:
        """A short hash of each of `ASPECTS`, only so that an error can say what differs."""
        return b"".join(wire.sha256(aspect)[:MARK_BYTES] for aspect in self._aspects)

    def signed_by(self, aggregator: Identity) -> bytes:
        return self.body + sign(aggregator, self.body)

    @classmethod
    def parse(cls, data: Buffer, session: Session | None) -> "Request":
        """Without a session, the signature goes unchecked: that is for inspection only."""
        view = wire.as_bytes(data)
        reader = wire.open_message(view, Kind.REQUEST)
        if len(view) > MAX_REQUEST_BYTES:
            raise PeerError(f"this request is over the limit of {MAX_REQUEST_BYTES:,} bytes")
        signature = bytes(reader.take_last(SIGNATURE_BYTES))
        body = bytes(view[:-SIGNATURE_BYTES])
        session_digest = reader.raw(DIGEST_BYTES)
        if session is not None:
            _check_origin(session, session_digest, signature, body)
        transcript = reader.blob(DIGEST_BYTES) if reader.version > 2 else b""
        if session is not None and session.handshake != bool(transcript):
            raise PeerError(
                "this request and the session's terms disagree on whether there is a handshake; "
                "have the aggregator open the round again with an unmodified secagg"
            )

        with reader.validating():
            round_number = reader.uint(8, MAX_INTEGER, "the round's number")
            salt = reader.raw(SALT_BYTES)
            tag = text(
                "tag", reader.text(MAX_NAME_BYTES), MAX_NAME_BYTES, in_bytes=True, may_be_empty=True
            )
            cohort = wire.positions(reader.blob(MAX_NODES // 8))
            if not cohort:
                raise reader.damaged("its cohort is empty")
            request = cls(
                session_digest=session_digest,
                transcript=transcript,
                round=round_number,
                salt=salt,
                tag=tag,
                cohort=cohort,
                model_digest=reader.blob(DIGEST_BYTES),
                base_digest=reader.blob(DIGEST_BYTES) if reader.version > 1 else b"",
                layout=read_layout(reader, len(cohort)),
            )
        if request.body != body:
            raise PeerError(
                "this request is not what secagg would write for these tensors: it has spare "
                "bytes, or asks for words of another width or step, which could let a sum wrap; "
                "have the aggregator open the round again with an unmodified secagg"
            )
        return request


def _check_origin(session: Session, session_digest: bytes, signature: bytes, body: bytes) -> None:
    check_session_digest(session, session_digest, "request")
    if not has_signed(session.aggregator, signature, body):
        raise PeerError(
            f"this request is damaged, or {session.aggregator.name!r} did not sign it; "
            "get it again from the aggregator"
        )
