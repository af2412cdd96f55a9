"""The one loop that runs a round, whatever carries its messages."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeVar

from .._base.errors import DropoutError, PeerError

log = logging.getLogger("secagg")

R_co = TypeVar("R_co", covariant=True)
Exchange = Callable[[Mapping[str, bytes]], Iterable[tuple[str, Any]]]


class Collecting(Protocol[R_co]):
    """What `drive` needs of a collector, plain or secure."""

    def pending_messages(self) -> Mapping[str, bytes]:
        """What each node that has yet to reply in the open phase is to be sent."""

    def add(self, reply: Any, /) -> str: ...

    def follow_ups(self) -> Mapping[str, bytes]: ...

    def finish(self) -> R_co: ...


def drive(collector: Collecting[R_co], exchange: Exchange) -> R_co:
    """Run a round to its end, and return its result.

    Args:
        collector: from `Aggregator.open_round` or `Collector.load`, or a `TrainingCollector`. A
            `Handshake` runs in the same way.
        exchange: takes `{node: message}`, and yields `(node, reply)` for those that answered. It
            is called for the request, and then once for each follow-up. For a node that failed it
            may yield a `PeerError` in place of the reply, which gives the reason.

    A node whose reply is refused counts as silent.

    Raises:
        DropoutError: too few nodes replied. It gives their reasons. Calling `drive` again then
            asks only the silent nodes.
        PeerError: the replies do not add up to a valid sum.
    """
    failures: dict[str, str] = {}
    try:
        messages = collector.pending_messages() or collector.follow_ups()
        while messages:
            for node, reply in exchange(messages):
                try:
                    if isinstance(reply, PeerError):
                        raise reply
                    collector.add(reply)
                except PeerError as error:
                    failures[node] = str(error)
                    log.warning("secagg: no reply from %s counts: %s", node, error)
            messages = collector.follow_ups()
        return collector.finish()
    except DropoutError as error:
        reasons = "".join(f"\n{node}: {reason}" for node, reason in failures.items())
        raise DropoutError(f"{error}{reasons}", error.pending) from None
