"""What the server and a site say to each other, in parcels inside a runtime's messages.

| step    | the server sends                          | the site replies         |
| ------- | ----------------------------------------- | ------------------------ |
| hello   | (simulation)                              | identity, ticket, newest |
| protect | session, request, tickets, metrics (base) | upload                   |
| answer  | tickets, ask                              | answer                   |

Only `protect` has a version 2. It adds `base` and `metric_length`, and binds the task's group.
A site's `newest` is the last version that it reads, and is missing if that is 1.
"""

import logging

from .._codec.parcel import Parcel, field, to_json

log = logging.getLogger("secagg.integrations")

KEY = "secagg"  # where a parcel sits in a runtime's message
HELLO, PROTECT, ANSWER = b"hello", b"protect", b"answer"
NEWEST = 2


def version_of(sent: Parcel) -> int:
    return int(field(sent, "version"))


def bound_model(sent: Parcel, task: object, group: str = "") -> dict[str, object]:
    """Return the `model=` of a round. Masks cancel only among sites that saw the same one.

    `task` and `group` are all that the training code is shown. Otherwise a server could single
    out one site, by giving the others a learning rate of zero.
    """
    bound = {"task": task, "tickets": field(sent, "tickets"), "metrics": field(sent, "metrics")}
    return bound if version_of(sent) == 1 else {**bound, "group": to_json(group)}
