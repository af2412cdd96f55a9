"""The server's side of one round in parcels, from its request to its result."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic

from .._aggregator.collector import Collector
from .._aggregator.driver import drive
from .._base.checks import quoted
from .._base.errors import DropoutError, PeerError
from .._codec.parcel import Parcel, field, parcel
from .._node.disclosure import FAILED
from .._values.base import Snapshot
from .._values.result import Result, measure_change_from
from .attendance import Address
from .metrics import Means, metrics_of
from .model_feed import ModelFeed
from .steps import ANSWER, LACKS_MODEL, SILENT, UNREADABLE, NoReply, log, opened

Replies = Iterable[tuple[Address, object]]  # each a parcel or a NoReply
ParcelExchange = Callable[[Mapping[Address, Parcel]], Replies[Address]]
Resend = Callable[[list[Address]], Replies[Address]]  # sends the task again, with the whole model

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
    are_metrics_spoiled: bool
    summary: str  # one line for the server's log


class OpenRound(Generic[Address]):
    """Send `request` with the task to each address of `cohort`, and pass on their replies.

    Where `patch_for` gives bytes, send them as the parcel's `patch`, and leave the model out.

    Attributes:
        failures: each site that was silent, has refused or has failed, by name.
    """

    def __init__(
        self,
        request: Parcel,
        cohort: dict[Address, str],
        collector: Collector,
        *,
        survives_dropouts: bool,
        trained_from: Snapshot | None,
        has_sum_tags: bool,
        feed: ModelFeed | None,
    ) -> None:
        self.request, self.cohort, self.tag = request, cohort, collector.tag
        self.trains, self._trained_from = trained_from is not None, trained_from
        self.failures: dict[str, NoReply] = {}
        self._collector, self._survives_dropouts = collector, survives_dropouts
        self._addresses = {name: address for address, name in cohort.items()}
        self._feed, self._has_sum_tags = feed, has_sum_tags

    @property
    def takes_patches(self) -> bool:
        """Whether all its sites read them."""
        return self._feed is not None

    def patch_for(self, address: Address) -> bytes | None:
        """What stands in for the model at that site, or None if it needs the whole."""
        return None if self._feed is None else self._feed.patch_for(self.cohort[address])

    def whole_model(self) -> bytes:
        """A patch for any site, for a carrier that cannot send the model in its own way."""
        assert self._feed is not None
        return self._feed.whole()

    def finish(
        self,
        uploads: Replies[Address],
        exchange: ParcelExchange[Address],
        resend: Resend[Address],
    ) -> Outcome:
        """Add the uploads up, and run the follow-ups."""
        has_uploads = False

        def carry(messages: Mapping[str, bytes]) -> Iterator[tuple[str, object]]:
            nonlocal has_uploads
            if not has_uploads:  # The caller has sent the request itself, with the task.
                has_uploads = True
                return self._by_name(messages, self._uploads(uploads, resend), "upload")
            asks = {
                self._addresses[name]: parcel(ANSWER, tickets=self.request["tickets"], ask=ask)
                for name, ask in messages.items()
            }
            return self._by_name(messages, exchange(asks), "answer")

        try:
            result = drive(self._collector, carry)
        except DropoutError as error:
            if not (self._survives_dropouts and self._collector.needs_values):
                raise DropoutError(self._explanation(error.pending), error.pending) from None
            result = self._collector.finish(partial=True)
            log.warning(
                "secagg: %s left before the second sum, so %s stay as they were for this round",
                quoted(error.pending),
                quoted(result.skipped),
            )
        if self._trained_from is not None and not self._collector.has_base:
            measure_change_from(result, self._trained_from)
        if self._feed is not None:
            self._feed.learn(result)
            if self.trains and self._has_sum_tags:
                self._feed.learn_checkable(self._collector)
        metrics = metrics_of(self.request).unpack(result.aux or {}, len(result.nodes))
        return Outcome(result, metrics or {}, metrics is None, self._summary(result))

    def _uploads(self, replies: Replies[Address], resend: Resend[Address]) -> Replies[Address]:
        """Yield the replies to the request. A site that lacks its model gets one more try."""
        lacking = []
        for address, reply in replies:
            if reply == NoReply(LACKS_MODEL) and address in self.cohort:
                lacking.append(address)
            else:
                yield self._noted(address, reply)
        if lacking := list(dict.fromkeys(lacking)):
            log.info("secagg: %s get the whole model", quoted(self.cohort[a] for a in lacking))
            yield from (self._noted(address, reply) for address, reply in resend(lacking))

    def _noted(self, address: Address, reply: object) -> tuple[Address, object]:
        if self._feed is not None and address in self.cohort and isinstance(reply, Mapping):
            self._feed.delivered(self.cohort[address])
        return address, reply

    def _by_name(
        self, asked: Iterable[str], replies: Replies[Address], part: str
    ) -> Iterator[tuple[str, object]]:
        """Yield that part of each reply, for `drive`. Then note the sites that did not count."""
        reasons = dict.fromkeys(asked, SILENT)
        for address, reply in replies:
            name = self.cohort.get(address)
            if name is None or name not in reasons:
                continue
            content: bytes | PeerError
            try:
                content, reasons[name] = field(opened(reply), part), UNREADABLE
            except PeerError as error:
                content = error
                reasons[name] = reply if isinstance(reply, NoReply) else NoReply(str(error))
            yield name, content
        pending = set(self._collector.pending)
        self.failures |= {name: reason for name, reason in reasons.items() if name in pending}

    def _summary(self, result: Result) -> str:
        missing = [name for name in self._addresses if name not in result.nodes]
        without = f", without {quoted(missing)}" if missing else ""
        return (
            f"secagg: round {self._collector.round} ({self.tag}) summed {len(result.nodes)} sites: "
            f"{quoted(result.nodes)}{without}; {result.upload_bytes:,} bytes from each; "
            f"error bound {result.error_bound:.2g}"
        )

    def _explanation(self, pending: tuple[str, ...]) -> str:
        replies = dict.fromkeys(pending, SILENT) | self.failures
        lines = [f"round {self._collector.round} has no result: too few sites completed it."]
        lines += [f"{name}: {reply.reason}" for name, reply in replies.items()]
        failed = [name for name, reply in replies.items() if reply.reason == FAILED]
        if failed:
            lines.append(_WHERE_TO_LOOK)
        if len(failed) == len(self.cohort):
            lines.append(_SET_UP)
        elif not self._survives_dropouts and len(replies) < len(self.cohort):
            lines.append(_THRESHOLD)
        return "\n".join(lines)
