"""Any scheme's payload, followed by its sum tags under LOM masks.

The tags come last, since a node knows them only once it has written every word. They take the part
of each mask's stream that lies beyond the payload, which no scheme has used.
"""

from collections.abc import Iterator, Sequence

from .._native import vectors
from .._native.base import Buffer
from .._native.vectors import Mask, Run
from .scheme import Opened, Progress, Scheme
from .vector import Words


class Tagged:
    """A `Scheme`. In the opened sum, the tags follow the vector, from byte `vector_size` on."""

    def __init__(self, scheme: Scheme, vector_size: int, tag_runs: Sequence[Run]) -> None:
        self._scheme, self._vector_size, self._runs = scheme, vector_size, tag_runs
        self.payload_size = scheme.payload_size + vectors.size_of(tag_runs)
        self._body = slice(0, scheme.payload_size)
        self._tags = slice(scheme.payload_size, self.payload_size)
        self.windows = [*scheme.windows, self._tags]
        self.masks_with_aggregator = scheme.masks_with_aggregator
        self.checks_range_first = scheme.checks_range_first
        self.exact_words_wrap = scheme.exact_words_wrap

    def precompute(self, payload: memoryview, masks: Sequence[Mask], progress: Progress) -> None:
        self._scheme.precompute(payload[self._body], masks, progress)
        payload[self._tags] = self._masked(None, masks)

    def protect(
        self,
        payload: memoryview,
        words: Words,
        masks: Sequence[Mask],
        progress: Progress,
        *,
        precomputed: bool,
    ) -> None:
        self._scheme.protect(payload[self._body], words, masks, progress, precomputed=precomputed)
        if precomputed:
            vectors.add(payload[self._tags], words.sum_tags(), self._runs)
        else:
            payload[self._tags] = self._masked(words.sum_tags(), masks)

    def stream(
        self, words: Words, masks: Sequence[Mask], progress: Progress
    ) -> Iterator[memoryview]:
        yield from self._scheme.stream(words, masks, progress)
        yield self._masked(words.sum_tags(), masks)

    def start_total(self, total: memoryview) -> None:
        self._scheme.start_total(total[self._body])

    def add(self, total: memoryview, part: Buffer, start: int = 0) -> None:
        view, body_size = memoryview(part), self._body.stop - start
        if body := view[:body_size]:
            self._scheme.add(total[self._body], body, start)
        if tags := view[body_size:]:
            vectors.add(total[self._tags], tags, self._runs)

    def open(self, total: memoryview, masks: Sequence[Mask], progress: Progress) -> Opened:
        read_vector = self._scheme.open(total[self._body], masks, progress)
        tags = self._masked(total[self._tags], masks)

        def read(start: int, size: int) -> Buffer:
            if start < self._vector_size:
                return read_vector(start, size)
            return tags[start - self._vector_size :][:size]

        return read

    def _masked(self, tags: Buffer | None, masks: Sequence[Mask]) -> memoryview:
        masked = memoryview(bytearray(vectors.size_of(self._runs)))
        vectors.apply_masks(masked, tags, self._runs, masks, offset=self._tags.start)
        return masked
