"""The follow-up in which a sized round sums again the tensors that outgrew their range.

The first sum gives each tensor's scale, and so a range that will hold it. The aggregator sends
those ranges to the nodes that counted, and each sends the same changes again under fresh masks.

The keys derive from the digest of all that is asked: the request, the nodes, the tensors and the
ranges. So masks cancel only among nodes that got the same ranges. Otherwise a server could give
one node a finer range than the rest, and read its change from the sum. Every node that is asked
must answer, as there are no shares from which to rebuild a missing node's masks.

Under a handshake the ask also holds the first sum's head and its tag. A node then checks that the
nodes, the tensors and the ranges are those that follow from the sizes, and so from no choice.
"""

import struct
from collections.abc import Collection, Mapping

from .._codec import wire
from .._codec.kinds import Kind
from .._native.sum_tags import WIDE_TAG_BYTES
from .._schemes.registry import SCHEMES
from .._values.decoder import WordSums
from .._values.parts import HEAD_PART
from .layout_fields import check_range
from .refusals import refusal
from .request import MAX_REQUEST_BYTES, Request
from .session import Session
from .sum_tags import SumCheck, has_sum_tags
from .upload import UploadFormat

# Beside the request, an ask holds at most 76 bytes for each tensor: its size and its entry.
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
        tagged_head: bytes = b"",
    ) -> None:
        self.request, self.counted, self.ranges = request, frozenset(counted), ranges
        self._tagged_head = tagged_head  # the first sum's, then its tag; or empty
        places = {name: place for place, name in enumerate(request.layout.sized)}
        entries = (_ENTRY.pack(places[name], range_) for name, range_ in ranges.items())
        self._terms = wire.blob(wire.bitmap(counted)) + b"".join(entries)
        digest = wire.sha256(Kind.SECOND_SUM_ASK.prefix(), request.digest, self._terms)
        slack = SCHEMES[session.scheme].slack(len(counted))
        layout = request.layout.second_sum(ranges, len(counted), slack)
        self.format = UploadFormat(session, Kind.SECOND_SUM_REPLY, digest, layout)

    @classmethod
    def after(
        cls, session: Session, request: Request, counted: Collection[int], first: WordSums
    ) -> "SecondSum":
        head = first.head + first.tags[HEAD_PART] if first.tags else b""
        return cls(session, request, counted, first.to_sum_again, head)

    def ask(self, signed_request: bytes) -> bytes:
        """It repeats the request, of which a node's file keeps only the digest."""
        return wire.blob(signed_request) + self._tagged_head + self._terms

    def check_follows_from_sizes(self, group_key: bytes) -> None:
        head, tag = self._tagged_head[:-WIDE_TAG_BYTES], self._tagged_head[-WIDE_TAG_BYTES:]
        layout = self.request.layout
        SumCheck(group_key, self.request.digest, layout, self.counted).head(head, tag)
        if WordSums(layout, head, words=lambda name: b"").to_sum_again != self.ranges:
            raise refusal("the second sum's tensors and ranges do not follow from the sizes")

    @classmethod
    def parse(cls, ask: bytes, session: Session) -> "SecondSum":
        reader = wire.Reader(ask, Kind.SECOND_SUM_ASK)
        request = Request.parse(reader.blob(), session)
        tagged_head = b""
        if has_sum_tags(session):
            tagged_head = reader.raw(request.layout.vector.head_size + WIDE_TAG_BYTES)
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
        return cls(session, request, counted, ranges, tagged_head)
