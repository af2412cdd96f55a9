"""What a study's server and a site say to each other. docs/format-studies.md gives the bytes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from .. import PublicIdentity, Session
from .._base.checks import instance, name_list, text
from .._base.errors import PeerError, UsageError
from .._codec.container import decoding, pack, unpack
from .._codec.kinds import Kind
from .._node.site import is_ticket

HELLO, WORK = "hello", "work"
MAX_REASON = 2000


@dataclass(frozen=True)
class SiteTask:
    """A greeting, or a message for the site's training node. Plain runs have no session."""

    step: str
    session: Session | None
    tickets: Mapping[str, str]
    payload: bytes = b""

    def to_bytes(self) -> bytes:
        session = b"" if self.session is None else self.session.to_bytes()
        fields = {"step": self.step, "tickets": dict(self.tickets)}
        return pack(Kind.STUDY_TASK, fields, session, self.payload)

    @classmethod
    def from_bytes(cls, message: bytes) -> "SiteTask":
        with decoding("the study's message", PeerError):
            fields, (session, payload) = unpack(Kind.STUDY_TASK, message)
            if fields["step"] not in (HELLO, WORK):
                raise UsageError("it asks for an unknown step")
            tickets = {name: _ticket(each) for name, each in fields["tickets"].items()}
            return cls(fields["step"], _session(session) if session else None, tickets, payload)


@dataclass(frozen=True)
class Hello:
    """Who a site is, the node functions that it has, and its rules' `sums` if it has rules."""

    public: PublicIdentity
    ticket: str
    functions: tuple[str, ...]
    sums: tuple[str, ...] | None

    def to_bytes(self) -> bytes:
        fields = {"ticket": self.ticket, "functions": self.functions, "sums": self.sums}
        return pack(Kind.STUDY_REPLY, fields, self.public.to_bytes())

    @classmethod
    def from_reply(cls, reply: object) -> "Hello":
        fields, public = _opened(reply)
        with decoding("the site's greeting", PeerError):
            return cls(
                PublicIdentity.from_bytes(public),
                _ticket(fields["ticket"]),
                tuple(name_list("functions", fields["functions"])),
                None if fields["sums"] is None else tuple(name_list("sums", fields["sums"])),
            )


def bound_tickets(tickets: Mapping[str, str]) -> bytes:
    """What goes into each request's digest, so that no two node files ever share a mask."""
    return json.dumps(dict(tickets), sort_keys=True).encode()


def work_reply(payload: bytes) -> bytes:
    return pack(Kind.STUDY_REPLY, {}, payload)


def error_reply(reason: str) -> bytes:
    return pack(Kind.STUDY_REPLY, {"error": _printable(reason)}, b"")


def payload_of(reply: object) -> bytes:
    """The training node's reply. A site's or a runtime's reason for none is a `PeerError`."""
    return _opened(reply)[1]


def _opened(reply: object) -> tuple[dict[str, object], bytes]:
    if isinstance(reply, str | PeerError):
        raise PeerError(_printable(str(reply)))
    with decoding("the site's reply", PeerError):
        fields, (payload,) = unpack(Kind.STUDY_REPLY, reply)  # type: ignore[arg-type]
        instance("its fields", fields, dict)
    if "error" in fields:
        raise PeerError(_printable(str(fields["error"])))
    return fields, payload


@lru_cache(maxsize=1)  # In one process, every site gets the same one in every message.
def _session(encoded: bytes) -> Session:
    return Session.from_bytes(encoded)


def _ticket(value: object) -> str:
    if not is_ticket(ticket := text("a ticket", value)):
        raise UsageError("a ticket is damaged")
    return ticket


def _printable(reason: str) -> str:
    return "".join(each if each.isprintable() else " " for each in reason[:MAX_REASON])
