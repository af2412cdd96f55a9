"""Named tasks in, return codes out: the part of a node that a runtime calls."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from ..._base.checks import instance, text
from ..._base.errors import PeerError, RuleError, UsageError
from ..._codec.kinds import Kind, expect
from ..._torch.tensors import pack_tensors
from .._failures import WITHHELD, AbortError, RefusalError, public_reason
from .._wire.messages import TrainingReply, TrainingRequest
from .node import TrainingNode

log = logging.getLogger("secagg.training")

TASKS = ("train", "validate", "submit_model", "configure", "answer", "handle")
# The steps that only check a request against the node.
CHECKING_STEPS = (
    "read_request",
    "join",
    "load_state",
    "merge_parameters",
    "take_aux",
    "load_update",
    "answer",
)

Output = TrainingReply | bytes | None


class ReturnCode(str, Enum):
    """How a task of the `Executor` ended."""

    OK = "ok"
    UNKNOWN_TASK = "unknown_task"
    BAD_REQUEST = "bad_request"
    EMPTY_RESULT = "empty_result"
    EXCEPTION = "exception"
    REFUSED = "refused"
    ABORTED = "aborted"


_CODE_OF_OUTCOME = {
    "ok": ReturnCode.OK,
    "refused": ReturnCode.REFUSED,
    "aborted": ReturnCode.ABORTED,
    "failed": ReturnCode.EXCEPTION,
}


@dataclass(frozen=True)
class TaskResult:
    """All of it may be sent to the aggregator."""

    code: ReturnCode
    payload: bytes = field(default=b"", repr=False)
    reason: str | None = None


class Learner:
    """Does the tasks. Each takes the task's bytes and an event that asks it to stop.

    A task returns a reply, bytes, or None for nothing, and raises `PeerError` for a bad request.
    """

    def initialize(self) -> None:
        """Called before the first task."""

    def train(self, payload: bytes, abort: threading.Event) -> Output:
        return None

    def validate(self, payload: bytes, abort: threading.Event) -> Output:
        return None

    def submit_model(self, payload: bytes, abort: threading.Event) -> Output:
        return None

    def configure(self, payload: bytes, abort: threading.Event) -> Output:
        return None

    def answer(self, payload: bytes, abort: threading.Event) -> Output:
        return None

    def handle(self, payload: bytes, abort: threading.Event) -> Output:
        """Any message of the server's, whatever its kind. All that `secagg.drive` needs."""
        return None

    def finalize(self) -> None:
        """Called at the end, if `initialize` was."""


class NodeLearner(Learner):
    """The tasks of a `TrainingNode`."""

    def __init__(self, node: TrainingNode) -> None:
        instance("node", node, TrainingNode)
        self.node = node

    def train(self, payload: bytes, abort: threading.Event) -> Output:
        return self.node.run(_request(payload, train=True), abort=abort)

    def validate(self, payload: bytes, abort: threading.Event) -> Output:
        return self.node.run(_request(payload, train=False), abort=abort)

    def submit_model(self, payload: bytes, abort: threading.Event) -> Output:
        """The shared parameters after the last training, as safetensors, in the clear."""
        parameters = self.node.trained_model()
        return None if parameters is None else pack_tensors(parameters)

    def configure(self, payload: bytes, abort: threading.Event) -> Output:
        return self.node.check(TrainingRequest.from_bytes(payload))

    def answer(self, payload: bytes, abort: threading.Event) -> Output:
        """Answer a follow-up of a round with a threshold, a second sum, or a handshake's ask."""
        return self.node.answer(payload)

    def handle(self, payload: bytes, abort: threading.Event) -> Output:
        """As `TrainingNode.handle`."""
        reply = self.node.handle(payload, abort)
        is_reply = expect(reply)[0] is Kind.TRAINING_REPLY
        return TrainingReply.from_bytes(reply) if is_reply else reply


class Executor:
    """Runs a learner's tasks one at a time. `names` renames them, as in {"train": "fit"}.

    Raises:
        UsageError: `names` holds an unknown task, or gives two tasks one name.
    """

    def __init__(self, learner: Learner, *, names: Mapping[str, str] | None = None) -> None:
        instance("learner", learner, Learner)
        instance("names", names or {}, Mapping)
        names = dict(names or {})
        self._methods = {text("a task's name", names.pop(task, task)): task for task in TASKS}
        if names or len(self._methods) < len(TASKS):
            raise UsageError(f"names must give distinct names to tasks among {', '.join(TASKS)}")
        self._learner = learner
        self._lock = threading.Lock()
        self._abort = threading.Event()
        self._initialized = self._finalized = False

    def execute(self, task: str, payload: bytes = b"") -> TaskResult:
        """Run a task, after any that is running. It never raises."""
        if not isinstance(task, str) or task not in self._methods:
            known = ", ".join(self._methods)
            return TaskResult(ReturnCode.UNKNOWN_TASK, reason=f"the tasks are {known}")
        with self._lock:
            self._abort = threading.Event()
            try:
                return _as_result(self._call(self._methods[task], payload))
            except Exception as error:
                log.exception("task %s failed", task)
                return TaskResult(_code_of(error), reason=public_reason(error))

    def abort(self) -> None:
        """From any thread: stop the running task before its next batch."""
        self._abort.set()

    def finalize(self) -> None:
        """Wait for the running task, then finalize the learner. Later tasks are refused."""
        with self._lock:
            started, self._initialized, self._finalized = self._initialized, False, True
            if started:
                self._learner.finalize()

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, *exception: object) -> None:
        self.finalize()

    def _call(self, method: str, payload: bytes) -> Output:
        if self._finalized:
            raise RefusalError("the executor has been finalized")
        if not isinstance(payload, bytes | bytearray | memoryview):
            raise PeerError("a task's payload must be bytes")
        if not self._initialized:
            self._learner.initialize()
            self._initialized = True
        output: Output = getattr(self._learner, method)(bytes(payload), self._abort)
        return output


def _request(payload: bytes, *, train: bool) -> TrainingRequest:
    request = TrainingRequest.from_bytes(payload)
    if request.train != train:
        raise PeerError(f"this task takes a request with train={train}")
    return request


def _code_of(error: Exception) -> ReturnCode:
    if isinstance(error, RefusalError | RuleError):
        return ReturnCode.REFUSED
    if isinstance(error, AbortError):
        return ReturnCode.ABORTED
    return ReturnCode.BAD_REQUEST if isinstance(error, PeerError) else ReturnCode.EXCEPTION


def _as_result(output: Output) -> TaskResult:
    if isinstance(output, TrainingReply):
        unfit = output.step in CHECKING_STEPS and output.reason != WITHHELD
        bad = output.outcome == "failed" and unfit
        code = ReturnCode.BAD_REQUEST if bad else _CODE_OF_OUTCOME[output.outcome]
        return TaskResult(code, output.to_bytes(), output.reason)
    if output is not None:
        instance("a task's result", output, bytes)
    if not output:
        return TaskResult(ReturnCode.EMPTY_RESULT, reason="the learner has nothing to return")
    return TaskResult(ReturnCode.OK, output)
