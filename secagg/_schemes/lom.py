"""Low-overhead masking (LOM): the payload is the plain vector under its masks.

A mask is the AES-256 stream of a seed that two nodes share. One of them adds it to its words and
the other subtracts it, modulo the size of a word, so it cancels in the sum. An upload looks uniform
to anyone who lacks one of its seeds. Seeds derive from the request, and a node sends one upload
for each request, so no mask ever covers two vectors.
"""

from collections.abc import Iterator, Sequence

from .._native import vectors
from .._native.base import Buffer, allocate, wipe
from .._native.vectors import Mask, Run
from .scheme import Opened, Progress
from .vector import Vector, Words, runs_within, windows


class Lom:
    """A `Scheme`, where its methods are described."""

    masks_with_aggregator = False
    checks_range_first = False
    exact_words_wrap = True

    def __init__(self, vector: Vector) -> None:
        self._runs = vector.runs
        self.payload_size = vector.size
        self.windows = [slice(0, vector.head_size), *windows(vector.head_size, vector.size)]

    def precompute(self, payload: memoryview, masks: Sequence[Mask], progress: Progress) -> None:
        vectors.apply_masks(payload, None, self._runs, masks)
        progress(1, 1)

    def protect(
        self,
        payload: memoryview,
        words: Words,
        masks: Sequence[Mask],
        progress: Progress,
        *,
        precomputed: bool,
    ) -> None:
        words.write(payload, 0, masks, accumulate=precomputed)
        progress(1, 1)

    def stream(
        self, words: Words, masks: Sequence[Mask], progress: Progress
    ) -> Iterator[memoryview]:
        buffer = allocate(max(window.stop - window.start for window in self.windows))[1]
        try:
            for done, window in enumerate(self.windows, start=1):
                part = buffer[: window.stop - window.start]
                words.write(part, window.start, masks)
                yield part
                progress(done, len(self.windows))
        finally:
            wipe(buffer)

    def start_total(self, total: memoryview) -> None:
        """Zeros are the empty sum already."""

    def add(self, total: memoryview, part: Buffer, start: int = 0) -> None:
        size = len(part)
        vectors.add(total[start : start + size], part, runs_within(self._runs, start, size))

    def open(self, total: memoryview, masks: Sequence[Mask], progress: Progress) -> Opened:
        progress(1, 1)
        return lambda start, size: unmasked(total, self._runs, masks, start, size)


def unmasked(
    total: memoryview, runs: Sequence[Run], masks: Sequence[Mask], start: int, size: int
) -> memoryview:
    """`size` bytes of `total` from `start` on, plus the masks. Without masks nothing is copied."""
    masked = total[start : start + size]
    if not masks or not size:
        return masked
    plain = allocate(size)[1]
    vectors.apply_masks(plain, masked, runs_within(runs, start, size), masks, offset=start)
    return plain
