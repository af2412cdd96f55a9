"""A node's work on one request: named stages, and the reply when they end or one of them fails."""

import logging
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._base.errors import RuleError
from ..._node.disclosure import FAILED, FailureIs
from ..._node.round import SecaggRound
from ..._node.task import Task
from ..._parties.responder import Answered, Contribution, Step
from .._failures import AbortError, OneRefusalError, RefusalError, is_for_good, public_reason
from .._fitting.loop import Runner
from .._wire.messages import MAX_REASON, ReplyOutcome, TrainingReply, Upload
from .gate import Gate

log = logging.getLogger("secagg.training")

Stage = tuple[str, Callable[[], None]]  # The name goes on the wire, so it never changes.


@dataclass(repr=False, eq=False)
class NodeRecord:
    """What a node knows of its last round. The node itself sends none of it.

    `refused_for_good` says that `error` came before any row was read, and that every later request
    of the same kind would meet it too. `doubt` warns of a result that may not be what the plan
    meant.
    """

    parameters: dict[str, torch.Tensor] | None = None
    samples: int = 0
    samples_seen: int = 0
    validated_rows: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    error: BaseException | None = None
    validation_error: BaseException | None = None
    refused_for_good: bool = False
    doubt: str | None = None


class Attempt:
    """One request on one node, from its admission to the reply.

    Attributes:
        step: the admitted request. A plain round has none.
        state_id: the state that the node goes on from if the request ends without an upload.
    """

    def __init__(
        self, node: str, round: int, gate: Gate, runner: Runner, state_id: str | None = None
    ) -> None:
        self.record = NodeRecord()
        self.cleanup = ExitStack()
        self.step: Step | None = None
        self.state_id = state_id
        self._node, self._round, self._gate, self._runner = node, round, gate, runner
        self._has_read_rows = False
        self._stage = ""
        self._reply: bytes | None = None
        self._started = time.perf_counter(), time.process_time()

    @property
    def joined(self) -> SecaggRound | None:
        return None if self.step is None else self.step.joined

    @property
    def is_over(self) -> bool:
        """Whether there is a reply, so that no further stage runs."""
        return self._reply is not None

    def run(self, stages: Iterable[Stage]) -> bytes:
        """Return the reply, as the bytes of a `TrainingReply`."""
        with self.cleanup:
            try:
                for stage in stages:
                    self._runner.check_abort()
                    self._run_stage(stage)
                    if self._reply is not None:
                        return self._reply
                return self._timed_reply(state_id=self.state_id)
            except (Exception, SystemExit) as error:
                log.exception("%s: step %s failed", self._node, self._stage)
                for_good = not self._has_read_rows and is_for_good(error)
                self.record = NodeRecord(error=error, refused_for_good=for_good)
                return self._failure_reply(error)

    def wait_for_turn(self) -> None:
        """Call first for a secure request. The rest of its run then waits for the reply."""
        self.cleanup.enter_context(self._gate.responder().one_at_a_time())

    def join(self, request: bytes, task: Task, model: Any, base: Any, *, is_trial: bool) -> None:
        """Admit the request. For one that the node has answered, the attempt is then over."""
        step = self._gate.admit(request, task, model, base)
        if not isinstance(step, Answered):
            self.step = step
        elif is_trial:
            raise OneRefusalError("the node has already protected an update for this round")
        else:
            self._reply = step.reply()

    def turn_down(self, reason: str) -> None:
        """End before anything is admitted, for a reason that is no fault of either party."""
        self._reply = self._reply_with(
            outcome="failed", step=self._stage, reason=reason, state_id=self.state_id
        )

    def begin(self) -> None:
        """Rows are read from here on. Under rules a failure then costs the round, and counts."""
        if self.step is not None:
            self.step.permit.begin()
        self._has_read_rows = True

    def take_back_begin(self) -> None:
        """For a refusal that rests on nothing but the count of rows, where that is public."""
        if self.step is not None:
            self.step.permit.withdraw()
        self._has_read_rows = False

    def send(
        self,
        upload: Upload,
        fields: dict[str, Any],
        save: Callable[[], None],
        spoiled: Collection[str] = (),
    ) -> None:
        """Make the reply from the upload and further `fields`. `save` runs before it may leave."""

        def reply(sealed: bytes) -> bytes:
            return self._timed_reply(upload=sealed, **fields)

        def save_state() -> None:
            outer = self._stage
            self._run_stage(("save_state", save))
            self._stage = outer

        if self.step is None:
            self._reply = reply(upload.to_bytes())
            save_state()
            return
        contribution = Contribution(
            values=upload.values, weight=upload.weight, aux=upload.aux or None, spoiled=spoiled
        )
        self._reply = self.step.send(
            contribution, wrap=reply, keep=save_state, progress=self._runner.check_abort
        )

    def _run_stage(self, stage: Stage) -> None:
        """The time of a stage that runs inside another counts only for the inner one."""
        name, work = stage
        self._stage, seconds = name, self.record.seconds
        start, counted = time.perf_counter(), sum(seconds.values())
        work()
        inner = sum(seconds.values()) - counted
        seconds[name] = time.perf_counter() - start - inner

    def _failure_reply(self, error: BaseException) -> bytes:
        if not self._has_read_rows or self._gate.disclosure.failure is FailureIs.EXPLAINED:
            return self._timed_reply(state_id=self.state_id, **failure(self._stage, error))
        # A site that hides its failures gets here only if it cannot even send noise.
        reply = self._reply_with(outcome="failed", reason=FAILED, state_id=self.state_id)
        try:
            return reply if self.step is None else self.step.fail(reply)
        except Exception:  # `begin` has counted the failure already.
            log.exception("%s: the failure cannot be recorded", self._node)
            return reply

    def _timed_reply(self, **fields: Any) -> bytes:
        if self._gate.disclosure.tells_times:
            wall, cpu = self._started
            fields["wall_seconds"] = time.perf_counter() - wall
            fields["cpu_seconds"] = time.process_time() - cpu
        return self._reply_with(**fields)

    def _reply_with(self, **fields: Any) -> bytes:
        return TrainingReply(node=self._node, round=self._round, **fields).to_bytes()


def failure(stage: str, error: BaseException) -> dict[str, Any]:
    """The fields of a reply that explains why the node stopped."""
    outcome: ReplyOutcome = "failed"
    if isinstance(error, RefusalError | RuleError):
        outcome = "refused"
    elif isinstance(error, AbortError):
        outcome = "aborted"
    return {"outcome": outcome, "step": stage, "reason": reason(error)}


def reason(error: BaseException) -> str:
    return "".join(c if c.isprintable() else "?" for c in public_reason(error)[:MAX_REASON])
