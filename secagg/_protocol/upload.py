"""The shape of a masked message: header, payload, sealed shares, and tags over all three."""

from .._base.errors import UsageError
from .._codec.kinds import Kind
from .._native import gmac
from .._schemes.registry import SCHEMES
from .._schemes.scheme import Scheme
from .._schemes.tagged import Tagged
from .._values.layout import Layout
from .._values.parts import parts_of, tag_runs
from . import shares
from .graph import Graph
from .header import HEADER_BYTES
from .request import Request
from .session import Session
from .sum_tags import has_sum_tags


class UploadFormat:
    """Of an upload or of the reply to a second sum. Its keys derive from `digest`."""

    def __init__(
        self, session: Session, kind: Kind, digest: bytes, layout: Layout, shares_size: int = 0
    ) -> None:
        self.kind, self.digest, self.layout = kind, digest, layout
        self.has_sum_tags = has_sum_tags(session)
        scheme = SCHEMES[session.scheme].make(layout.vector, digest, session.modulus or 0)
        if self.has_sum_tags:
            scheme = Tagged(scheme, layout.vector.size, tag_runs(parts_of(layout)))
        self.scheme: Scheme = scheme
        payload_end = HEADER_BYTES + self.scheme.payload_size
        tags_start = payload_end + shares_size
        self.size = tags_start + gmac.tags_size(tags_start)
        self.header = slice(0, HEADER_BYTES)
        self.payload = slice(HEADER_BYTES, payload_end)
        self.shares = slice(payload_end, tags_start)
        self.authenticated = slice(0, tags_start)
        self.tags = slice(tags_start, self.size)


def upload_format(session: Session, request: Request, graph: Graph) -> UploadFormat:
    if changes := request.layout.changes:
        if changes.slack != SCHEMES[session.scheme].slack(len(request.cohort)):
            raise UsageError("its steps do not leave the room that the session's scheme needs")
        if changes.noise and changes.honest != graph.honest_nodes:
            raise UsageError(
                f"it divides the noise among {changes.honest} nodes, but the session lets a node "
                f"count on {graph.honest_nodes}"
            )
    shares_size = graph.holder_count * shares.sealed_size(graph)
    return UploadFormat(session, Kind.UPLOAD, request.digest, request.layout, shares_size)
