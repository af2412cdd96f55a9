"""What the server and a site say to each other, in parcels.

| step      | the server sends                         | the site replies                       |
| --------- | ---------------------------------------- | -------------------------------------- |
| hello     | (ticket) (simulation)                    | identity, ticket, newest, max_key_days |
| handshake | session, tickets, ask                    | answer                                 |
| protect   | session, request, tickets, metrics, more | upload                                 |
| answer    | tickets, ask                             | answer                                 |
| end       | tickets                                  | nothing, once it has erased its keys   |

`handshake` and `end` have version 3, and are sent only under terms with a handshake.

Only `protect` has several versions. Version 2 adds `base` and `metric_length`, and binds the task's
group. Version 3 binds the order of keys, and ends each metrics tensor with a zero word. It names
the `model` by its digest, and may hold a `patch` in place of it. A site's `newest` is the last
version that it reads, and is missing if that is 1.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from .._base.errors import PeerError
from .._codec.parcel import Parcel, checked, field, parcel, to_json

# Operators' logging set-ups know these messages by this name.
log = logging.getLogger("secagg.integrations")

KEY = "secagg"  # where a parcel sits in a runtime's message
HELLO, PROTECT, ANSWER = b"hello", b"protect", b"answer"
HANDSHAKE, END = b"handshake", b"end"
NEWEST = 3
END_SECONDS = 60  # the longest wait for the replies to `end`, where secagg sets the timeouts

LACKS_MODEL = "the site lacks the model that this message builds on; send it the whole model"
_FOR_GOOD = " (this refusal is for good)"
_LONGEST_REASON = 2000


class LacksModelError(PeerError):
    """No failure: the site has read no row and spent nothing, and takes the same request again."""

    def __init__(self) -> None:
        super().__init__(LACKS_MODEL)


class NoReply(NamedTuple):
    """In place of a site's reply: it was silent, it refused, or it failed.

    A refusal `for_good` would meet every later request too. Any other holds for one request.
    """

    reason: str
    for_good: bool = False

    def to_text(self) -> str:
        """For a runtime whose errors carry nothing but text."""
        return self.reason + _FOR_GOOD if self.for_good else self.reason

    @classmethod
    def from_text(cls, text: str) -> "NoReply":
        return cls(printable(text.removesuffix(_FOR_GOOD)), text.endswith(_FOR_GOOD))


SILENT = NoReply("no reply in time")
UNREADABLE = NoReply("its reply was refused; the server's log says why")
GONE = NoReply("the runtime reports that it is no longer connected")


@dataclass(frozen=True, kw_only=True, eq=False)
class Shown:
    """All that the training code gets to see, in the forms that a round's digest takes.

    Masks cancel only among sites that were shown the same. Otherwise a server could single out one
    site, by giving the others a learning rate of zero.

    Attributes:
        in_order: everything but the values of the model, with keys in the order in
            which the code sees them. Version 3 binds this, and the model.
        unordered: what versions 1 and 2 bind, the model included. It ignores the order of keys.
        group: Flower's `group_id`, which version 1 does not bind.
    """

    in_order: object
    unordered: object = None
    group: str = ""


def version_of(sent: Parcel) -> int:
    return int(field(sent, "version"))


def bound_model(sent: Parcel, shown: Shown, model_digest: bytes) -> dict[str, object]:
    """Return the `model=` of the round that a `protect` parcel asks for."""
    version = version_of(sent)
    bound: dict[str, object] = {name: field(sent, name) for name in ("tickets", "metrics")}
    bound["task"] = shown.in_order if version >= 3 else shown.unordered
    if version >= 2:
        bound["group"] = to_json(shown.group)
    if version >= 3:
        bound["model"] = model_digest
    return bound


def end_parcel(tickets: bytes) -> Parcel:
    return parcel(END, version=3, tickets=tickets)


def opened(reply: object) -> Parcel:
    """Return a site's parcel, or raise `PeerError` with the reason why there is none."""
    if isinstance(reply, NoReply):
        raise PeerError(reply.reason)
    return checked(reply)


def printable(reason: str) -> str:
    """Another party's words, cut short, and with nothing that could steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in reason[:_LONGEST_REASON])
