"""What a round needs from a scheme. Keys, dropouts, authentication and decoding are shared."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from .._native.base import Buffer
from .._native.vectors import Mask
from .vector import Words

Progress = Callable[[int, int], object]
"""Called with (done, total) during a long step. An exception from it stops the step."""

Opened = Callable[[int, int], Buffer]
"""Returns `size` bytes from `start` on of the sum of the plain vectors: the head's part, or one
tensor's words. A narrow tensor is read whole, padding included, and never if its sum wrapped."""


def no_progress(done: int, total: int) -> None:
    """The `Progress` of a caller who gave none."""


class Scheme(Protocol):
    """One message's way from a plain vector to a payload, and from a sum of payloads back.

    Every payload starts with the vector's head, under LOM masks. A scheme holds nothing secret:
    all that `precompute` makes lies in the payload.
    """

    @property
    def payload_size(self) -> int: ...

    @property
    def windows(self) -> Sequence[slice]:
        """The parts, in order, in which a payload can be added."""

    @property
    def masks_with_aggregator(self) -> bool:
        """Whether each node adds one more mask, which the aggregator removes."""

    @property
    def checks_range_first(self) -> bool:
        """Whether a value out of range leaves a precomputed payload fit for another try."""

    @property
    def exact_words_wrap(self) -> bool:
        """Whether an exact word whose sum overflows wraps around, and leaves the next one alone."""

    def precompute(self, payload: memoryview, masks: Sequence[Mask], progress: Progress) -> None:
        """Fill a zeroed payload with all that does not depend on the values."""

    def protect(
        self,
        payload: memoryview,
        words: Words,
        masks: Sequence[Mask],
        progress: Progress,
        *,
        precomputed: bool,
    ) -> None:
        """Finish the payload. A failure may spoil it.

        If it was `precomputed`, its masks are in it already, and `masks` is empty.
        """

    def stream(
        self, words: Words, masks: Sequence[Mask], progress: Progress
    ) -> Iterator[memoryview]:
        """Yield a payload in parts. Each is good until the next is asked for."""

    def start_total(self, total: memoryview) -> None:
        """Turn a zeroed buffer of `payload_size` bytes into the sum of no payloads."""

    def add(self, total: memoryview, part: Buffer, start: int = 0) -> None:
        """Add a payload or a sum of some: whole, or the one of `windows` that begins at `start`.

        Only a scheme with a single window may refuse: it raises a `SecaggError`, and leaves
        `total` as it was.
        """

    def open(self, total: memoryview, masks: Sequence[Mask], progress: Progress) -> Opened:
        """Return a reader of the sum. `masks` cancel those left in `total`, which stays as is."""
