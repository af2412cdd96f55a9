"""One request that a node's rules allow, and all that the node records of it.

Making a `Permit` checks the request before any row is read. Every commit of that round then goes
through it, so the ledger is debited, and the log written, before a byte leaves.
"""

from contextlib import suppress
from pathlib import Path

from .._base.errors import PeerError, RuleError, StorageError, UsageError
from .._codec import wire
from .._protocol.agreement import roster_of
from .._protocol.graph import Graph
from .._protocol.refusals import refusal
from .._protocol.request import Request
from . import guard
from .accounting import Cost
from .disclosure import FailureIs, UpdateLeaves, budget_of, disclosure_of
from .failures import Failures
from .log import Sent
from .node_file import NodeFile, SpentRound
from .rules import Rules
from .run_keys import keys_for
from .task import Task


def check_list(record: SpentRound, counted: bytes) -> None:
    """Under rules a later sum covers exactly the nodes that counted, whatever the threshold."""
    if record.earlier is not None and counted != record.cohort:
        raise refusal("a later sum must cover every node that counted in its round")


def failures_of(file: NodeFile) -> Failures:
    return Failures(file.path.parent, file.identity.name)


class Journal:
    """The node's file as the follow-ups of any request see it."""

    def __init__(self, file: NodeFile) -> None:
        self._file = file

    def is_spent(self, round_number: int, tag: str) -> bool:
        return self._file.is_spent(round_number, tag)

    def last_round(self) -> int:
        return self._file.last_round()

    def find(self, digest: bytes) -> SpentRound | None:
        return self._file.find(digest)

    def unspend(self, token: bytes) -> None:
        self._file.unspend(token)

    def spend_second_sum(
        self, request: Request, counted: bytes, *, token: bytes, size: int, tensors: list[str]
    ) -> bool:
        if record := self._file.find(request.digest):
            check_list(record, counted)
        sent = Sent("second sum", counted, size, tensors, token=token)
        return self._file.spend_second_sum(request.digest, sent, request.transcript)


class Permit(Journal):
    """The constructor raises `PeerError` for a request that the rules do not allow."""

    def __init__(self, file: NodeFile, request: Request, graph: Graph, task: Task) -> None:
        super().__init__(file)
        self.request_id = request.digest.hex()
        self.disclosure = disclosure_of(file.rules)
        self._request, self._graph, self._task, self._rules = request, graph, task, file.rules
        self._budget = budget_of(file.rules)
        self._failures = failures_of(file)
        self._mark: Path | None = None  # while the step is under way
        self._is_counted = False
        self._earlier: SpentRound | None = None  # for a later sum: the round that it follows
        self._has_local_noise = False
        self._epsilon: float | None = None
        guard.check_follows_study(file.session, task)
        if file.rules is not None:
            self._check(file.rules)

    def begin(self) -> None:
        """Call before reading a row. Under rules the step counts as failed until it uploads."""
        if self._rules is None or self._mark is not None:
            return
        if self._task.count_for_study is not None:
            self._task.count_for_study()
        # Marking comes first, so that steps which race cannot all slip under the limit.
        mark = self._failures.begin(self._purpose())
        if self._failures.count() > self._rules.max_failures:
            self._failures.clear(mark)
            raise self._stopped(self._rules)
        self._mark = mark

    def withdraw(self) -> None:
        """The step has ended without a failure that the server could see."""
        mark, self._mark = self._mark, None
        if mark is not None:
            with suppress(StorageError):  # one failure too many is the safe side
                self._failures.clear(mark)

    def count_failure(self) -> None:
        """Count a failure that the server can see. It stays counted if an upload follows."""
        if self._rules is not None and not self._is_counted:
            self._failures.confirm(self._mark or self._failures.begin(self._purpose()))
            self._mark, self._is_counted = None, True

    def fail(self) -> None:
        """Under rules, spend the round on a failure, unless it is spent already."""
        if self._rules is None:
            return
        record = self._record()._replace(failed=True)
        if self._file.spend(record, Sent("failure", record.cohort)):
            self.count_failure()

    def out_of_range(self) -> None:
        """A value did not fit. A site that hides its failures still owes an upload, of zero."""
        if self.disclosure.failure is FailureIs.COUNTED:
            self.fail()

    def check_cost(self, cost: Cost) -> float | None:
        """Refuse what the budget cannot pay for. Return its total with `cost`, if it has one."""
        try:
            return self._budget.check(cost)
        except PeerError as error:
            raise RuleError(str(error)) from None

    def charge(self, cost: Cost) -> None:
        """Debit the budget for the local DP-SGD that is about to run."""
        try:
            self._epsilon = self._budget.debit(cost, self._purpose())
        except PeerError as error:
            raise RuleError(str(error)) from None
        self._has_local_noise = self._epsilon is not None

    def epsilon_with_upload(self) -> float | None:
        """The budget's total once this round's upload has been paid for. None without a budget."""
        cost = self._noise_cost() if self._task.reads_rows else None
        return self._budget.spent if cost is None else self.check_cost(cost)

    def spend(self, request: Request, *, token: bytes, size: int, sizes: bytes | None) -> bool:
        if self._must_have_noise():
            # This raises if the keys are gone, and must do so before the debit. A site that hides
            # its failures then tries once more, so the number of debits would show a failure.
            keys_for(self._file, request)
            if (cost := self._noise_cost()) is not None:
                self._epsilon = self._budget.debit(cost, self._purpose())
            elif not self._has_local_noise:
                raise UsageError("this upload has no noise that the budget was charged for")
        record = self._record()._replace(token=token, sizes=sizes)
        sent = Sent("upload", record.cohort, size, request.layout.encodings, self._epsilon, token)
        if not self._file.spend(record, sent, request.transcript):
            return False
        self.withdraw()
        return True

    def _must_have_noise(self) -> bool:
        return self.disclosure.update is UpdateLeaves.WITH_NOISE and self._task.reads_rows

    def _check(self, rules: Rules) -> None:
        task, session = self._task, self._file.session
        guard.check_terms(rules, session)
        if self._failures.count() >= rules.max_failures:
            raise self._stopped(rules)
        guard.check_request(rules, self._request.layout, task)
        if task.states is not None:
            guard.check_states(session, self._file.identity.name, task.states)
        if task.later_sum is not None and task.after is not None:
            self._earlier = self._checked_earlier(task.later_sum, task.after)
        if self._must_have_noise():
            self._check_noise()

    def _checked_earlier(self, name: str, after: str) -> SpentRound:
        earlier = None
        with suppress(ValueError):
            earlier = self._file.find(bytes.fromhex(after))
        if earlier is None or earlier.later_sum is not None:
            raise PeerError(f"the sum {name!r} follows a request that this node did not train for")
        if self._file.has_joined(name, earlier.digest):
            raise PeerError(f"the node has already joined the sum {name!r} over this update")
        session, counted = self._file.session, wire.bitmap(self._request.cohort)
        graph = Graph(session, wire.positions(earlier.cohort))
        if graph.survives_dropouts and earlier.survivors is None:
            # It was too late to sign the round's list, so it commits to this one as if it had.
            position = roster_of(session).positions[self._file.identity.name]
            graph.check_unsigned(position, self._request.cohort)
            earlier = self._file.keep_list(earlier.digest, counted)
        if counted != (earlier.survivors or earlier.cohort):
            raise PeerError(
                f"the sum {name!r} must cover exactly the nodes that counted in round "
                f"{earlier.round}; the difference would show the others' updates"
            )
        return earlier

    def _check_noise(self) -> None:
        """Refuse unless noise covers all of the upload, and the budget can pay for it."""
        task, noise = self._task, self._request.layout.noise
        is_joint = noise is not None and noise.max_rows is not None
        if is_joint and not task.clips_rows:
            raise RuleError(
                "the round asks for joint DP-SGD, but this node's code does not clip each row; "
                "leave max_rows out of the round's Noise"
            )
        if task.metrics and (noise is None or is_joint):
            raise RuleError("the node has a privacy budget, and so sends no metrics; ask for none")
        if (cost := self._noise_cost()) is not None:
            self.check_cost(cost)
            return
        is_covered = task.local_noise
        if self._earlier is not None:
            # A later sum costs nothing if it reads only an update that DP-SGD has paid for.
            is_covered = task.local_noise and bool(self._earlier.local_noise)
            self._has_local_noise = is_covered
        if not is_covered:
            raise RuleError(
                "the node has a privacy budget, and so releases nothing without noise; open the "
                "round with noise=, or train with differential privacy"
            )

    def _noise_cost(self) -> Cost | None:
        """What the noise inside the sum costs, if the round has any."""
        noise, plan = self._request.layout.noise, self._request.layout.noise_plan
        if noise is None or plan is None:
            return None
        honest = self._graph.honest_nodes
        is_joint = noise.max_rows is not None
        return Cost(
            "joint" if is_joint else "update",
            noise.multiplier,
            sample_rate=self._task.sample_rate if is_joint else 1.0,
            shares=honest,
            deviation=plan.deviation(honest),
            values=plan.values,
        )

    def _record(self) -> SpentRound:
        request, cohort = self._request, wire.bitmap(self._request.cohort)
        return SpentRound(
            request.round,
            request.tag,
            request.digest,
            cohort,
            # A node signs one list of survivors only, so this commits it to the full one.
            survivors=cohort if self._task.needs_whole_cohort else None,
            plan=self._task.plan,
            later_sum=self._task.later_sum,
            earlier=self._earlier.digest if self._earlier else None,
            local_noise=self._has_local_noise,
        )

    def _purpose(self) -> str:
        session, request = self._file.session.fingerprint[:16], self._request
        return f"session {session}, round {request.round}, tag {request.tag!r}"

    def _stopped(self, rules: Rules) -> PeerError:
        reason = (
            f"the node has stopped, at its limit of {rules.max_failures} failed steps; its "
            "operator must look into them, and then reset the count"
        )
        if self._failures.confirmed() >= rules.max_failures:
            return RuleError(reason)
        # Another run's step may yet succeed, so this need not hold for good.
        return PeerError(f"{reason}. Steps that are under way or have crashed count too")
