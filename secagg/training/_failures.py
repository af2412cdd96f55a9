"""Why a round stops early, and how much of that the aggregator may be told."""

from .._base.errors import PeerError, RangeError, RuleError, UsageError

WITHHELD = "the details are in the node's log"


class PlanError(UsageError):
    """A plan or request that cannot run. The message holds nothing private, so it is sent."""


class RefusalError(PlanError):
    """The node's policy forbids the request."""


class OneRefusalError(RefusalError):
    """The node refuses this one request, and may well take the next."""


class AbortError(PlanError):
    """The node's operator stopped the task."""


def is_for_good(error: BaseException) -> bool:
    """Whether an error from before any row was read would meet every later request too."""
    if isinstance(error, OneRefusalError | AbortError):
        return False
    return isinstance(error, PlanError | RuleError)


def public_reason(error: BaseException) -> str:
    """Any other exception may quote the node's data or paths, so its text stays on the node."""
    if isinstance(error, PlanError | PeerError | RangeError):
        return str(error)
    return WITHHELD
