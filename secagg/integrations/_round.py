"""The server's side of one round, for any runtime."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic

from .. import Collector, Result, drive
from .._base.checks import quoted
from .._base.errors import DropoutError, PeerError
from .._codec.parcel import Parcel, field, parcel
from .._node.guard import FAILED
from ._members import SILENT, Address, Exchange, Failure, Replies, opened
from ._metrics import Means, metrics_of
from ._steps import ANSWER, log

_WHERE_TO_LOOK = "A site that failed has the cause in last-failure.txt, in its state folder."
_SET_UP = (
    "Since all failed, suspect the set-up: a reply needs a whole number as its weight, and only "
    "tensors that the server sent, in their shapes."
)
_THRESHOLD = "With a threshold, a round can do without some of its sites."


@dataclass(frozen=True)
class Outcome:
    result: Result
    metrics: Means
    summary: str  # one line for the server's log


class OpenRound(Generic[Address]):
    """Send `request` with the task to each of `cohort`, then pass their replies to `finish`."""

    def __init__(
        self, request: Parcel, cohort: dict[Address, str], collector: Collector, *, lenient: bool
    ) -> None:
        """A `lenient` round is one that is meant to survive dropouts."""
        self.request, self.cohort = request, cohort
        self._collector, self._lenient = collector, lenient
        self._addresses = {name: address for address, name in cohort.items()}
        self._reasons: dict[str, str] = {}
        self._replied: set[str] = set()

    def finish(
        self,
        uploads: Replies[Address],
        exchange: Exchange[Address],
        explain: Callable[[list[Address]], Replies[Address]] = lambda silent: (),
    ) -> Outcome:
        """Run the follow-ups. If the round fails, `explain` gets the silent sites' reasons."""
        first = [uploads]

        def carry(messages: Mapping[str, bytes]) -> Iterator[tuple[str, object]]:
            if first:  # the runtime has sent the request itself, with the task
                return self._by_name(first.pop(), "upload")
            asks = {
                self._addresses[name]: parcel(ANSWER, tickets=self.request["tickets"], ask=ask)
                for name, ask in messages.items()
            }
            return self._by_name(exchange(asks), "answer")

        try:
            result = drive(self._collector, carry)
        except DropoutError as error:
            if not (self._lenient and self._collector.needs_values):
                silent = [self._addresses[n] for n in error.pending if n not in self._reasons]
                for address, reply in explain(silent):
                    if isinstance(reply, Failure):
                        self._reasons[self.cohort[address]] = reply.reason
                raise DropoutError(self._explanation(error.pending), error.pending) from None
            result = self._collector.finish(partial=True)
            log.warning(
                "secagg: %s left before the second sum, so %s stay as they were for this round",
                quoted(error.pending),
                quoted(result.skipped),
            )
        metrics = metrics_of(self.request).unpack(result.aux or {}, len(result.nodes))
        return Outcome(result, metrics, self._summary(result))

    def _by_name(self, replies: Replies[Address], part: str) -> Iterator[tuple[str, object]]:
        self._replied.clear()
        for address, reply in replies:
            if (name := self.cohort.get(address)) is None:
                continue
            self._replied.add(name)
            try:
                yield name, field(opened(reply), part)
            except PeerError as error:
                self._reasons[name] = str(error)
                yield name, error

    def _summary(self, result: Result) -> str:
        missing = [name for name in self._addresses if name not in result.nodes]
        return (
            f"secagg: round {self._collector.round} ({self._collector.tag}) summed "
            f"{len(result.nodes)} sites: {quoted(result.nodes)}"
            + f", without {quoted(missing)}" * bool(missing)
            + f"; {result.upload_bytes:,} bytes from each; error bound {result.error_bound:.2g}"
        )

    def _explanation(self, pending: tuple[str, ...]) -> str:
        refused = "its reply was refused; the server's log says why"
        reasons = {
            name: self._reasons.get(name, refused if name in self._replied else SILENT)
            for name in pending
        }
        lines = [f"round {self._collector.round} has no result: too few sites completed it."]
        lines += [f"{name}: {reason}" for name, reason in reasons.items()]
        failed = list(reasons.values()).count(FAILED)
        if failed:
            lines.append(_WHERE_TO_LOOK)
        if failed == len(self.cohort):
            lines.append(_SET_UP)
        elif SILENT in reasons.values() and not self._lenient:
            lines.append(_THRESHOLD)
        return "\n".join(lines)
