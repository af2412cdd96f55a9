"""What a round needs from a scheme. Keys, dropouts, authentication and decoding are shared."""

from collections.abc import Callable, Sequence
from typing import Protocol

from .._native.base import Buffer
from .._native.vectors import Mask, Run, Source

Progress = Callable[[int, int], object]
"""Called with (done, total) during a long step. An exception from it stops the step."""

# Every plain vector and every payload starts with two check words and the weight.
HEAD = Run(word_bytes=16, count=3)
CHECK_WORDS = Run(word_bytes=16, count=2)


def no_progress(done: int, total: int) -> None:
    """The `Progress` of a caller who gave none."""


class Scheme(Protocol):
    """One round's way from a plain vector to a payload, and from a sum of payloads back.

    A scheme holds nothing secret: all that `precompute` makes lies in the payload.
    """

    @property
    def payload_size(self) -> int: ...

    @property
    def masked_runs(self) -> Sequence[Run]:
        """The start of the payload, `HEAD` first, that lies under LOM masks."""

    @property
    def masks_with_aggregator(self) -> bool:
        """Whether each node adds one more mask, which the aggregator removes."""

    @property
    def checks_range_first(self) -> bool:
        """Whether a value out of range leaves a precomputed payload fit for another try."""

    def precompute(self, payload: memoryview, masks: Sequence[Mask], progress: Progress) -> None:
        """Fill a zeroed payload with all that does not depend on the values."""

    def protect(
        self,
        payload: memoryview,
        sources: Sequence[Source],
        masks: Sequence[Mask],
        progress: Progress,
        *,
        precomputed: bool,
    ) -> None:
        """Finish the payload. `sources` start with the head. A failure may spoil it.

        If it was `precomputed`, its masks are in it already, and `masks` is empty.
        """

    def start_total(self, total: memoryview) -> None:
        """Turn a zeroed buffer of `payload_size` bytes into the sum of no payloads."""

    def add(self, total: memoryview, payload: Buffer) -> None:
        """Add a payload, or raise a `SecaggError` and leave `total` as it was."""

    def open(self, total: Buffer, unmasked: Buffer, progress: Progress) -> Buffer:
        """Return the sum of the plain vectors, head included. `total` stays as it is.

        `unmasked` is the `masked_runs` part of `total`, with every mask removed.
        """
