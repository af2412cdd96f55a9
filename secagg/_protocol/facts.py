"""What both sides can read about a round."""

from collections.abc import Mapping
from types import MappingProxyType

from .._base.unpicklable import Uncopyable
from .._values.encoding import TensorEncoding
from .._values.noise import Noise
from .graph import Graph
from .request import Request
from .session import Session, roster_of
from .upload import upload_format


class RoundFacts(Uncopyable):
    _instead = (
        "in another process, use Collector.save and load, or Node.open and join the request again"
    )

    def __init__(self, session: Session, request: Request, graph: Graph) -> None:
        self._session, self._request, self._graph = session, request, graph
        self._format = upload_format(session, request, self._graph)

    @property
    def round(self) -> int:
        """The round's number."""
        return self._request.round

    @property
    def tag(self) -> str:
        """What tells this aggregation from others of its round."""
        return self._request.tag

    @property
    def digest(self) -> bytes:
        """What names the request. A `Result` of it has the same."""
        return self._request.digest

    @property
    def cohort(self) -> tuple[str, ...]:
        """The names of the nodes that were asked, in roster order."""
        return roster_of(self._session).names(self._request.cohort)

    @property
    def encoding(self) -> Mapping[str, TensorEncoding]:
        """Each tensor's shape, dtype and words, by name. Aux vars' names start with "aux/"."""
        return MappingProxyType(self._request.layout.encodings)

    @property
    def max_weight(self) -> int | None:
        """The greatest weight that a node may have, if the round declares one."""
        return self._request.layout.max_weight

    @property
    def bits(self) -> int | None:
        """The width of a sized round's words."""
        return self._request.layout.bits

    @property
    def noise(self) -> Noise | None:
        """The noise that the nodes add inside the sum, if any."""
        return self._request.layout.noise

    @property
    def has_base(self) -> bool:
        """Whether the nodes send their change from a base."""
        return bool(self._request.base_digest)

    @property
    def upload_size(self) -> int:
        """The exact size in bytes of every upload of this round, without its follow-ups."""
        return self._format.size

    def __repr__(self) -> str:
        nodes = len(self._request.cohort)
        return f"{type(self).__name__}(round={self.round}, tag={self.tag!r}, nodes={nodes})"
