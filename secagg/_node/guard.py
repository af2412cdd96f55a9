"""The one place that enforces a site's rules.

The core sees a request's terms, cohort, ranges and noise. The layers above it see the rest, and
state it as a `Task`. A `Permit` checks both before any data is read, and every commit of that
round goes through it. So the ledger is debited, and the log written, before a byte leaves.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from .._base.checks import quoted
from .._base.errors import PeerError, StorageError, UsageError
from .._codec import wire
from .._native.base import Buffer
from .._protocol import shares as _shares
from .._protocol.agreement import group_of, roster_of
from .._protocol.graph import Graph
from .._protocol.identity import SIGNATURE_BYTES
from .._protocol.request import Request
from .._protocol.session import Session
from .._values.encoding import TensorEncoding
from .._values.tree import AUX_PREFIX
from .accounting import Cost
from .failures import Failures
from .log import Sent
from .node_file import NodeFile, SpentRound
from .rules import Rules

# Why a step failed can depend on private values, so the server hears only this.
FAILED = "the site failed; the cause is in its own log"
METRICS = f"{AUX_PREFIX}metrics/"
NOISE = "noise"  # as a name in `Rules.sums`


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a request asks for that the core cannot see. The caller binds all of it in `model=`.

    Args:
        plan: its name, for the log.
        validation_ratio: the request's, if rows are split by one.
        states: for each node of the cohort, the `request_id` of the state that it continues.
        sums: the sums beyond the mean and the metrics that ride in this upload.
        plain_means: the tensors that are to get a plain mean, by name. The others are weighted.
        later_sum: the name of a later sum over a kept update.
        after: the `request_id` of the request that trained that update.
        reads_rows: False if the upload is a constant, which only keeps the cohort whole.
        metrics: the upload carries metrics.
        clips_rows: the caller clips each row's gradient, for joint DP-SGD.
        sample_rate: that of the caller's secret Poisson sample of rows, for joint DP-SGD.
        local_noise: the caller runs DP-SGD by itself, and calls `charge` first. For a later sum:
            it reads nothing but such an update.
    """

    plan: str = ""
    validation_ratio: float | None = None
    states: Mapping[str, str | None] | None = None
    sums: Sequence[str] = ()
    plain_means: Collection[str] | None = None
    later_sum: str | None = None
    after: str | None = None
    reads_rows: bool = True
    metrics: bool = False
    clips_rows: bool = False
    sample_rate: float = 1.0
    local_noise: bool = False

    def __post_init__(self) -> None:
        if (self.later_sum is None) != (self.after is None):
            raise UsageError("a later sum needs both its name and the request that it follows")


class Ranges(Protocol):
    @property
    def encoding(self) -> Mapping[str, TensorEncoding]: ...

    @property
    def max_weight(self) -> int | None: ...


def request_id(request: Buffer) -> str:
    """Names a signed request, and so the update and the state that a node makes under it."""
    return wire.sha256(wire.as_bytes(request)[:-SIGNATURE_BYTES]).hex()


def bound_after(model: Any, after: str) -> dict[str, Any]:
    """The `model=` of a later sum. Masks then cancel only among updates from the same request."""
    bound = {"after": after.encode()}
    return bound if model is None else {**bound, "model": model}


def check_terms(rules: Rules | None, session: Session) -> None:
    if rules is not None and rules.terms not in (None, session.terms_fingerprint):
        raise PeerError(
            f"this session's terms have the fingerprint {session.terms_fingerprint}, but the "
            f"node's rules pin {rules.terms}; make the session from the agreed terms, or have "
            "every site accept the new ones"
        )


def check_plain(rules: Rules | None) -> None:
    if rules is not None:
        raise PeerError("the node has rules, and so sends nothing in the clear; switch secagg on")


def check_ranges(
    joined: Ranges, clip: float | None, max_weight: int | None, *, or_wider: bool = False
) -> None:
    """Refuse ranges of the server's choosing: who exceeds them would tell it about values."""
    _check_ranges(joined.encoding, joined.max_weight, clip, max_weight, or_wider)


def check_list(record: SpentRound, counted: bytes) -> None:
    """Under rules a later sum covers exactly the nodes that counted, whatever the threshold."""
    if record.earlier is not None and counted != record.cohort:
        raise _shares.refusal("a later sum must cover every node that counted in its round")


def failures_of(file: NodeFile) -> Failures:
    return Failures(file.path.parent, file.identity.name)


class Journal:
    """The file as a round sees it, for the follow-ups of any request."""

    def __init__(self, file: NodeFile) -> None:
        self._file = file
        self.is_spent, self.find, self.unspend = file.is_spent, file.find, file.unspend

    def spend_second_sum(
        self, request: Request, counted: bytes, *, token: bytes, size: int, tensors: list[str]
    ) -> bool:
        if record := self._file.find(request.digest):
            check_list(record, counted)
        sent = Sent("second sum", counted, size, tensors, token=token)
        return self._file.spend_second_sum(request.digest, sent)


class Permit(Journal):
    """One request that the rules allow. The constructor raises `PeerError` for any other."""

    def __init__(self, file: NodeFile, request: Request, graph: Graph, task: Task) -> None:
        super().__init__(file)
        self._graph = graph
        self._request, self._task, self._rules = request, task, file.rules
        self._budget = file.rules.budget if file.rules else None
        self._failures = failures_of(file)
        self._mark: Path | None = None
        self._earlier: SpentRound | None = None
        self._has_local_noise = False
        self._epsilon: float | None = None
        if file.rules is not None:
            self._check(file.rules)

    @property
    def noised_only(self) -> bool:
        return self._budget is not None

    def begin(self) -> None:
        if self._rules is None or self._mark is not None:
            return
        mark = self._failures.mark(self._purpose())
        # Marking comes first, so that steps which race cannot all slip under the limit.
        if self._failures.count() > self._rules.max_failures:
            self._failures.clear(mark)
            raise _stopped(self._rules)
        self._mark = mark

    def fail(self) -> None:
        if self._rules is None:
            return
        record = self._record()._replace(failed=True)
        if self._file.spend(record, Sent("failure", record.cohort)) and self._mark is None:
            self._mark = self._failures.mark(self._purpose())

    def out_of_range(self) -> None:
        """A value did not fit. Under a budget the caller still owes an upload, of zero."""
        if self._budget is None:
            self.fail()

    def charge(self, cost: Cost) -> None:
        if self._budget is not None:
            self._epsilon = self._budget.debit(cost, self._purpose())
            self._has_local_noise = True

    def spend(self, request: Request, *, token: bytes, size: int, sizes: bytes | None) -> bool:
        if self._budget is not None and self._task.reads_rows:
            if (cost := self._noise_cost()) is not None:
                self._epsilon = self._budget.debit(cost, self._purpose())
            elif not self._has_local_noise:
                raise UsageError("this upload has no noise that the budget was charged for")
        record = self._record()._replace(token=token, sizes=sizes)
        sent = Sent("upload", record.cohort, size, request.layout.encodings, self._epsilon, token)
        if not self._file.spend(record, sent):
            return False
        if self._mark is not None:
            with suppress(StorageError):  # one failure too many is the safe side
                self._failures.clear(self._mark)
        return True

    def _check(self, rules: Rules) -> None:
        task, layout = self._task, self._request.layout
        check_terms(rules, self._file.session)
        if self._failures.count() >= rules.max_failures:
            raise _stopped(rules)
        if layout.noise is None:  # with noise every weight is 1, and all values fit
            _check_ranges(layout.encodings, layout.max_weight, rules.clip, rules.max_weight, False)
            _check_weighting(rules, layout.encodings)
            if task.plain_means is not None:
                _check_plain_means(task.plain_means, layout.encodings)
        elif rules.budget is None and NOISE not in rules.sums:
            # Nothing would stop the server from making the noise negligible.
            raise PeerError(
                "a round with noise takes a mean without weights, which the node's rules allow "
                f"only under a budget; give every site one, or add {NOISE!r} to its sums"
            )
        if task.validation_ratio not in (None, rules.validation_ratio):
            raise PeerError(
                f"the server asks for validation_ratio={task.validation_ratio}, but the node's "
                f"rules have validation_ratio={rules.validation_ratio}; ask for that"
            )
        for name in task.sums:
            _check_named(rules, name)
        if task.states is not None:
            self._check_states(task.states)
        if task.later_sum is not None and task.after is not None:
            _check_named(rules, task.later_sum)
            self._earlier = self._checked_earlier(task.later_sum, task.after)
        if rules.budget is not None and task.reads_rows:
            self._check_noise()

    def _check_states(self, states: Mapping[str, str | None]) -> None:
        group = group_of(self._file.session, self._file.identity.name)
        if len({states.get(name) for name in group}) > 1:
            raise PeerError(
                f"the request continues different states for {quoted(group)}, which count as one "
                "group; name the same round's state for all of them"
            )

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
            graph.check_unsigned(
                roster_of(session).positions[self._file.identity.name], self._request.cohort
            )
            earlier = self._file.keep_list(earlier.digest, counted)
        if counted != (earlier.survivors or earlier.cohort):
            raise PeerError(
                f"the sum {name!r} must cover exactly the nodes that counted in round "
                f"{earlier.round}; the difference would show the others' updates"
            )
        return earlier

    def _check_noise(self) -> None:
        task, noise = self._task, self._request.layout.noise
        is_joint = noise is not None and noise.max_rows is not None
        if is_joint and not task.clips_rows:
            raise PeerError(
                "the round asks for joint DP-SGD, but this node's code does not clip each row; "
                "leave max_rows out of the round's Noise"
            )
        if task.metrics and (noise is None or is_joint):
            raise PeerError("the node has a privacy budget, and so sends no metrics; ask for none")
        if self._budget is not None and (cost := self._noise_cost()) is not None:
            self._budget.check(cost)
            return
        if self._earlier is not None:
            self._has_local_noise = task.local_noise and bool(self._earlier.local_noise)
        if not task.local_noise or (self._earlier is not None and not self._has_local_noise):
            raise PeerError(
                "the node has a privacy budget, and so releases nothing without noise; open the "
                "round with noise=, or train with differential privacy"
            )

    def _noise_cost(self) -> Cost | None:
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
        request = self._request
        return SpentRound(
            request.round,
            request.tag,
            request.digest,
            wire.bitmap(request.cohort),
            plan=self._task.plan,
            later_sum=self._task.later_sum,
            earlier=self._earlier.digest if self._earlier else None,
            local_noise=self._has_local_noise,
        )

    def _purpose(self) -> str:
        session, request = self._file.session.fingerprint[:16], self._request
        return f"session {session}, round {request.round}, tag {request.tag!r}"


def _check_ranges(
    encodings: Mapping[str, TensorEncoding],
    asked_weight: int | None,
    clip: float | None,
    max_weight: int | None,
    or_wider: bool,
) -> None:
    clips = [("clip", asked, clip) for asked in {each.clip for each in encodings.values()}]
    for name, asked, own in (("max_weight", asked_weight, max_weight), *clips):
        if asked is None or asked == own or (or_wider and own is not None and asked > own):
            continue
        raise PeerError(
            f"the server asks for {name}={asked}, which this node has not agreed to; open the "
            f"round without it, or with the {name} that the site's operator has set"
        )


def _check_weighting(rules: Rules, encodings: Mapping[str, TensorEncoding]) -> None:
    """A plain mean beside a weighted one of the same values isolates a node of unusual weight."""
    for name, encoding in encodings.items():
        if encoding.weighted:
            continue
        if not name.startswith(AUX_PREFIX):
            raise PeerError(
                f"the server asks for a mean of {name!r} without weights; rules forbid it"
            )
        is_metric = f"{name}/".startswith(METRICS) or math.prod(encoding.shape) <= 1
        if not is_metric and not any(f"/{allowed}/" in f"{name}/" for allowed in rules.sums):
            raise PeerError(
                f"the server asks for a plain mean of {name!r}, and no part of that name is in "
                "the node's sums; weight it, or have every site add it to its rules"
            )


def _check_plain_means(own: Collection[str], encodings: Mapping[str, TensorEncoding]) -> None:
    """Or the server could have each metric both ways, in two rounds."""
    plain = {name for name, encoding in encodings.items() if not encoding.weighted}
    if odd := plain ^ (encodings.keys() & own):
        raise PeerError(
            f"the server weights {min(odd)!r} in another way than the node's task does, and a "
            "mean under other weights is one more equation; leave aux_weighted out"
        )


def _check_named(rules: Rules, name: str) -> None:
    if not any(f"{name}/".startswith(f"{allowed}/") for allowed in rules.sums):
        raise PeerError(
            f"the server asks for the sum {name!r}, which the node's rules do not name; choose "
            f"a strategy without it, or have every site add {name.partition('/')[0]!r} to its sums"
        )


def _stopped(rules: Rules) -> PeerError:
    return PeerError(
        f"the node has stopped, at its limit of {rules.max_failures} failed steps; its operator "
        "must look into them, and then reset the count"
    )
