"""What every collector of this package does: hand out a request, and take the replies to it."""

from collections.abc import Callable, Iterator, Mapping

from ..._base.errors import PeerError
from ..._codec.kinds import Kind, claimed_kind
from .._wire.messages import TrainingReply
from .sums import Sum

_ANSWERS = (Kind.SIGNATURE_REPLY, Kind.SHARES_REPLY, Kind.SECOND_SUM_REPLY)


class ReplyCollector:
    """All that `secagg.drive` needs but `finish`, for a plain or a secure sum.

    Attributes:
        failures: the last reply of each node that refused or failed.
    """

    def __init__(self, sum: Sum, round: int, message_for: Callable[[str], bytes]) -> None:
        self.failures: dict[str, TrainingReply] = {}
        self._sum, self._round, self._message_for = sum, round, message_for

    @property
    def pending(self) -> tuple[str, ...]:
        """The nodes that have yet to reply in the open phase."""
        return self._sum.pending

    def pending_messages(self) -> Mapping[str, bytes]:
        """What to send each pending node, for its `TrainingNode.handle`."""
        return self._sum.pending_asks() or _OnDemand(self.pending, self._message_for)

    def add(self, reply: TrainingReply | bytes) -> str:
        """Count a reply or a follow-up's answer, and return its sender.

        A failure reply raises `PeerError`.
        """
        if not isinstance(reply, TrainingReply):
            if self._sum.request is not None and claimed_kind(reply) in _ANSWERS:
                return self.add_answer(reply)
            reply = TrainingReply.from_bytes(reply)
        if not reply.ok:
            if reply.node in self._sum.cohort:
                self.failures[reply.node] = reply
            where = f" at step {reply.step}" if reply.step else ""
            raise PeerError(f"node {reply.node!r} stopped{where}: {reply.reason}")
        if reply.round != self._round:
            raise PeerError(
                f"node {reply.node!r} replied to round {reply.round}, not {self._round}"
            )
        return self._count(reply)

    def follow_ups(self) -> Mapping[str, bytes]:
        """As `Collector.follow_ups`. Each ask is for its node's `TrainingNode.handle`."""
        return self._sum.follow_ups()

    def add_answer(self, answer: bytes) -> str:
        """As `add`, for the answer to a follow-up only."""
        return self._sum.add_answer(answer)

    def _count(self, reply: TrainingReply) -> str:
        return self._sum.add_upload(reply.node, reply.upload)


class _OnDemand(Mapping[str, bytes]):
    """Each message holds a whole model, so it is made only when it is sent."""

    def __init__(self, nodes: tuple[str, ...], make: Callable[[str], bytes]) -> None:
        self._nodes, self._make = dict.fromkeys(nodes), make

    def __getitem__(self, node: str) -> bytes:
        if node not in self._nodes:
            raise KeyError(node)
        return self._make(node)

    def __contains__(self, node: object) -> bool:
        return node in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)
