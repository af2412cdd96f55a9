"""The phases of a round. `tally.RULES` says how a round goes through them."""

from enum import IntEnum

from .._codec.kinds import Kind


class Phase(IntEnum):
    """The values are those of a collector's file, and not the order."""

    UPLOADS = 0
    SIGNATURES = 1
    SHARES = 2
    CLOSED = 3
    SECOND_SUM = 4


PHASE_OF_REPLY = {
    Kind.UPLOAD: Phase.UPLOADS,
    Kind.SIGNATURE_REPLY: Phase.SIGNATURES,
    Kind.SHARES_REPLY: Phase.SHARES,
    Kind.SECOND_SUM_REPLY: Phase.SECOND_SUM,
}
