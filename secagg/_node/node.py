"""A node: it joins rounds, and answers the follow-ups that let a round survive dropouts."""

from typing import Any

from .._base.checks import instance
from .._base.errors import PeerError, UsageError
from .._base.files import PathLike
from .._base.unpicklable import Unpicklable
from .._codec import wire
from .._codec.kinds import Kind, identify
from .._codec.streams import Writable, check_writable, write_reply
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
from . import guard, second_sum
from .accounting import Cost
from .guard import Permit, Task
from .log import Release
from .node_file import NodeFile
from .round import SecaggRound
from .rules import Rules


class Node(Unpicklable):
    """One node of one session. All of its state is in its file, so any process can carry on.

    The file is what stops a mask from being used twice. Never copy it or restore it from a backup.
    """

    _instead = "pass its file's path, and call Node.open in the other process"

    def __init__(self, file: NodeFile, identity: Identity | None = None, /) -> None:
        if not isinstance(file, NodeFile):
            raise UsageError("get a node from Node.create or Node.open")
        self._file, self._identity = file, _identity_for(file, identity)
        self._position = roster_of(file.session).position_of(self._identity)

    @classmethod
    def create(
        cls, path: PathLike, session: Session, identity: Identity, *, rules: Rules | None = None
    ) -> "Node":
        """Make the node's file (mode 0600), once per session. An existing file is refused.

        The file keeps the identity and the `rules`. They hold for every request of the session.
        """
        instance("session", session, Session)
        roster_of(session).position_of(identity)
        if rules is not None:
            instance("rules", rules, Rules)
        guard.check_terms(rules, session)
        return cls(NodeFile.create(path, identity, session, rules))

    @classmethod
    def open(cls, path: PathLike, identity: Identity | None = None) -> "Node":
        """Carry on with an existing file.

        A site's files hold only the path of its key. Pass `identity` if the key has moved.
        """
        return cls(NodeFile.open(path), identity)

    @property
    def name(self) -> str:
        """The node's name on the roster."""
        return self._identity.name

    @property
    def session(self) -> Session:
        """The one session that this node's file serves."""
        return self._file.session

    @property
    def rules(self) -> Rules | None:
        """The rules that the node enforces, if it has any."""
        return self._file.rules

    @property
    def failures(self) -> int:
        """How many steps under rules have failed or are under way, since the last reset.

        It counts over all sessions whose files for this node's name are in the same folder.
        """
        return guard.failures_of(self._file).count()

    def reset_failures(self) -> None:
        """Let a node go on that `max_failures` has stopped. Find out first why the steps failed."""
        guard.failures_of(self._file).reset()

    def log(self) -> list[Release]:
        """All that has left this node in this session, oldest first."""
        return self._file.releases()

    def __repr__(self) -> str:
        return f"Node(name={self.name!r})"

    def join(self, request: Buffer, *, model: Any = None, base: Any = None) -> SecaggRound:
        """Check a request. Pass the `model` and the `base` that it is bound to, as received."""
        return admit(self, request, Task(), model=model, base=base).joined

    def answer(
        self,
        ask: Buffer,
        *,
        values: Any = None,
        aux: Any = None,
        base: Any = None,
        into: Writable | None = None,
    ) -> bytes:
        """Answer a follow-up.

        The asks of a threshold get the same reply each time, so a lost one can be sent again. A
        second sum is answered once only: keep that reply until it has arrived.

        Args:
            ask: this node's entry of `Collector.follow_ups()`.
            values: what was protected in that round. Only a second sum reads these three.
            aux: that round's aux vars, if it had any.
            base: that round's base, if it had one.
            into: a binary file. The reply is then written there, and the call returns no bytes.
        """
        message = wire.as_bytes(ask)
        if into is not None:
            check_writable(into)
        if (found := identify(message)) and found[0] == Kind.SECOND_SUM_ASK:
            journal = guard.Journal(self._file)
            return second_sum.answer(
                self._identity, self.session, journal, message, values, aux, base, into
            )
        reply = self._answer_for_dropouts(message)
        return reply if into is None else write_reply(into, reply)

    def _answer_for_dropouts(self, message: memoryview) -> bytes:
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
            guard.check_list(record, content)
            signature = sign(self._identity, _shares.survivor_statement(header.digest, content))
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
        return self._file.keep_shares(header.digest, record.survivors, reply).shares_reply or reply

    def _keys(self, digest: bytes) -> RoundKeys:
        return RoundKeys(self.session, self._identity, self._position, digest)


class Admitted:
    """A request that a node's rules allow, for the layers that read data on its behalf."""

    def __init__(self, joined: SecaggRound, request: Request, permit: Permit) -> None:
        self.joined, self.id, self._permit = joined, request.digest.hex(), permit

    @property
    def noised_only(self) -> bool:
        """With a budget: send no metrics and no times, and a zero change in place of a failure."""
        return self._permit.noised_only

    def begin(self) -> None:
        """Call before reading data. Under rules the step counts as failed until it has uploaded."""
        self._permit.begin()

    def fail(self) -> None:
        """Under rules, spend the round. Tell the server `guard.FAILED`, and nothing more."""
        self._permit.fail()

    def charge(self, cost: Cost) -> None:
        """Debit the budget, if there is one, for the local DP-SGD that is about to run."""
        self._permit.charge(cost)


def admit(
    node: Node, request: Buffer, task: Task, *, model: Any = None, base: Any = None
) -> Admitted:
    """`Node.join`, for a caller that knows more of what the request asks."""
    parsed = Request.parse(request, node.session)
    if node._position not in parsed.cohort:
        raise PeerError(f"{node.name!r} is not in the cohort of round {parsed.round}")
    if task.after is None:
        _check_model(parsed.model_digest, model)
    elif parsed.model_digest != tree.model_digest(guard.bound_after(model, task.after)):
        raise PeerError(
            f"the sum {task.later_sum!r} is not bound to the request that trained this node's "
            "update, or to what was sent with it; check the aggregator"
        )
    try:
        graph = Graph(node.session, parsed.cohort)
    except UsageError as error:
        raise PeerError(f"this request breaks the session's policy: {error}") from None
    permit = Permit(node._file, parsed, graph, task)
    joined = SecaggRound(node._identity, node.session, parsed, graph, permit, base)
    return Admitted(joined, parsed, permit)


def asked_of(node: Node, ask: Buffer) -> tuple[list[str], int]:
    """For a second sum: the names of the round's tensors, and the size of the node's reply."""
    return second_sum.preview(node._identity, node.session, ask)


def _identity_for(file: NodeFile, given: Identity | None) -> Identity:
    if given is None and isinstance(file.identity, Identity):
        return file.identity
    if given is None and file.key_file is not None:
        given = Identity.load(file.key_file)
    if not isinstance(given, Identity):
        raise UsageError(f"{file.path} needs its node's private identity; pass it as identity=")
    if given.public != file.public:
        raise UsageError(f"{file.path} was made with another identity of {file.identity.name!r}")
    return given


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
