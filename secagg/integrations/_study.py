"""Carrying a study's messages, for any runtime. The adapters look only for the run's end."""

from collections.abc import Iterator, Mapping

from .._base.errors import PeerError
from .._codec.parcel import Parcel, field, parcel
from .._parties.attendance import Address
from .._parties.open_round import Replies
from .._parties.steps import END_SECONDS, NoReply, opened
from ..federation._messages import is_end

_STUDY = b"study"


def study_parcel(message: bytes) -> Parcel:
    return parcel(_STUDY, version=2, message=message)


def wait_for(messages: Mapping[Address, bytes], timeout: float) -> float:
    """The wait for one exchange. A silent site must not hold up a run that is over."""
    try:
        ends_run = any(map(is_end, messages.values()))
    except PeerError:  # A caller may send bytes of its own.
        return timeout
    return min(timeout, END_SECONDS) if ends_run else timeout


def for_study(replies: Replies[Address]) -> Iterator[tuple[Address, bytes | str]]:
    """Yield each reply as `RemoteSites` takes it: the message, or why there is none."""
    for address, reply in replies:
        if isinstance(reply, NoReply):
            yield address, reply.to_text()
            continue
        try:
            yield address, field(opened(reply), "message")
        except PeerError as error:
            yield address, str(error)
