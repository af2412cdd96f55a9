"""Every error that the package raises. No message holds a secret or a private value."""

from collections.abc import Iterable


class SecaggError(Exception):
    """The base of every error that secagg raises."""


class UsageError(SecaggError):
    """The caller's mistake: a bad argument, or a call that the current state forbids."""


class RangeError(UsageError):
    """A value or weight is NaN, infinite, or outside the range that the round can sum."""


class AnalysisError(UsageError):
    """An analysis has no result on these data. Its reason follows from the checked sums."""


class PeerError(SecaggError):
    """Another party's message is damaged, forged, stale or against the protocol."""


class RuleError(PeerError):
    """A site's terms, rules or budget forbid a request, and will forbid every request like it."""


class DropoutError(SecaggError):
    """Too few nodes have replied. Nothing has changed, so late replies can still be added."""

    def __init__(self, message: str, pending: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.pending = tuple(pending)


class StorageError(SecaggError):
    """A file is missing, in the way, damaged or cannot be written."""


def in_words(error: BaseException) -> str:
    return str(error) if isinstance(error, SecaggError) else f"{type(error).__name__}: {error}"
