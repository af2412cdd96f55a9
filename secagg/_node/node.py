"""A node: it joins rounds, and answers the follow-ups that let a round survive dropouts.

After a dropout the server needs the seeds of the masks that did not cancel. A node's upload opens
only with both its own seed and all its pair seeds, so the server must never get both kinds for one
node. Hence two follow-ups: each node signs one list of survivors, and releases shares only when
enough others have signed that same list.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._base.checks import instance
from .._base.errors import PeerError, UsageError
from .._base.files import PathLike
from .._base.unpicklable import Unpicklable
from .._codec import wire
from .._codec.kinds import Kind, claimed_kind
from .._codec.streams import Writable, check_writable, read_whole, write_reply
from .._native.base import Buffer
from .._protocol import shares as _shares
from .._protocol.algorithms import check_round_algorithms
from .._protocol.graph import Graph
from .._protocol.header import Header
from .._protocol.identity import Identity, sign
from .._protocol.keys import RoundKeys
from .._protocol.refusals import refusal, second_list
from .._protocol.request import Request
from .._protocol.roster import AGGREGATOR
from .._protocol.second_sum import SecondSum
from .._protocol.session import Session, roster_of
from .._values import tree
from .._values.patch import Patch, TensorSink
from .._values.result import Result
from . import guard, handshake, second_sum, verification
from .log import Release
from .node_file import NodeFile
from .permit import Permit, check_list, failures_of
from .round import SecaggRound
from .rules import Rules
from .run_keys import keys_for, latest_pair_secrets
from .sender import BeforeSpending
from .task import Task, bound_after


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
        file.erase_old_keys()

    @classmethod
    def create(
        cls, path: PathLike, session: Session, identity: Identity, *, rules: Rules | None = None
    ) -> "Node":
        """Make the node's private file, once per session. An existing file is refused.

        The file keeps the identity and the `rules`. They hold for every request of the session.

        Raises:
            UsageError: the identity is not on the session's roster.
            PeerError: the rules pin other terms, or have a budget and the graph is sparse.
            StorageError: the file exists, or cannot be written.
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

        Raises:
            StorageError: the file is missing or damaged.
            UsageError: `identity` is not the one that the file was made with.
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
        return failures_of(self._file).count()

    def reset_failures(self) -> None:
        """Let a node go on that `max_failures` has stopped. Find out first why the steps failed."""
        failures_of(self._file).reset()

    def log(self) -> list[Release]:
        """All that has left this node in this session, oldest first."""
        return self._file.releases()

    def __repr__(self) -> str:
        return f"Node(name={self.name!r})"

    def join(self, request: Buffer, *, model: Any = None, base: Any = None) -> SecaggRound:
        """Check a request. Pass the `model` and the `base` that it is bound to, as received.

        Raises:
            PeerError: the request is damaged, is bound to another model or base, or breaks the
                session's terms or the node's rules. Or it names a handshake that is not the node's
                latest.
            UsageError: the request is bound to a model or a base, and none was passed.
        """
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
        """Answer a follow-up, or a message of a handshake.

        The asks of a threshold or a handshake get the same reply each time, so a lost one can be
        sent again. A second sum is answered once only: keep that reply until it has arrived.

        Args:
            ask: this node's entry of `Collector.follow_ups()`, or of a `Handshake`'s messages.
            values: what was protected in that round. Only a second sum reads these three.
            aux: that round's aux vars, if it had any.
            base: that round's base, if it had one.
            into: a binary file. The reply is then written there, and the call returns no bytes.

        Raises:
            PeerError: the ask is damaged, or an answer could expose an update.
            UsageError: a second sum got no values, or others than those that were protected. Or a
                handshake needs a later release of `cryptography`.
        """
        message = wire.as_bytes(ask)
        if into is not None:
            check_writable(into)
        if is_second_sum(message):
            return second_sum.answer(self._identity, self._file, message, values, aux, base, into)
        if handshake.is_handshake_ask(message):
            reply = answer_handshake(self, message)
        else:
            reply = self._answer_for_dropouts(message)
        return reply if into is None else write_reply(into, reply)

    def verify(self, patch: Buffer | BinaryIO, *, base: Any) -> Result:
        """Check that a patch is the sum that the nodes sent, and return that round's result.

        It needs a session with a handshake, in which this node took part. It need not have counted
        in the round. The check holds against an aggregator that acts alone: any node could give it
        the key.

        The patch may be that of any round which started from `base`. So compare the result's
        `round` and `tag`, or its `digest`, with the request that you expect. The aggregator can
        withhold two things. Without the second sum, `skipped` names the tensors that stay at their
        base. Without the aux vars, or if a node has spoiled them, `aux` is None. Otherwise `aux`
        is a dict of NumPy arrays, by their path in `aux_like`.

        Args:
            patch: from `Collector.patch`, as bytes or as a binary file, which is read whole.
            base: as in `apply_patch`. The result's `mean` has its containers and array library.

        Raises:
            PeerError: the patch is damaged, altered, or for another base or session. Or it cannot
                be checked: it is from `make_patch` or a lattice round, or the keys are erased.
            UsageError: `patch` is neither bytes nor a binary file, or the weights add up to 0.
            StorageError: the file cannot be read.
        """
        opened = Patch(read_whole(patch))
        opened.check_checksum()
        return checked_sum(self, opened, base)

    def erase_keys(self) -> None:
        """Erase the keys of the session's handshakes from the node's file. Call it when a run ends.

        Once all nodes have done so, their files and identities open no recorded upload. This node
        can no longer check sums, and further rounds need a new handshake. Spent rounds stay spent.

        Raises:
            StorageError: the file cannot be written.
        """
        self._file.erase_keys()

    def _answer_for_dropouts(self, message: memoryview) -> bytes:
        header = Header.parse(message, Kind.SIGNATURE_ASK, Kind.SHARES_ASK)
        if header.node != self.name:
            raise PeerError(f"this ask is for {header.node!r}, not for {self.name!r}")
        keys = self._keys(header.digest)
        content = header.unseal(keys, AGGREGATOR, message)
        record = self._file.find(header.digest)
        if record is None:
            raise refusal(f"this node made no upload for that request of round {header.round}")
        graph = Graph(self.session, wire.positions(record.cohort))
        if not graph.survives_dropouts:
            raise refusal("this session has no threshold, and so no follow-ups")

        if header.kind == Kind.SIGNATURE_ASK:
            _shares.check_survivors(graph, self._position, content)
            check_list(record, content)
            signature = sign(self._identity, _shares.survivor_statement(header.digest, content))
            reply = header.reply(Kind.SIGNATURE_REPLY).seal(keys, AGGREGATOR, signature)
            record = self._file.keep_signature(header.digest, content, reply)
            if record.survivors != content:
                raise second_list()
            return record.signature_reply or reply

        if record.survivors is None:
            raise refusal("this node has signed no survivor list")
        shares = _shares.release(
            self.session, graph, keys, header.digest, record.survivors, content
        )
        reply = header.reply(Kind.SHARES_REPLY).seal(keys, AGGREGATOR, shares)
        return self._file.keep_shares(header.digest, record.survivors, reply).shares_reply or reply

    def _keys(self, digest: bytes) -> RoundKeys:
        fresh = latest_pair_secrets(self._file)
        return RoundKeys(self.session, self._identity, self._position, digest, fresh)


class Admitted(NamedTuple):
    """A request that a node's rules allow, for the layers that read rows on its behalf."""

    joined: SecaggRound
    permit: Permit


def admit(
    node: Node, request: Buffer, task: Task, *, model: Any = None, base: Any = None
) -> Admitted:
    """`Node.join`, for a caller that knows more of what the request asks."""
    check_round_algorithms()
    parsed = checked_request(node, request, task, model)
    try:
        graph = Graph(node.session, parsed.cohort)
    except UsageError as error:
        raise PeerError(f"this request breaks the session's policy: {error}") from None
    keys = keys_for(node._file, parsed)
    permit = Permit(node._file, parsed, graph, task)
    joined = SecaggRound(node._identity, node.session, parsed, graph, permit, keys, base)
    return Admitted(joined, permit)


def checked_request(node: Node, request: Buffer, task: Task, model: Any) -> Request:
    """Read a request that is signed, is meant for this node, and is bound to `model`."""
    parsed = Request.parse(request, node.session)
    if node._position not in parsed.cohort:
        raise PeerError(f"{node.name!r} is not in the cohort of round {parsed.round}")
    if task.after is None:
        _check_model(parsed.model_digest, model)
    elif parsed.model_digest != tree.model_digest(bound_after(model, task.after)):
        raise PeerError(
            f"the sum {task.later_sum!r} is not bound to the request that trained this node's "
            "update, or to what was sent with it; check the aggregator"
        )
    return parsed


def checked_sum(node: Node, patch: Patch, base: Any, each: TensorSink | None = None) -> Result:
    """`Node.verify`, for a patch in memory that cannot change. `each` is as in `apply_patch`."""
    return verification.verify(node._file, patch, base, each)


def has_spent_a_round(node: Node) -> bool:
    return node._file.round_count() > 0


def last_upload_of(node: Node, tensors: Collection[str]) -> bytes | None:
    """The digest of the last request for which it sent all these tensors, later sums aside."""
    return node._file.last_upload_of(tensors)


def file_of(node: Node) -> Path:
    return node._file.path


def answer_handshake(node: Node, ask: Buffer) -> bytes:
    """`Node.answer`, for the asks of a handshake and no others."""
    return handshake.answer(node._file, node._identity, ask)


def is_second_sum(ask: Buffer) -> bool:
    return claimed_kind(ask) is Kind.SECOND_SUM_ASK


def open_second_sum(node: Node, ask: Buffer) -> SecondSum:
    """Authenticate the ask of a second sum, and return what it asks for. Nothing is spent."""
    return second_sum.opened(node._identity, node.session, ask)


def answer_via_draft(
    node: Node,
    ask: Buffer,
    values: Any,
    aux: Any,
    base: Any,
    into: Writable | None,
    before_spending: BeforeSpending,
) -> bytes:
    """Answer a second sum, for a caller that stores the answer before it is spent."""
    return second_sum.answer(
        node._identity, node._file, ask, values, aux, base, into, before_spending
    )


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
