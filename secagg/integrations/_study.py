"""Carrying a study's messages, for any runtime."""

from collections.abc import Iterator

from .._base.errors import PeerError
from .._codec.parcel import Parcel, field, parcel
from .._parties.attendance import Address
from .._parties.open_round import Replies
from .._parties.steps import NoReply, opened

_STUDY = b"study"


def study_parcel(message: bytes) -> Parcel:
    return parcel(_STUDY, version=2, message=message)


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
