"""The follow-up in which a sized round sums again the tensors that outgrew their range.

The first sum gives each tensor's scale, and so a range that will hold it. The aggregator sends
those ranges to the nodes that counted, and each sends the same changes again under fresh masks.

The keys derive from the digest of all that is asked: the request, the nodes, the tensors and the
ranges. So masks cancel only among nodes that got the same ranges. Otherwise a server could give
one node a finer range than the rest, and read its change from the sum. Every node that is asked
must answer, as there are no shares from which to rebuild a missing node's masks.
"""

import struct
from collections.abc import Collection, Mapping

from .._codec import wire
from .._codec.kinds import Kind
from .._schemes.registry import SCHEMES
from .layout_fields import check_range
from .request import MAX_REQUEST_BYTES, Request
from .session import Session
from .upload import UploadFormat

MAX_ASK_BYTES = MAX_REQUEST_BYTES + 2**23
_ENTRY = struct.Struct("<Id")  # a tensor's place among those with a size, and its range


class SecondSum:
    """What one ask says: the nodes in `counted` send each tensor of `ranges` in that range."""

    def __init__(
        self,
        session: Session,
        request: Request,
        counted: Collection[int],
        ranges: Mapping[str, float],
    ) -> None:
        self.request, self.counted, self.ranges = request, frozenset(counted), ranges
        places = {name: place for place, name in enumerate(request.layout.sized)}
        entries = (_ENTRY.pack(places[name], range_) for name, range_ in ranges.items())
        self._terms = wire.blob(wire.bitmap(counted)) + b"".join(entries)
        digest = wire.sha256(Kind.SECOND_SUM_ASK.prefix(), request.digest, self._terms)
        slack = SCHEMES[session.scheme].slack(len(counted))
        layout = request.layout.second_sum(ranges, len(counted), slack)
        self.format = UploadFormat(session, Kind.SECOND_SUM_REPLY, digest, layout)

    def ask(self, signed_request: bytes) -> bytes:
        """It repeats the request, of which a node's file keeps only the digest."""
        return wire.blob(signed_request) + self._terms

    @classmethod
    def parse(cls, ask: bytes, session: Session) -> "SecondSum":
        reader = wire.Reader(ask, Kind.SECOND_SUM_ASK)
        request = Request.parse(reader.blob(), session)
        counted = wire.positions(reader.blob(len(session.nodes)))
        if not counted or not set(counted) <= set(request.cohort):
            raise reader.damaged("it lists no node, or one that is not in the request's cohort")
        sized, ranges, previous_place = request.layout.sized, {}, -1
        while reader.remaining:
            place, range_ = _ENTRY.unpack(reader.take(_ENTRY.size))
            is_in_order = previous_place < place < len(sized)
            if not is_in_order or check_range(reader, range_) == 0:
                raise reader.damaged("it must list sized tensors in order, each with a range")
            ranges[sized[place]] = range_
            previous_place = place
        if not ranges:
            raise reader.damaged("it lists no tensor")
        return cls(session, request, counted, ranges)
