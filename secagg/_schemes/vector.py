"""The plain vector of a message, as a scheme sees it: runs of words, and a way to write them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from .._native.vectors import Mask, Run, size_of

# Every plain vector and every payload starts with two check words and the weight.
HEAD = Run(word_bytes=16, count=3)
CHECK_WORDS = Run(word_bytes=16, count=2)
WINDOW_BYTES = 2**23  # the most that a stream holds of a payload, but for its head
NARROW_ALIGNMENT = 4


@dataclass(frozen=True)
class Vector:
    """Three parts, end to end.

    Attributes:
        head: `HEAD`, then the tensors' sizes, if any. It lies under LOM masks in every scheme.
        exact: runs of 16, 8 and 4 bytes a word, the widest first. Their sums never wrap.
        narrow: one run for each tensor, all of one width, each padded to `NARROW_ALIGNMENT`
            bytes. Their sums may wrap or be random, and may be off by the scheme's `slack`.
    """

    head: tuple[Run, ...] = (HEAD,)
    exact: tuple[Run, ...] = ()
    narrow: tuple[Run, ...] = ()

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        """All three parts, with the narrow one as a single run."""
        if not self.narrow:
            return (*self.head, *self.exact)
        narrow = Run(self.narrow[0].word_bytes, sum(run.count for run in self.narrow))
        return (*self.head, *self.exact, narrow)

    @cached_property
    def head_size(self) -> int:
        return size_of(self.head)

    @cached_property
    def narrow_start(self) -> int:
        return self.head_size + size_of(self.exact)

    @cached_property
    def size(self) -> int:
        return size_of(self.runs)


class Words(Protocol):
    """One node's plain vector, made on demand."""

    @property
    def random(self) -> Sequence[bool]:
        """Secret: for each narrow run, whether its words are random."""

    def write(
        self, out: memoryview, start: int, masks: Sequence[Mask] = (), *, accumulate: bool = False
    ) -> None:
        """Write the vector's bytes from `start` on, plus the same bytes of the masks' streams.

        With `accumulate`, add them to what is there. Both ends must lie between words. Each
        call draws fresh randomness. A value that does not fit raises `RangeError`.
        """

    def sum_tags(self) -> bytes:
        """Under a handshake, once every word has been written: the plain words that follow them."""


def windows(start: int, stop: int) -> list[slice]:
    """Cut a stretch whose words get no wider, so that every cut lies between two words."""
    return [slice(at, min(at + WINDOW_BYTES, stop)) for at in range(start, stop, WINDOW_BYTES)]


def runs_within(runs: Iterable[Run], start: int, size: int) -> list[Run]:
    """The runs that `size` bytes from `start` on hold."""
    inside = []
    for run in runs:
        # `start` counts from the beginning of this run, so it is negative for later runs.
        overlap = min(start + size, run.size) - max(start, 0)
        if overlap > 0:
            inside.append(Run(run.word_bytes, overlap // run.word_bytes))
        start -= run.size
    return inside
