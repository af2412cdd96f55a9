"""A node's work on one request: named steps, and what the aggregator hears when one fails."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import SecaggRound
from ..._node.guard import FAILED, Task
from ..._node.node import Admitted
from .._failures import AbortError, RefusalError, public_reason
from .._fitting.loop import Runner
from .._tensors import Tensors
from .._wire.messages import MAX_REASON, Outcome, TrainingReply
from .gate import Gate

log = logging.getLogger("secagg.training")

Step = tuple[str, Callable[[], None]]  # The name goes on the wire, so it never changes.


@dataclass(repr=False, eq=False)
class NodeRecord:
    """What a node knows of its last round. None of it leaves the node."""

    parameters: dict[str, torch.Tensor] | None = None
    samples: int = 0
    samples_seen: int = 0
    validated_rows: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    error: BaseException | None = None
    validation_error: BaseException | None = None


class Attempt:
    """One request on one node, from its admission to the reply."""

    def __init__(self, node: str, round: int, gate: Gate, runner: Runner) -> None:
        self.record = NodeRecord()
        self.cleanup = ExitStack()
        self.admitted: Admitted | None = None
        self._node, self._round, self._gate, self._runner = node, round, gate, runner
        self._has_read_data = False

    @property
    def joined(self) -> SecaggRound | None:
        return None if self.admitted is None else self.admitted.joined

    def join(self, request: bytes, task: Task, model: Any, base: Tensors | None) -> Admitted:
        admitted = self._gate.admit(request, task, model, base)
        if admitted.joined.spent:
            raise RefusalError("the node has already protected an upload for this round")
        self.admitted = admitted
        return admitted

    def begin(self) -> None:
        """Data is read from here on. Under rules a failure then costs the round, and counts."""
        if self.admitted is not None:
            self.admitted.begin()
        self._has_read_data = True

    def run(self, steps: Iterable[Step], fields: Callable[[bool], dict[str, Any]]) -> TrainingReply:
        """`fields(ok)` gives the rest of the reply."""
        wall, cpu = time.perf_counter(), time.process_time()
        is_timed, name = not self._gate.has_budget, ""
        try:
            with self.cleanup:
                for name, step in steps:
                    start = time.perf_counter()
                    self._runner.check_abort()
                    step()
                    self.record.seconds[name] = time.perf_counter() - start
            result = fields(True)
        except (Exception, SystemExit) as error:
            log.exception("%s: step %s failed", self._node, name)
            self.record = NodeRecord(error=error)
            result = failure(name, error)
            if self._has_read_data and self._gate.rules is not None:
                self._fail()
                # The step and the time would each tell how far the data let it get.
                result, is_timed = {"outcome": "failed", "reason": FAILED}, False
            result |= fields(False)
        if is_timed:
            result["wall_seconds"] = time.perf_counter() - wall
            result["cpu_seconds"] = time.process_time() - cpu
        return TrainingReply(node=self._node, round=self._round, **result)

    def _fail(self) -> None:
        try:
            if self.admitted is not None:
                self.admitted.fail()
        except Exception:  # `begin` has counted the failure already.
            log.exception("%s: the failure cannot be recorded", self._node)


def failure(step: str, error: BaseException) -> dict[str, Any]:
    """The fields of a failure reply."""
    outcomes: dict[type, Outcome] = {RefusalError: "refused", AbortError: "aborted"}
    return {"outcome": outcomes.get(type(error), "failed"), "step": step, "reason": reason(error)}


def reason(error: BaseException) -> str:
    return "".join(c if c.isprintable() else "?" for c in public_reason(error)[:MAX_REASON])
