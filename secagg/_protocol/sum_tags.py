"""Sum tags, by which a node checks that a sum is what the counted nodes sent.

From the group key, which the aggregator lacks, every node derives the same linear hash `h` for a
message, and a pad for each position and part. Its tag of a part is `h(its words) + its pad`, and
travels masked. So the tags add up to `h(the sum) + the pads of the nodes that counted`.

The pads hide `h` from the aggregator, as each serves once: the key derives from the message's
digest, and a node sends one message for a digest. To change a word, or the list of nodes, it would
have to guess how the tag changes. A node that sides with it could give it the group key, so this
holds against an aggregator that acts alone. The masks never depend on the group key.
"""

from collections.abc import Callable, Collection, Iterable

from .._base.errors import PeerError
from .._native.base import Buffer
from .._native.sum_tags import Span, TagHash
from .._native.vectors import Run
from .._schemes.registry import SCHEMES
from .._values.encoding import run_of
from .._values.layout import Layout
from .._values.parts import HEAD_PART, Part, parts_of, reduced
from .agreement import Agreement
from .keys import derive


def has_sum_tags(session: Agreement) -> bool:
    return session.handshake and SCHEMES[session.scheme].sums_exactly


def tag_hash(group_key: bytes, digest: bytes, layout: Layout) -> TagHash:
    """`digest` is that of a request, or of a second sum."""
    key = derive(group_key, digest, b"secagg sum tag")
    return TagHash(key, [part.tag_bytes for part in parts_of(layout)])


class SumCheck:
    """Checks the parts of one message's sum over the nodes in `counted`. Check each part once."""

    def __init__(
        self, group_key: bytes, digest: bytes, layout: Layout, counted: Collection[int]
    ) -> None:
        self._hash = tag_hash(group_key, digest, layout)
        self._layout, self._counted = layout, sorted(counted)

    def head(self, head: Buffer, tag: Buffer) -> None:
        """This also proves which nodes counted, as only their pads are in the tag."""
        rest, pieces = memoryview(head), []
        for run in self._layout.vector.head:
            pieces.append((rest[: run.size], run))
            rest = rest[run.size :]
        self._check(HEAD_PART, pieces, tag, "its nodes, its total weight or its sizes")

    def tensors(self, part: Part, words: Callable[[str], Buffer], tag: Buffer) -> None:
        pieces = [(words(name), run_of(self._layout.encodings[name])) for name in part.tensors]
        others = " or another tensor" if len(pieces) > 1 else ""
        self._check(part.number, pieces, tag, f"the values of {part.tensors[0]!r}{others}")

    def _check(
        self, part: int, pieces: Iterable[tuple[Buffer, Run]], tag: Buffer, what: str
    ) -> None:
        first = 0
        for words, run in pieces:
            if len(words) != run.size:
                raise altered(what)
            self._hash.add(Span(part, first), words, run)
            first += run.count
        if tag != reduced(tag) or not self._hash.matches(part, tag, self._counted):
            raise altered(what)


def altered(what: str) -> PeerError:
    return PeerError(
        f"this is not the sum that the nodes sent: {what} fail the check. Do not use it. The "
        "aggregator has altered it, or a node has broken the protocol"
    )
