"""Requests that the server has given up, so that a late site spends nothing on them.

Only a runtime can tell, and the layers between it and `Responder.admit` carry nothing but bytes. So
the runtime leaves its test here, for the time in which it handles one message.

The test is made once, after the look into the outbox and before any row is read. A later one would
make the debit depend on how long training took, and so on the rows.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .._base.errors import PeerError

_is_abandoned: ContextVar[Callable[[], bool] | None] = ContextVar("is_abandoned", default=None)


@contextmanager
def unless_abandoned(is_abandoned: Callable[[], bool]) -> Iterator[None]:
    """Inside, a new request is refused if `is_abandoned` says so."""
    token = _is_abandoned.set(is_abandoned)
    try:
        yield
    finally:
        _is_abandoned.reset(token)


def check_not_abandoned() -> None:
    is_abandoned = _is_abandoned.get()
    if is_abandoned is not None and is_abandoned():
        raise PeerError("the request came after the server had stopped waiting, so it was not run")
