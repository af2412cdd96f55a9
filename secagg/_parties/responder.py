"""What every site does with a request: admit it, protect an update, answer follow-ups, or fail.

`Site`, the adapters, training nodes and the command line differ in where a request comes from and
in how the update is made. All of them go through a `Responder` for the rest, so all obey the same
rules, use the same outbox, and take what may leave from the same table, `_node/disclosure.py`.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .._base.errors import PeerError, UsageError
from .._base.files import read_file, reserve
from .._native.base import Buffer
from .._node.disclosure import FailureIs, MetricsAre
from .._node.node import (
    Admitted,
    Node,
    admit,
    answer_via_draft,
    checked_request,
    is_second_sum,
    open_second_sum,
)
from .._node.round import checked_base, protect_via_draft
from .._node.task import Task, request_id
from .._schemes.scheme import Progress
from .abandoned import check_not_abandoned
from .outbox import Outbox
from .run_files import RunFiles


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Contribution:
    """What a site adds to one sum. The aux vars named in `spoiled` go as random words."""

    values: Any
    weight: int = 1
    aux: Any = None
    spoiled: Collection[str] = ()


class Recalled(NamedTuple):
    """An update that was protected earlier, as a second sum needs it."""

    values: Any
    aux: Any
    base: Any


# Takes the request's id and the names of its tensors.
Recall = Callable[[str, Collection[str]], Recalled]


class Answered(NamedTuple):
    """In place of a `Step`: the site has replied to this very request before."""

    file: Path

    def reply(self) -> bytes:
        return read_file(self.file)


class SpentError(PeerError):
    """The round is spent, and the outbox has no reply to this request."""


class MissingScoreError(UsageError):
    """A site with rules has no score, and the request has no way to say so safely."""


class Step:
    """One admitted request. It ends with `send`, `send_to_file` or `fail`."""

    def __init__(self, admitted: Admitted, outbox: Outbox, file: Path, after: str | None) -> None:
        self.joined, self.permit = admitted
        self.id, self.disclosure = self.permit.request_id, self.permit.disclosure
        # A later sum needs what was kept of the request that it follows.
        self._open_requests = [self.id] if after is None else [self.id, after]
        self._outbox, self._file = outbox, file

    def is_late(self) -> bool:
        """Whether the site has answered a later round. What it keeps for that one must stay."""
        return self.permit.last_round() > self.joined.round

    def clear_earlier(self, files: RunFiles) -> None:
        """The run has moved on to this request, so remove its files for the earlier ones."""
        if not self.is_late():
            files.keep_only(self._open_requests)

    def must_spoil(self, *, has_zero_words: bool) -> bool:
        """Call when a score is owed and there is none. True means: spoil all the metrics.

        Raises:
            MissingScoreError: they must be spoiled, and the request's layout cannot show that.
        """
        if self.disclosure.metrics is not MetricsAre.SPOILED_IF_MISSING:
            return False
        if not has_zero_words:
            raise MissingScoreError(
                "a metric is missing, NaN or too large. The request's layout cannot mark that "
                "without showing the other sites' scores, so the whole step fails"
            )
        self.permit.count_failure()
        return True

    def send(
        self,
        contribution: Contribution,
        *,
        wrap: Callable[[bytes], bytes] = bytes,
        keep: Callable[[], None] | None = None,
        progress: Progress | None = None,
    ) -> bytes:
        """Protect the contribution, spend the round, and return the reply.

        Args:
            wrap: makes the reply from the upload.
            keep: stores what later messages will need. It is called under the outbox's lock, just
                before the round is spent, so what it stores belongs to the upload that leaves.
        """
        reply = b""

        def store(draft: BinaryIO, upload: bytes) -> None:
            nonlocal reply
            reply = wrap(upload)
            _write(draft, reply)
            if keep is not None:
                keep()

        with self._outbox.locked():
            if self._was_answered_meanwhile():
                return read_file(self._file)
            self.clear_earlier(self._outbox.replies)
            with self._outbox.draft(self._file) as draft:
                self._protect(contribution, progress, None, partial(store, draft))
        return reply

    def send_to_file(self, contribution: Contribution, progress: Progress | None) -> Path:
        """As `send`, for an upload that is too large to hold. Returns its file in the outbox."""
        with self._outbox.locked():
            if not self._was_answered_meanwhile():
                self.clear_earlier(self._outbox.replies)
                with self._outbox.draft(self._file) as draft:
                    reserve(draft, self.joined.upload_size)
                    self._protect(contribution, progress, draft, partial(_write, draft))
        return self._file

    def fail(self, reply: bytes) -> bytes:
        """Record a failure that the server will see as `reply`, and return what to send.

        Without rules a failure spends nothing, so the same request may be tried again.
        """
        if self.disclosure.failure is FailureIs.EXPLAINED:
            return reply
        with self._outbox.locked():
            if self._was_answered_meanwhile():
                return read_file(self._file)
            with self._outbox.draft(self._file) as draft:
                _write(draft, reply)
                self.permit.fail()
        return reply

    def _was_answered_meanwhile(self) -> bool:
        """Another copy of the message may have overtaken this one. Its reply then stands."""
        if not self._file.exists():
            return False
        self.permit.withdraw()
        return True

    def _protect(
        self,
        contribution: Contribution,
        progress: Progress | None,
        into: BinaryIO | None,
        before_spending: Callable[[bytes], None],
    ) -> None:
        protect_via_draft(
            self.joined,
            contribution.values,
            weight=contribution.weight,
            aux=contribution.aux,
            spoiled=contribution.spoiled,
            progress=progress,
            into=into,
            before_spending=before_spending,
        )


class Responder:
    """A site's part in one run. It keeps nothing in memory, so any process can make one."""

    def __init__(self, node: Node) -> None:
        self.node, self._outbox = node, Outbox(node)

    def one_at_a_time(self) -> AbstractContextManager[None]:
        """Hold this from `admit` to the reply, so that a copy of the message waits for it."""
        return self._outbox.one_at_a_time()

    def admit(
        self, request: Buffer, task: Task, *, model: Any = None, base: Any = None, source: str = ""
    ) -> Step | Answered:
        """Check a request before any row is read.

        Args:
            model, base: what the request must be bound to, as in `Node.join`.
            source: hex digits that name where the update comes from, if it is made already. A
                stored reply is then served only for the same source.

        Raises:
            RuleError: the site's rules forbid every such request.
            PeerError: this request is damaged, spent, abandoned or against the protocol.
        """
        file = self._outbox.path(request_id(request), source)
        with self._outbox.locked():
            if file.exists():
                # The rules are not asked again: this very reply may have used the budget up.
                checked_base(checked_request(self.node, request, task, model), base)
                return Answered(file)
            check_not_abandoned()
            admitted = admit(self.node, request, task, model=model, base=base)
            if admitted.joined.spent:
                raise SpentError(
                    f"the node has already protected an update for round {admitted.joined.round}, "
                    "or has failed in it. It never sends a second, which could expose both; go on "
                    "to a new round"
                )
        return Step(admitted, self._outbox, file, task.after)

    def answer(self, ask: Buffer, recall: Recall) -> bytes:
        """Answer a follow-up. Only a second sum calls `recall`."""
        if is_second_sum(ask):
            return read_file(self.answer_second_sum(ask, recall))
        return self.node.answer(ask)  # The node's file keeps these short replies itself.

    def answer_second_sum(self, ask: Buffer, recall: Recall) -> Path:
        """Return the answer's file in the outbox."""
        asked = open_second_sum(self.node, ask)
        asked_id = asked.request.digest.hex()
        file = self._outbox.path(asked_id, asked.format.digest.hex())
        with self._outbox.locked():
            if not file.exists():
                values, aux, base = recall(asked_id, asked.request.layout.encodings)
                with self._outbox.draft(file) as draft:
                    reserve(draft, asked.format.size)
                    flush = partial(_write, draft)
                    answer_via_draft(self.node, ask, values, aux, base, draft, flush)
        return file


def _write(draft: BinaryIO, data: bytes) -> None:
    """Write and flush, so that a full disk shows before anything is spent."""
    draft.write(data)
    draft.flush()
