"""From a checked update to a node's plain vector, which a scheme then masks.

The vector starts with two check words of zero and the node's weight. The tensors follow, in one
of three encodings:

- Fixed words hold `weight * value`. A value that could make the sum wrap is an error.
- Sized words hold `weight * change` in steps, rounded at random, after each tensor's blurred size.
  A node whose tensor is over its range sends random words, and raises no error: an error, or a
  clipped tensor, would tell the server which node has the largest change. A 16-bit float also
  gets the secret noise of `dither.py`.
- Noisy words hold the change, clipped to a fixed L2 norm, plus this node's part of the noise. No
  value is refused there, since a refusal would depend on the data without any noise.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from .._base.errors import RangeError
from .._codec import wire
from .._native import changes
from .._native.changes import EXACT_WORD_BYTES, Change
from .._native.sizes import MAX_SIZE, SIZE_BYTES, Extent, decode_sizes, draw_sizes
from .._native.vectors import FLOATS, OutOfRange, Source
from .._schemes.vector import HEAD
from . import sizes
from .base import Base
from .encoding import WIDE_BITS, WIDE_FRACTION_BITS, admitted, summands
from .layout import Layout
from .noise import NoisePlan
from .tensors import widened
from .update import Update, not_finite, too_large
from .words import Encoded, Piece, PlainWords, flat

_MEASURED_AT_ONCE = 2**24  # values; bounds the copies of strided tensors


def fixed_words(layout: Layout, update: Update) -> PlainWords:
    pieces: list[tuple[str, Piece]] = [("", _head(update))]
    for name in layout.offsets:
        if name in update.spoiled:
            pieces.append((name, _spoiled(layout, update, name)))
        else:
            pieces.append((name, _source(layout, update, name)))
    return PlainWords(layout, pieces)


def largest_changes(layout: Layout, update: Update, base: Base) -> dict[str, float]:
    """The first pass of a sized round: `max|d|` for each tensor that has a size."""
    parts = _measure(changes.largest, layout, update, base, layout.sized)
    found = {name: max(parts[name]) for name in parts}
    for name, largest in found.items():
        if math.isinf(largest):
            raise not_finite(name)
        limit = MAX_SIZE
        if layout.declared[name].is_exact:
            # Its words may first be made in a second sum, where a refusal would not count as a
            # failure. So they must be known to fit now, with room for a dither.
            limit = 2.0 ** (WIDE_BITS - WIDE_FRACTION_BITS - 3) / (layout.nodes + 1)
        if largest * update.weight_of(layout, name) > limit:
            raise RangeError(
                f"in tensor {name!r}, abs(weight * change) must stay under {limit:.4g}; "
                "scale down the values"
            )
    return found


def blurred_sizes(layout: Layout, update: Update, largest: Mapping[str, float]) -> dict[str, bytes]:
    """A fresh size for each tensor that has one. `largest` is from `largest_changes`."""
    dithered = [name for name in layout.sized if update.is_dithered(layout, name)]
    peaks = _measure(changes.largest, layout, update, Base(None), dithered)
    extents = [
        Extent(
            update.dtype_of(layout, name),
            largest[name],
            max(peaks.get(name, [0.0])),
            update.weight_of(layout, name),
        )
        for name in layout.sized
    ]
    return dict(zip(layout.sized, draw_sizes(extents), strict=True))


def sized_words(
    layout: Layout,
    update: Update,
    base: Base,
    largest: Mapping[str, float],
    own_sizes: Mapping[str, bytes],
) -> PlainWords:
    size_words = b"".join(own_sizes[name] for name in layout.sized)
    pieces: list[tuple[str, Piece]] = [("", _head(update)), ("", Encoded(size_words, SIZE_BYTES))]
    own_scales = dict(zip(own_sizes, decode_sizes(b"".join(own_sizes.values())), strict=True))
    exact = _exact_changes(layout, update, base)
    for name in layout.offsets:
        encoding = layout.encodings[name]
        if name in update.spoiled:
            pieces.append((name, _spoiled(layout, update, name)))
        elif encoding.step is not None:
            # A node that left this tensor out, or clipped it, would let the server single it out.
            random = own_scales[name] > layout.declared[name].range
            weight, dither = update.weight_of(layout, name), 0.0
            if update.is_dithered(layout, name):
                # The size has room for all of it, unless release 0.2 drew that size.
                dither = min(largest[name], sizes.room_in(own_sizes[name], largest[name], weight))
            pieces += _stepped(layout, update, base, name, weight / encoding.step, random, dither)
        elif name in exact:
            pieces.append((name, exact[name]))
        else:
            pieces.append((name, _source(layout, update, name)))
    return PlainWords(layout, pieces)


def noisy_words(
    layout: Layout, plan: NoisePlan, honest: int, update: Update, base: Base
) -> PlainWords:
    """The whole change, scaled down to the plan's norm if it is longer, plus this node's noise."""
    factor = _clipping_factor(layout, plan, update, base)
    pieces: list[tuple[str, Piece]] = [("", _head(update))]
    for name in layout.offsets:
        pieces += _stepped(layout, update, base, name, factor, random=False, dither=0.0)
    return PlainWords(layout, pieces, plan.variance(honest))


def random_words(layout: Layout, name: str, *, may_wrap: bool) -> bytes:
    """Words for a tensor in exact words, which hide the other nodes' sum of that tensor.

    Where a sum may wrap they are uniform, and hide it perfectly. Otherwise they are uniform over
    this node's share of the range, and tell a sum S from zero with a chance of at most
    nodes * |S| / 2^(word bits), with S counted in units of the word.
    """
    run = layout.run(name)
    if may_wrap:
        return secrets.token_bytes(run.size)
    limit = (2 ** (8 * run.word_bytes - 1) - 1) // layout.nodes
    words = (secrets.randbelow(2 * limit + 1) - limit for _ in range(run.count))
    return b"".join(word.to_bytes(run.word_bytes, "little", signed=True) for word in words)


def _clipping_factor(layout: Layout, plan: NoisePlan, update: Update, base: Base) -> float:
    """What turns the change into steps, so that its L2 norm is at most `plan.max_steps`."""
    norms = _measure(changes.norms, layout, update, base, layout.offsets)
    norm = math.hypot(*(part for parts in norms.values() for part in parts))
    # The margin covers the rounding here, and in the product of the factor with each value.
    norm *= 1 + 2.0**-40
    # This must stay one division. Its result is above 2^-1024, where a double still has 50 bits.
    # `max_norm / norm` alone can be so small that it has one bit, and rounds up to nearly double.
    # An infinite norm gives 0, so a change that is not finite counts as no change.
    return plan.max_steps / max(norm, plan.max_norm)


def _spoiled(layout: Layout, update: Update, name: str) -> Encoded:
    return Encoded(update.spoiled[name], layout.run(name).word_bytes, random=True)


def _head(update: Update) -> Encoded:
    words = bytes(HEAD.size - HEAD.word_bytes) + wire.uint(update.weight, HEAD.word_bytes)
    return Encoded(words, HEAD.word_bytes)


def _source(layout: Layout, update: Update, name: str) -> Source:
    encoding = layout.encodings[name]
    return Source(
        update.arrays[name],
        update.dtype_of(layout, name),
        encoding.word_bits // 8,
        encoding.fraction_bits,
        update.weight_of(layout, name),
        summands(encoding, layout.nodes),
        admitted(encoding.clip, encoding.dtype) if encoding.clip else 0.0,
    )


def _stepped(
    layout: Layout,
    update: Update,
    base: Base,
    name: str,
    factor: float,
    random: bool,
    dither: float,
) -> list[tuple[str, Piece]]:
    """A tensor's change times `factor`, and the zeros that pad it to a whole run.

    The padding is random when the words are, or a scheme that packs them would show a carry.
    """
    values, run = update.arrays[name], layout.run(name)
    dtype = update.dtype_of(layout, name)
    change = Change(values, base.get(name), dtype, run.word_bytes, factor, random, dither)
    padding = np.zeros(run.count - values.size, values.dtype)
    return [(name, change), (name, change._replace(values=padding, base=None, dither=0.0))]


def _exact_changes(layout: Layout, update: Update, base: Base) -> dict[str, Encoded]:
    """The changes of small tensors and of normalisation layers' statistics, in wide words."""
    listed = {}
    for name in layout.offsets:
        encoding = layout.encodings[name]
        if encoding.step is None and encoding.dtype in FLOATS and name not in update.spoiled:
            values, start = update.arrays[name].ravel(), base.get(name)
            old = None if start is None else widened(start.ravel(), values)
            listed[name] = Change(values, old, update.dtype_of(layout, name))
    weights = [update.weight_of(layout, name) for name in listed]
    try:
        words = changes.exact_words(list(listed.values()), weights, layout.nodes)
    except OutOfRange as error:
        name = list(listed)[error.index]
        if math.isinf(changes.largest([listed[name]])[0]):
            raise not_finite(name) from None
        source = _source(layout, update, name)._replace(summands=layout.nodes + 1)
        raise too_large(layout, name, source) from None
    return {name: Encoded(each, EXACT_WORD_BYTES) for name, each in zip(listed, words, strict=True)}


def _measure(
    measure: Callable[[list[Change]], list[float]],
    layout: Layout,
    update: Update,
    base: Base,
    names: Iterable[str],
) -> dict[str, list[float]]:
    """For each tensor, the measure of each part of it. Small parts share a call."""
    found: dict[str, list[float]] = {name: [] for name in names}
    batch: list[tuple[str, Change]] = []
    held = 0

    def flush() -> None:
        for (name, _), value in zip(batch, measure([part for _, part in batch]), strict=True):
            found[name].append(value)
        batch.clear()

    for name in found:
        values, start = update.arrays[name], base.get(name)
        for first in range(0, values.size, _MEASURED_AT_ONCE):
            last = min(first + _MEASURED_AT_ONCE, values.size)
            old = None if start is None else widened(flat(start, first, last), values)
            part = Change(flat(values, first, last), old, update.dtype_of(layout, name))
            batch.append((name, part))
            held += last - first
            if held >= _MEASURED_AT_ONCE:
                flush()
                held = 0
    flush()
    return found
