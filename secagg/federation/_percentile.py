"""A percentile of the nodes' absolute changes, from two securely summed histograms.

The first counts values by power of two. The second splits the power that holds the percentile
into 128 equal bins, whose middle is within 1/256 of any value in the bin, relative to that value.
"""

import math
import warnings

import torch

from .._base.checks import quoted
from .._base.errors import RangeError
from .._torch.tensors import Tensors
from ..training import NodeUpdate
from ._functions import built_in, change, number
from ._round import Round

BINS = 128
SMALLEST_POWER = -64  # Values under 2^-64 count as 0, in the first bin; the last ends at 2^63.
_FAR_ABOVE = 5  # powers of two: a change in such a bin is over 16 times the limit


def secure_percentiles(round: Round, percentile: float) -> dict[str, torch.Tensor]:
    """Per float tensor, the least size that `percentile` percent of all changes do not exceed.

    Where most entries of a trainable tensor stay put, as in an embedding, that is 0 or close to it.
    Such a tensor gets a higher limit, so that it can train: see `_rank_among_moved`.
    """
    like = {name: torch.zeros(BINS, dtype=torch.int64) for name in _floats(round.previous)}
    coarse = round.sum(_count_powers, like=like)
    ranks = {name: math.ceil(percentile * int(coarse[name].sum()) / 100) for name in like}
    trainable = [name for name in like if name in round.trainable]
    highest = max((int(_bin_of_rank(coarse[name], ranks[name])) for name in trainable), default=0)
    for name in trainable:
        ranks[name] = max(ranks[name], _rank_among_moved(coarse[name], percentile, highest))
    powers = {name: _bin_of_rank(coarse[name], ranks[name]) for name in like}
    if stalled := [name for name in like if _is_stalled(coarse[name], int(powers[name]))]:
        warnings.warn(
            f"clipping leaves next to nothing of the changes of {quoted(stalled, 3)}. If few "
            "entries move much in a round, as in an embedding, raise Clipped's percentile. "
            "Otherwise a node may have diverged or sent garbage",
            RuntimeWarning,
            stacklevel=2,
        )
    fine = round.sum(_count_fractions, like=like, send=powers)
    found = {}
    for name, power in powers.items():
        fraction = _bin_of_rank(fine[name], ranks[name] - int(coarse[name][: int(power)].sum()))
        middle = math.ldexp(1 + (int(fraction) + 0.5) / BINS, int(power) + SMALLEST_POWER - 1)
        found[name] = torch.tensor(middle if power else 0.0, dtype=torch.float64)
    return found


@built_in("clipped/powers")
def _count_powers(update: NodeUpdate) -> Tensors:
    return {n: _bins(update, n)[0].bincount(minlength=BINS) for n in _floats(update.previous)}


@built_in("clipped/fractions")
def _count_fractions(update: NodeUpdate) -> Tensors:
    counts = {}
    for name in _floats(update.previous):
        power, fraction = _bins(update, name)
        inside = (power == number(update, name)) & (power > 0)
        counts[name] = fraction[inside].bincount(minlength=BINS)
    return counts


def _floats(model: Tensors) -> list[str]:
    return [name for name, each in model.items() if each.is_floating_point()]


def _bins(update: NodeUpdate, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    values = change(update, name).abs()
    if not (values < 2.0 ** (SMALLEST_POWER + BINS - 1)).all():
        raise RangeError(f"{name!r} has diverged to NaN or beyond 2^63; lower the learning rate")
    mantissa, exponent = torch.frexp(values.ravel())  # The mantissa lies in [1/2, 1), or is 0.
    power = torch.where(mantissa > 0, (exponent.long() - SMALLEST_POWER).clamp(min=0), 0)
    return power, ((2 * mantissa - 1) * BINS).long()


def _rank_among_moved(counts: torch.Tensor, percentile: float, highest: int) -> int:
    """The rank of half the percentile of the changes that are not 0, up to the bin `highest`.

    One bad node can supply most of those changes, and would then choose its own limit. It cannot
    choose `highest`, which is where the ordinary percentile of some trainable tensor lies.
    """
    zeros, moved = int(counts[0]), int(counts[1:].sum())
    return min(zeros + math.ceil(percentile * moved / 200), int(counts[: highest + 1].sum()))


def _is_stalled(counts: torch.Tensor, limit: int) -> bool:
    """Whether most of the changes' sum of squares lies far above the bin of the limit."""
    squares = counts * 4.0 ** torch.arange(BINS, dtype=torch.float64)
    squares[0] = 0
    return bool(squares[limit + _FAR_ABOVE :].sum() > squares.sum() / 2)


def _bin_of_rank(counts: torch.Tensor, rank: int) -> torch.Tensor:
    return (counts.cumsum(0) < rank).sum()
