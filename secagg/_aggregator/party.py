"""The aggregator's identity in one session, which its collectors act under."""

from typing import NamedTuple

from .._base.checks import instance
from .._base.errors import UsageError
from .._base.unpicklable import Uncopyable
from .._protocol.algorithms import check_round_algorithms
from .._protocol.identity import Identity
from .._protocol.session import Session


class Agreed(NamedTuple):
    """All that the aggregator knows of a finished handshake."""

    transcript: bytes
    members: tuple[int, ...]


class AggregatingParty(Uncopyable):
    _instead = "in another process, make it again from Session.load and Identity.load"

    def __init__(self, session: Session, identity: Identity) -> None:
        instance("session", session, Session)
        instance("identity", identity, Identity)
        if identity.public != session.aggregator:
            raise UsageError(
                f"this identity of {identity.name!r} is not the session's aggregator; use the one "
                f"of {session.aggregator.name!r} that the session was made from"
            )
        check_round_algorithms()
        self._session, self._identity = session, identity
        self._agreed: Agreed | None = None

    @property
    def session(self) -> Session:
        """The session that the rounds run under."""
        return self._session

    def __repr__(self) -> str:
        return f"Aggregator(name={self._identity.name!r})"


def identity_of(party: AggregatingParty) -> Identity:
    return party._identity


def set_agreed(party: AggregatingParty, agreed: Agreed) -> None:
    party._agreed = agreed
