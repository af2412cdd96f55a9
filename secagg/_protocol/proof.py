"""The proof in a round's patch: all that a node needs, beyond the patch's words, to check them.

It holds the signed request, the nodes that counted, and for each sum its head and its tags. A part
is checked whole, so it also holds the words of those tensors that the patch does not list, such as
aux vars. Which parts are there follows from the checked sizes, and is not the aggregator's choice.
It can only leave out the whole second sum, or all aux vars.
"""

from collections.abc import Collection, Iterator, Sequence

from .._base.limits import MAX_NODES
from .._codec import wire
from .._codec.kinds import Kind
from .._native.base import Buffer
from .._native.sum_tags import WIDE_TAG_BYTES
from .._values.decoder import WordSums
from .._values.encoding import run_of
from .._values.layout import Layout
from .._values.parts import HEAD_PART, Part, parts_of
from .._values.patch import Patch
from .._values.tree import AUX_PREFIX
from .request import MAX_REQUEST_BYTES, Request
from .second_sum import SecondSum
from .session import Session
from .sum_tags import SumCheck


def proof_of(
    signed_request: bytes,
    counted: Collection[int],
    sums: Sequence[WordSums],
    listed: Collection[str],
    *,
    has_aux: bool,
) -> Iterator[Buffer]:
    """`listed` are the tensors whose words the patch holds itself."""
    has_aux = has_aux and _names_aux(sums[0].layout)
    yield wire.blob(signed_request) + wire.blob(wire.bitmap(counted))
    yield wire.uint(len(sums) > 1, 1) + wire.uint(has_aux, 1)
    for each in sums:
        yield each.head + each.tags[HEAD_PART]
        for part in _parts_in_proof(each, has_aux):
            yield each.tags[part.number]
            yield from (each.words(name) for name in part.tensors if name not in listed)


class Proof:
    """A patch's proof. Only `request` can be believed until `check` has returned."""

    def __init__(self, patch: Patch, session: Session) -> None:
        self._patch, self._session = patch, session
        reader = self._reader = wire.Reader(patch.proof(), Kind.PATCH)
        self.request, self.counted = _read_claim(reader, session)
        self._has_second_sum = bool(reader.uint(1, 1, "a flag"))
        self.has_aux = bool(reader.uint(1, 1, "a flag"))
        if self.has_aux and not _names_aux(self.request.layout):
            raise reader.damaged("it claims aux vars, and its request has none")

    def check(self, group_key: bytes) -> tuple[list[WordSums], SecondSum | None]:
        """Return the first sum and, if the patch has one, the second and what it asked for."""
        sums, second = [self._checked(group_key, self.request.digest, self.request.layout)], None
        if self._has_second_sum:
            if not sums[0].to_sum_again:
                raise self._reader.damaged("it holds a second sum, where the sizes call for none")
            second = SecondSum(self._session, self.request, self.counted, sums[0].to_sum_again)
            sums.append(self._checked(group_key, second.format.digest, second.format.layout))
        self._reader.end()
        return sums, second

    def _checked(self, group_key: bytes, digest: bytes, layout: Layout) -> WordSums:
        reader, check = self._reader, SumCheck(group_key, digest, layout, self.counted)
        head = reader.raw(layout.vector.head_size)
        check.head(head, reader.take(WIDE_TAG_BYTES))
        # A tensor gets in here only with its part, so words that were not checked cannot be read.
        checked: dict[str, Buffer] = {n: b"" for n in layout.offsets if not layout.run(n).count}
        sums = WordSums(layout, head, checked.__getitem__)
        for part in _parts_in_proof(sums, self.has_aux):
            tag = reader.take(part.tag_bytes)
            for name in part.tensors:
                if name in self._patch.listed:
                    checked[name] = self._patch.words(name)
                else:
                    checked[name] = reader.take(run_of(layout.encodings[name]).size)
            check.tensors(part, checked.__getitem__, tag)
        return sums


def claim_of(patch: Patch) -> tuple[Request, tuple[int, ...]]:
    """The request and the counted nodes that a proof names, unchecked: for inspection only."""
    return _read_claim(wire.Reader(patch.proof(), Kind.PATCH), None)


def _read_claim(reader: wire.Reader, session: Session | None) -> tuple[Request, tuple[int, ...]]:
    request = Request.parse(reader.blob(MAX_REQUEST_BYTES), session)
    bitmap = reader.blob(MAX_NODES // 8)
    counted = wire.positions(bitmap)
    if wire.bitmap(counted) != bitmap:
        raise reader.damaged("its list of nodes has spare bytes")
    return request, counted


def _names_aux(layout: Layout) -> bool:
    return any(name.startswith(AUX_PREFIX) for name in layout.encodings)


def _parts_in_proof(sums: WordSums, has_aux: bool) -> Iterator[Part]:
    """All after the head, but for narrow tensors whose words in this sum are never read."""
    for part in parts_of(sums.layout):
        if part.number == HEAD_PART or (part.is_aux and not has_aux):
            continue
        name = part.tensors[0]
        is_unread = name in sums.to_sum_again or sums.scales.get(name) == 0
        if not (part.is_narrow and is_unread):
            yield part
