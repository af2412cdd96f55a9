"""What a site does in every stage of a study: move its state on, and only then answer from it.

A site moves on in two ways only: by a checked patch of the very request that its state calls for,
or by a later state that another site has signed. It never goes back.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .._base.errors import PeerError
from .._native.base import Buffer
from .._node.node import Node
from .._node.site_folder import SiteFolder
from .._node.task import Task
from .._parties.responder import Answered, Contribution, Responder
from .._parties.steps import LacksModelError
from .._protocol.identity import has_signed
from .._protocol.session import Terms
from .messages import PinnedReply, PinnedTask, StateUpdate
from .record import Consent, StudyRecord
from .state import StudyState, statement

T = TypeVar("T")


@dataclass
class Visit:
    """One message at one site. The worker sets each attribute without a default, as it learns it.

    Attributes:
        memory: what the worker keeps of the site's table from one message to the next.
        what: the request, in words, for the log and the list of refusals.
        error: what has stopped the work, if anything has.
        is_for_good: whether a refusal in the reply would meet every later request too.
    """

    site: SiteFolder
    terms: Terms = field(init=False)
    record: StudyRecord = field(init=False)
    consent: Consent = field(init=False)
    node: Node = field(init=False)
    memory: dict[str, Any] = field(init=False)
    what: str = "a message"
    error: BaseException | None = None
    is_for_good: bool = False

    def remembered(self, key: str, read: Callable[[], T]) -> T:
        if key not in self.memory:
            self.memory[key] = read()
        kept: T = self.memory[key]
        return kept


class SiteStage(ABC):
    """Its methods raise `PeerError` to refuse."""

    def __init__(self, visit: Visit, name: str) -> None:
        self._visit, self.name = visit, name

    def state(self) -> StudyState | None:
        return self._visit.record.state(self.name)

    def reply_to(self, task: PinnedTask, tickets: Mapping[str, str]) -> PinnedReply:
        state = self.state()
        if state is None or state.digest != task.state:
            state = self._moved_on(state, task, tickets) or state
        if state is None:
            return PinnedReply()
        answer = b""
        if task.request and state.digest == task.state:
            answer = self._answer(state, task.request, tickets)
        signature = self._visit.site.sign(statement(self._visit.terms, self.name, state.digest))
        return PinnedReply(state.step, state.digest, signature, answer)

    @abstractmethod
    def _after(self, state: StudyState, patch: Buffer, tickets: Mapping[str, str]) -> StudyState:
        """The next state, if the patch is the sum of the very request that this one calls for."""

    @abstractmethod
    def _answer(self, state: StudyState, message: Buffer, tickets: Mapping[str, str]) -> bytes:
        """The reply to a request, if it is one that this state calls for."""

    def _check_whole(self, later: StudyState, update: StateUpdate) -> None:
        site, terms = self._visit.site, self._visit.terms
        others = {key.name: key for key in terms.nodes if key != site.public}
        said, signer = statement(terms, self.name, later.digest), others.get(update.signer)
        if signer is None or not has_signed(signer, bytes(update.signature), said):
            raise PeerError("no other site has signed that state under these terms")

    def _keep(self, state: StudyState | None, later: StudyState, update: StateUpdate) -> None:
        self._visit.record.keep_state(self.name, later)

    def _send_sums(
        self, request: Buffer, task: Task, bound: bytes, own_sums: Callable[[], Any]
    ) -> bytes:
        """Answer a request that `check_exact_sum` has passed."""
        step = Responder(self._visit.node).admit(request, task, model=bound)
        if isinstance(step, Answered):
            return step.reply()
        step.permit.begin()
        return step.send(Contribution(values=own_sums()))

    def _moved_on(
        self, state: StudyState | None, task: PinnedTask, tickets: Mapping[str, str]
    ) -> StudyState | None:
        """None if the site cannot get there with what it was sent, through nobody's fault."""
        update = task.update
        if update.whole:
            self._visit.what = "a whole state"
            later = StudyState.from_bytes(update.whole)
            if state is not None and later.step <= state.step:
                raise PeerError(
                    f"the state is of step {later.step}, and the site is at step {state.step}; it "
                    "never goes back or sideways"
                )
            self._check_whole(later, update)
        elif update.patch and state is not None:
            self._visit.what = "a patch"
            try:
                later = self._after(state, update.patch, update.tickets or tickets)
            except LacksModelError:
                return None
        else:
            return None
        if later.digest != task.state:
            raise PeerError("the server's state is not the one that follows from what it has sent")
        self._keep(state, later, update)
        return later
