"""The parts of a vector, each of which gets one sum tag under a handshake.

A part is checked whole or not at all. So whatever may be unreadable in an honest round has a part
of its own: a narrow tensor, whose sum may wrap, and the aux vars, which a site may spoil.
"""

from typing import NamedTuple

from .._codec import wire
from .._native.base import Buffer
from .._native.sum_tags import NARROW_TAG_BYTES, WIDE_TAG_BYTES
from .._native.vectors import Run
from .layout import Layout
from .tree import AUX_PREFIX

HEAD_PART = 0
PRIMES = {NARROW_TAG_BYTES: 2**61 - 1, WIDE_TAG_BYTES: 2**521 - 1}  # by the size of a tag
# It follows the sum tags. A node that spoils its aux vars makes it random, and else it is zero. So
# the aggregator knows to leave them out of the patch, and any that are in it must pass the check.
SPOIL_WORD = Run(word_bytes=16, count=1)


class Part(NamedTuple):
    number: int
    tensors: tuple[str, ...]  # in the vector's order. The head's part has none.
    is_aux: bool = False
    is_narrow: bool = False

    @property
    def tag_bytes(self) -> int:
        return NARROW_TAG_BYTES if self.is_narrow else WIDE_TAG_BYTES


def parts_of(layout: Layout) -> list[Part]:
    """The head with the sizes, the values in exact words, such aux vars, and each narrow tensor."""
    with_words = [name for name in layout.offsets if layout.run(name).count]
    exact = [name for name in with_words if not layout.is_narrow(name)]
    parts = [Part(HEAD_PART, ())]
    for is_aux in (False, True):
        if names := tuple(name for name in exact if _is_aux(name) == is_aux):
            parts.append(Part(len(parts), names, is_aux))
    for name in filter(layout.is_narrow, with_words):
        parts.append(Part(len(parts), (name,), _is_aux(name), is_narrow=True))
    return parts


def tag_runs(parts: list[Part]) -> tuple[Run, ...]:
    """The words that follow the vector: each part's sum tag, and the spoil word."""
    narrow = sum(part.is_narrow for part in parts)
    return Run(WIDE_TAG_BYTES, len(parts) - narrow), Run(NARROW_TAG_BYTES, narrow), SPOIL_WORD


def reduced(tag: Buffer) -> bytes:
    """A sum of tags modulo its prime. Nodes take no other form, so a sum has just one valid tag."""
    return wire.uint(int.from_bytes(tag, "little") % PRIMES[len(tag)], len(tag))


def _is_aux(name: str) -> bool:
    return name.startswith(AUX_PREFIX)
