"""LOM: the payload is the plain vector under its masks."""

from collections.abc import Sequence

from .._native import vectors
from .._native.base import Buffer
from .._native.vectors import Mask, Run, Source
from .scheme import Progress


class Lom:
    masks_with_aggregator = False
    checks_range_first = False

    def __init__(self, runs: Sequence[Run]) -> None:
        self.masked_runs = runs
        self.payload_size = vectors.size_of(runs)

    def precompute(self, payload: memoryview, masks: Sequence[Mask], progress: Progress) -> None:
        vectors.apply_masks(payload, None, self.masked_runs, masks)
        progress(1, 1)

    def protect(
        self,
        payload: memoryview,
        sources: Sequence[Source],
        masks: Sequence[Mask],
        progress: Progress,
        *,
        precomputed: bool,
    ) -> None:
        vectors.encode(payload, sources, () if precomputed else masks, accumulate=precomputed)
        progress(1, 1)

    def start_total(self, total: memoryview) -> None:
        """Zeros are the empty sum already."""

    def add(self, total: memoryview, payload: Buffer) -> None:
        vectors.add(total, payload, self.masked_runs)

    def open(self, total: Buffer, unmasked: Buffer, progress: Progress) -> Buffer:
        progress(1, 1)
        return unmasked
