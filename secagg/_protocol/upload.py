"""The shape of a round's uploads: header, payload, sealed shares, and tags over all three."""

from .._native import gmac
from .._schemes.jl.scheme import JoyeLibert
from .._schemes.lom import Lom
from .._schemes.scheme import Scheme
from . import shares as _shares
from .graph import Graph
from .header import HEADER_BYTES
from .request import Request
from .session import Session


class UploadFormat:
    def __init__(self, session: Session, request: Request) -> None:
        self.graph = Graph(session, request.cohort)
        self.scheme: Scheme = Lom(request.layout.runs)
        if session.modulus is not None:
            self.scheme = JoyeLibert(session.modulus, request.digest, request.layout.runs)
        payload_end = HEADER_BYTES + self.scheme.payload_size
        tags_start = payload_end + self.graph.holder_count * _shares.sealed_size(self.graph)
        self.size = tags_start + gmac.tags_size(tags_start)
        self.header = slice(0, HEADER_BYTES)
        self.payload = slice(HEADER_BYTES, payload_end)
        self.shares = slice(payload_end, tags_start)
        self.authenticated = slice(0, tags_start)
        self.tags = slice(tags_start, self.size)
