"""The public agreement that rounds run under, with a random id (a session) or without (terms)."""

import os
from functools import cached_property

from .._base.errors import PeerError
from .._codec import wire
from .._codec.kinds import Kind
from .._codec.stored import Stored
from .agreement import Agreement, options_of, roster_of

__all__ = ["Session", "Terms", "check_session_digest", "digest_of", "id_of", "roster_of"]

ID_BYTES = 16


class Session(Agreement, Stored):
    """One party makes the session and sends it to the others, who compare its `fingerprint`.

    Args:
        nodes: the public identities of all nodes that may take part.
        aggregator: the public identity of the aggregator.
        scheme: "lom", "lattice", or "jl" for Joye-Libert.
        threshold: a fraction from 1/2 up. A round then finishes while more than this share of its
            cohort keeps answering. Without it, every node of the cohort must upload.
        min_nodes: no sum covers fewer nodes. It is 3 by default, but all of them if there is a
            `study`, and no `threshold`, `sparse` or `groups`.
        sparse: the graph for large cohorts. It survives dropouts without a threshold too.
        modulus: for Joye-Libert, a number whose factors nobody knows; RSA-2048 by default.
        colluders: how many nodes may be on the aggregator's side. A node restored from a backup
            counts as one. Cohorts that could not withstand them are refused.
        groups: lists of names that partition the roster. Every sum covers whole groups, so no
            difference of sums is finer than a group.
        handshake: each run starts with a handshake among the nodes. Recorded uploads then stay
            closed after a theft of keys or against a quantum computer, and nodes can check sums.
            Every party needs release 0.3, and each node `cryptography` 48.
        study: a `Study`. Sites then compute that and nothing else. It implies a handshake.

    Raises:
        UsageError: an option is out of its range, or no cohort of these nodes could meet them all.
    """

    _kind = Kind.SESSION
    _id: bytes

    def _start(self) -> None:
        self._id = os.urandom(ID_BYTES)

    @property
    def fingerprint(self) -> str:
        """Covers everything: the random id, the roster and every option."""
        return self._digest.hex()

    @property
    def terms_fingerprint(self) -> str:
        """Covers the roster, in any order, and every option, but not the id. Sites pin this."""
        return self._terms_fingerprint

    @property
    def terms(self) -> "Terms":
        """The roster and the options, to store, to send, or to make further sessions from."""
        return Terms(self.nodes, self.aggregator, **options_of(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return (
            f"Session(nodes={len(self.nodes)}, scheme={self.scheme!r}, "
            f"fingerprint={self.fingerprint!r})"
        )

    @cached_property
    def _digest(self) -> bytes:
        return self.to_bytes()[-wire.DIGEST_BYTES :]

    def _version(self) -> int:
        return self._format

    def _fields(self) -> bytes:
        return self._id + self._agreed_fields(self._format, self.nodes)

    @classmethod
    def _read(cls, reader: wire.Reader) -> "Session":
        session_id = reader.raw(ID_BYTES)
        session = cls._read_agreed(reader)
        session._id = session_id
        return session


class Terms(Agreement, Stored):
    """What all sites agree on, once for many runs. It takes the arguments of `Session`.

    Each site reads the terms and pins their `fingerprint` in its `Rules`. The aggregator calls
    `new_session` for each run.

    Raises:
        UsageError: as `Session` does.
    """

    _kind = Kind.TERMS

    @property
    def fingerprint(self) -> str:
        """The `terms_fingerprint` of every session with these terms."""
        return self._terms_fingerprint

    def new_session(self) -> Session:
        """A session with these terms and a fresh random id."""
        return Session(self.nodes, self.aggregator, **options_of(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Terms) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return f"Terms(nodes={len(self.nodes)}, fingerprint={self.fingerprint!r})"

    def _version(self) -> int:
        return max(self._format, Kind.TERMS.versions[0])

    def _fields(self) -> bytes:
        return self._agreed_fields(self._version(), self.nodes)

    @classmethod
    def _read(cls, reader: wire.Reader) -> "Terms":
        return cls._read_agreed(reader)


def digest_of(session: Session) -> bytes:
    return session._digest


def check_session_digest(session: Session, digest: bytes, what: str) -> None:
    if digest != session._digest:
        raise PeerError(
            f"this {what} is for another session ({digest.hex()[:16]}..., not "
            f"{session.fingerprint[:16]}...); all parties must load the same session"
        )


def id_of(session: Session) -> bytes:
    return session._id
