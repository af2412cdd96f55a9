"""What a pinned study adds to a study's messages. docs/reference/format-study.md has the bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .._base.checks import text, whole
from .._base.errors import PeerError
from .._codec.container import decoding, pack, unpack, unpack_views
from .._codec.kinds import Kind
from .._native.base import Buffer


@dataclass(frozen=True, kw_only=True)
class StateUpdate:
    """How a site is to reach a state: by a `patch`, or as a `whole`. It may hold neither.

    `tickets` are those that the patch's request was bound to, if the message has others. `signer`
    is a site that holds the whole state, and `signature` its word for that.
    """

    patch: Buffer = b""
    tickets: Mapping[str, str] = field(default_factory=dict)
    whole: Buffer = b""
    signer: str = ""
    signature: Buffer = b""


@dataclass(frozen=True)
class PinnedTask:
    """A site is to reach this `state` of that `stage`, and then answer any `request` from it."""

    stage: str
    state: bytes
    update: StateUpdate
    request: Buffer

    def to_bytes(self) -> bytes:
        update = self.update
        fields = {"stage": self.stage, "tickets": dict(update.tickets), "signer": update.signer}
        blobs = self.state, update.patch, update.whole, update.signature, self.request
        return pack(Kind.PINNED_TASK, fields, *blobs)

    @classmethod
    def from_bytes(cls, message: Buffer) -> "PinnedTask":
        with decoding("the pinned study's message", PeerError):
            fields, (state, patch, entire, signature, request) = unpack_views(
                Kind.PINNED_TASK, message
            )
            update = StateUpdate(
                patch=patch,
                tickets={name: text("a ticket", each) for name, each in fields["tickets"].items()},
                whole=entire,
                signer=text("the signer", fields["signer"], may_be_empty=True),
                signature=signature,
            )
            return cls(text("the stage", fields["stage"]), bytes(state), update, request)


@dataclass(frozen=True)
class PinnedReply:
    """The state that a site holds, signed, and its `answer` if that is the state that was named.

    A site that holds none has an empty `state`.
    """

    step: int = 0
    state: bytes = b""
    signature: bytes = b""
    answer: bytes = b""

    def to_bytes(self) -> bytes:
        return pack(Kind.PINNED_REPLY, {"step": self.step}, self.state, self.signature, self.answer)

    @classmethod
    def from_bytes(cls, message: Buffer) -> "PinnedReply":
        with decoding("the site's reply", PeerError):
            fields, (state, signature, answer) = unpack(Kind.PINNED_REPLY, message)
            return cls(whole("its step", fields["step"]), state, signature, answer)
