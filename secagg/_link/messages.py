"""What a study's server and a site say to each other. The manual's format pages give the bytes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from .._base.checks import instance, name_list, real, text, whole
from .._base.errors import PeerError, UsageError
from .._codec.container import decoding, pack, unpack, unpack_views
from .._codec.kinds import Kind
from .._native.base import Buffer
from .._node.site_runs import is_ticket
from .._parties.attendance import Member
from .._parties.steps import END_SECONDS, NoReply, printable
from .._protocol.identity import PublicIdentity
from .._protocol.session import Session

HELLO, WORK, END = "hello", "work", "end"


@dataclass(frozen=True)
class SiteTask:
    """A greeting, a message for the site's training node, or the end of a run with a handshake.

    `tickets` are those of the cohort for `WORK`, and otherwise the one that the site gave last.
    Plain runs have no session.
    """

    step: str
    session: Session | None
    tickets: Mapping[str, str]
    payload: Buffer = b""

    def to_bytes(self) -> bytes:
        session = b"" if self.session is None else self.session.to_bytes()
        fields = {"step": self.step, "tickets": dict(self.tickets)}
        version = 3 if self.step == END else 2
        return pack(Kind.STUDY_TASK, fields, session, self.payload, version=version)

    @classmethod
    def from_bytes(cls, message: bytes) -> "SiteTask":
        with decoding("the study's message", PeerError):
            fields, (session, payload) = unpack_views(Kind.STUDY_TASK, message)
            if fields["step"] not in (HELLO, WORK, END):
                raise UsageError("it asks for an unknown step")
            tickets = {name: _ticket(each) for name, each in fields["tickets"].items()}
            parsed = _session(bytes(session)) if session else None
            return cls(fields["step"], parsed, tickets, payload)


@dataclass(frozen=True)
class Hello(Member):
    """A site's greeting, with its node functions, and two of its rules if it has rules.

    A site of release 0.2 tells none of `newest`, `validation_ratio` and `max_key_days`.
    """

    functions: tuple[str, ...]
    sums: tuple[str, ...] | None
    validation_ratio: float | None

    def to_bytes(self) -> bytes:
        fields = {name: value for name, value in vars(self).items() if name != "public"}
        return pack(Kind.STUDY_REPLY, fields, self.public.to_bytes())

    @classmethod
    def from_reply(cls, reply: object) -> "Hello":
        fields, public = _opened(reply)
        with decoding("the site's greeting", PeerError):
            sums, ratio = fields["sums"], fields.get("validation_ratio")
            days = fields.get("max_key_days", Member.max_key_days)
            return cls(
                public=PublicIdentity.from_bytes(public),
                ticket=_ticket(fields["ticket"]),
                newest=whole("newest", fields.get("newest", 2)),
                functions=tuple(name_list("functions", fields["functions"])),
                sums=None if sums is None else tuple(name_list("sums", sums)),
                validation_ratio=None if ratio is None else real("the ratio", ratio, 0, 1),
                max_key_days=real("max_key_days", days, above=True),
            )


class NoReplyError(PeerError):
    """A site's or a runtime's reason why there is no reply."""

    def __init__(self, reply: NoReply) -> None:
        super().__init__(reply.reason)
        self.reply = reply


class NoWordError(NoReplyError):
    """Nothing came from the site itself. Any reason is its runtime's, in that runtime's words."""


def wait_for(messages: Mapping[Any, bytes], timeout: float) -> float:
    """The wait for one exchange. A silent site must not hold up a run that is over."""
    try:
        ends_run = any(SiteTask.from_bytes(each).step == END for each in messages.values())
    except PeerError:  # A caller may send bytes of its own.
        return timeout
    return min(timeout, END_SECONDS) if ends_run else timeout


def no_reply(error: PeerError) -> NoReply:
    return error.reply if isinstance(error, NoReplyError) else NoReply(str(error))


def bound_tickets(tickets: Mapping[str, str]) -> bytes:
    """What goes into each request's digest, so that no two node files ever share a mask."""
    return json.dumps(dict(tickets), sort_keys=True).encode()


def work_reply(payload: bytes, *, for_good: bool) -> bytes:
    """`for_good` says that the payload is a refusal which every later request would meet too."""
    return pack(Kind.STUDY_REPLY, {"for_good": for_good}, payload)


def error_reply(reply: NoReply) -> bytes:
    fields = {"error": printable(reply.reason), "for_good": reply.for_good}
    return pack(Kind.STUDY_REPLY, fields, b"")


def payload_of(reply: object) -> bytes:
    """The training node's reply. A site's or a runtime's reason for none is a `PeerError`."""
    return read_work_reply(reply)[0]


def read_work_reply(reply: object) -> tuple[bytes, bool | None]:
    """Undo `work_reply`. A site of release 0.2 does not say whether a refusal is for good."""
    fields, payload = _opened(reply)
    return payload, bool(fields["for_good"]) if "for_good" in fields else None


def _opened(reply: object) -> tuple[dict[str, Any], bytes]:
    if isinstance(reply, str | PeerError):
        raise NoWordError(NoReply.from_text(str(reply)))
    with decoding("the site's reply", PeerError):
        fields, (payload,) = unpack(Kind.STUDY_REPLY, reply)  # type: ignore[arg-type]
        instance("its fields", fields, dict)
    if "error" in fields:
        raise NoReplyError(NoReply(printable(str(fields["error"])), bool(fields.get("for_good"))))
    return fields, payload


@lru_cache(maxsize=1)  # In one process, every site gets the same one in every message.
def _session(encoded: bytes) -> Session:
    return Session.from_bytes(encoded)


def _ticket(value: object) -> str:
    if not is_ticket(ticket := text("a ticket", value)):
        raise UsageError("a ticket is damaged")
    return ticket
