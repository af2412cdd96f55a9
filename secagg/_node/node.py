"""A node: it joins rounds, and answers the follow-ups that let a round survive dropouts."""

from typing import Any

from .._base.checks import instance
from .._base.errors import PeerError, UsageError
from .._base.files import PathLike
from .._codec import wire
from .._codec.kinds import Kind
from .._native.base import Buffer
from .._protocol import shares as _shares
from .._protocol.graph import Graph
from .._protocol.header import Header
from .._protocol.identity import Identity, sign
from .._protocol.keys import RoundKeys
from .._protocol.request import Request
from .._protocol.roster import AGGREGATOR
from .._protocol.session import Session, roster_of
from .._values import tree
from .node_file import NodeFile
from .round import SecaggRound


class Node:
    """One node of one session. All of its state is in its file, so any process can carry on.

    The file is what stops a mask from being used twice. Never copy it or restore it from a backup.
    """

    def __init__(self, file: NodeFile, /) -> None:
        if not isinstance(file, NodeFile):
            raise UsageError("get a node from Node.create or Node.open")
        self._file = file
        self._position = roster_of(file.session).position_of(file.identity)

    @classmethod
    def create(cls, path: PathLike, session: Session, identity: Identity) -> "Node":
        """Make the node's file (mode 0600), once per session. An existing file is refused."""
        instance("session", session, Session)
        roster_of(session).position_of(identity)
        return cls(NodeFile.create(path, identity, session))

    @classmethod
    def open(cls, path: PathLike) -> "Node":
        return cls(NodeFile.open(path))

    @property
    def name(self) -> str:
        return self._file.identity.name

    @property
    def session(self) -> Session:
        return self._file.session

    def __repr__(self) -> str:
        return f"Node(name={self.name!r})"

    def join(self, request: Buffer, *, model: Any = None) -> SecaggRound:
        """Check a request. If it is bound to a model, pass that model as it was received."""
        parsed = Request.parse(request, self.session)
        if self._position not in parsed.cohort:
            raise PeerError(f"{self.name!r} is not in the cohort of round {parsed.round}")
        _check_model(parsed.model_digest, model)
        try:
            return SecaggRound(self._file, parsed, self._keys(parsed.digest))
        except UsageError as error:
            raise PeerError(f"this request breaks the session's policy: {error}") from None

    def answer(self, ask: Buffer) -> bytes:
        """Answer a follow-up. The same ask gets the same reply, so a lost one can be sent again."""
        message = wire.as_bytes(ask)
        header = Header.parse(message, Kind.SIGNATURE_ASK, Kind.SHARES_ASK)
        if header.node != self.name:
            raise PeerError(f"this ask is for {header.node!r}, not for {self.name!r}")
        keys = self._keys(header.digest)
        content = header.unseal(keys, AGGREGATOR, message)
        record = self._file.find(header.digest)
        if record is None:
            raise _shares.refusal(
                f"this node made no upload for that request of round {header.round}"
            )
        graph = Graph(self.session, wire.positions(record.cohort))
        if not graph.survives_dropouts:
            raise _shares.refusal("this session has no threshold, and so no follow-ups")

        if header.kind == Kind.SIGNATURE_ASK:
            _shares.check_survivors(graph, self._position, content)
            signature = sign(
                self._file.identity, _shares.survivor_statement(header.digest, content)
            )
            reply = header.reply(Kind.SIGNATURE_REPLY).seal(keys, AGGREGATOR, signature)
            record = self._file.keep_signature(header.digest, content, reply)
            if record.survivors != content:
                raise _shares.second_list()
            return record.signature_reply or reply

        if record.survivors is None:
            raise _shares.refusal("this node has signed no survivor list")
        shares = _shares.release(
            self.session, graph, keys, header.digest, record.survivors, content
        )
        reply = header.reply(Kind.SHARES_REPLY).seal(keys, AGGREGATOR, shares)
        return self._file.keep_shares(header.digest, reply).shares_reply or reply

    def _keys(self, digest: bytes) -> RoundKeys:
        return RoundKeys(self.session, self._file.identity, self._position, digest)


def _check_model(digest: bytes, model: Any) -> None:
    if model is None:
        if digest:
            raise UsageError("this request is bound to a model; pass it, as received, as model=")
    elif not digest:
        raise PeerError("this request is bound to no model; open the round with model=")
    elif digest != tree.model_digest(model):
        raise PeerError(
            "the model received is not the one that the request names; pass it before training "
            "changes it, or check the aggregator"
        )
