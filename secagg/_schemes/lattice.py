"""Lattice masks: a fresh secret travels under LOM masks, and its pad hides the narrow words.

A node draws a secret s and small errors e, and adds the rounded ring-LWE samples `a*s + e` to its
words. Pads are linear in s, up to the errors and the rounding. So the aggregator, which learns only
the sum of the secrets, can take the sum of the pads off the sum of the uploads. What is left is
the sum of the words, to within `slack` steps.

The LOM masks hide each secret, and ring-LWE makes a pad look uniform without its secret. No secret
serves two messages. docs/concepts/schemes.md has the parameters and the whole argument.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction

from .._native import digits, vectors
from .._native.base import Buffer, allocate, secret_buffer, wipe
from .._native.lattice import COEFFICIENT_BYTES, SECRET, Pad
from .._native.vectors import Mask, Run
from .lom import unmasked
from .scheme import Opened, Progress
from .vector import Vector, Words, runs_within, windows


def slack(nodes: int) -> int:
    """The most steps that pads leave in a sum: ceil((nodes + 1) / 2 + nodes / 2000).

    Each node's pad is rounded, and so is the aggregator's. An error is at most 32, which is under
    a 2000th of a step.
    """
    return math.ceil(Fraction(nodes + 1, 2) + Fraction(nodes, 2000))


class Lattice:
    """The payload is the vector's head and exact words, the secret, and then the coefficients.

    Masks cover all but the coefficients. A vector without narrow words needs no secret.
    """

    # Without it, whoever saw every upload would learn the sum of the secrets, and so of the values.
    masks_with_aggregator = True
    checks_range_first = False
    exact_words_wrap = True

    def __init__(self, vector: Vector, digest: bytes) -> None:
        self._vector, self._digest = vector, digest
        secret = [SECRET] if vector.narrow else []
        count = (vector.size - vector.narrow_start) // COEFFICIENT_BYTES
        self._runs = (*vector.head, *vector.exact, *secret, Run(COEFFICIENT_BYTES, count))
        self.payload_size = vectors.size_of(self._runs)
        self._secret = slice(vector.narrow_start, vector.narrow_start + vectors.size_of(secret))
        # The windows under LOM masks alone, and those under the pad.
        self._masked = [slice(0, vector.head_size), *windows(vector.head_size, vector.narrow_start)]
        self._padded = windows(self._secret.stop, self.payload_size)
        self.windows = list(self._masked)
        if vector.narrow:
            self.windows += [self._secret, *self._padded]

    def precompute(self, payload: memoryview, masks: Sequence[Mask], progress: Progress) -> None:
        vector = self._vector
        with _wiped_on_failure(payload):
            exact = payload[: vector.narrow_start]
            vectors.apply_masks(exact, None, (*vector.head, *vector.exact), masks)
            if not self._padded:
                progress(1, 1)
                return
            with self._new_pad(payload[self._secret], masks) as pad:
                for done, window in enumerate(self._padded, start=1):
                    pad.add(payload[window], None, self._first_coefficient(window))
                    progress(done, len(self._padded))

    def protect(
        self,
        payload: memoryview,
        words: Words,
        masks: Sequence[Mask],
        progress: Progress,
        *,
        precomputed: bool,
    ) -> None:
        if not precomputed:
            with _wiped_on_failure(payload), closing(self._fill(payload, words, masks)) as parts:
                for done, _ in enumerate(parts, start=1):
                    progress(done, len(self.windows))
            return
        words.write(payload[: self._vector.narrow_start], 0, accumulate=True)
        with secret_buffer(_longest(self._padded)) as buffer:
            for window in self._padded:
                part = buffer[: window.stop - window.start]
                self._write_digits(part, words, window)
                self.add(payload, part, window.start)
        progress(1, 1)

    def stream(
        self, words: Words, masks: Sequence[Mask], progress: Progress
    ) -> Iterator[memoryview]:
        with (
            secret_buffer(_longest(self.windows)) as buffer,
            closing(self._fill(buffer, words, masks, reuse=True)) as parts,
        ):
            for done, part in enumerate(parts, start=1):
                yield part
                progress(done, len(self.windows))

    def start_total(self, total: memoryview) -> None:
        """Zeros are the empty sum already."""

    def add(self, total: memoryview, part: Buffer, start: int = 0) -> None:
        size = len(part)
        vectors.add(total[start : start + size], part, runs_within(self._runs, start, size))

    def open(self, total: memoryview, masks: Sequence[Mask], progress: Progress) -> Opened:
        vector, pad = self._vector, None
        if vector.narrow:
            secrets = unmasked(total, self._runs, masks, vector.narrow_start, SECRET.size)
            pad = Pad(secrets, self._digest, None)
        progress(1, 1)

        def read(start: int, size: int) -> Buffer:
            if pad is None or start < vector.narrow_start:
                return unmasked(total, self._runs, masks, start, size)
            window = slice(start + SECRET.size, start + SECRET.size + size)
            words = allocate(size)[1]
            pad.remove(words, total[window], self._first_coefficient(window))
            digits.unfold(words, vector.narrow[0].word_bytes)
            return words

        return read

    def _fill(
        self, buffer: memoryview, words: Words, masks: Sequence[Mask], *, reuse: bool = False
    ) -> Generator[memoryview, None, None]:
        """Make each of `windows` in its place in `buffer`, or with `reuse` at its start."""

        def place(window: slice) -> memoryview:
            return buffer[: window.stop - window.start] if reuse else buffer[window]

        for window in self._masked:
            part = place(window)
            words.write(part, window.start, masks)
            yield part
        if not self._padded:
            return
        secret = place(self._secret)
        with self._new_pad(secret, masks) as pad:
            yield secret
            for window in self._padded:
                part = place(window)
                self._write_digits(part, words, window)
                pad.add(part, part, self._first_coefficient(window))
                yield part

    @contextmanager
    def _new_pad(self, secret: memoryview, masks: Sequence[Mask]) -> Iterator[Pad]:
        """Write a fresh secret under its masks, and lend its pad."""
        with closing(Pad.draw(secret, self._digest)) as pad:
            vectors.apply_masks(secret, secret, [SECRET], masks, offset=self._secret.start)
            yield pad

    def _write_digits(self, out: memoryview, words: Words, window: slice) -> None:
        """Write the narrow words of a window of the payload, packed into 32-bit coefficients."""
        # The plain vector holds no secret, so its words lie that much earlier.
        words.write(out, window.start - SECRET.size)
        digits.fold(out, self._vector.narrow[0].word_bytes)

    def _first_coefficient(self, window: slice) -> int:
        return int(window.start - self._secret.stop) // COEFFICIENT_BYTES


@contextmanager
def _wiped_on_failure(payload: memoryview) -> Iterator[None]:
    """A payload that is cut short may hold a bare secret or bare words."""
    try:
        yield
    except BaseException:
        wipe(payload)
        raise


def _longest(parts: Sequence[slice]) -> int:
    return int(max((part.stop - part.start for part in parts), default=0))
