"""A percentile of the nodes' absolute changes, from two securely summed histograms.

The first counts values by power of two. The second splits the power that holds the percentile
into 128 equal bins, whose middle is within 1/256 of any value in the bin, relative to that value.
"""

import math

import torch

from .._base.errors import RangeError
from .._torch.tensors import Tensors
from ..training import NodeUpdate
from ._functions import built_in, change, number
from ._round import Round

BINS = 128
SMALLEST_POWER = -64  # Values under 2^-64 count as 0, in the first bin; the last ends at 2^63.


def secure_percentiles(round: Round, percentile: float) -> dict[str, torch.Tensor]:
    """Per float tensor, the least size that `percentile` percent of all changes do not exceed."""
    like = {name: torch.zeros(BINS, dtype=torch.int64) for name in _floats(round.previous)}
    coarse = round.sum(_count_powers, like=like)
    ranks = {name: math.ceil(percentile * int(coarse[name].sum()) / 100) for name in like}
    powers = {name: _bin_of_rank(coarse[name], ranks[name]) for name in like}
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


def _bin_of_rank(counts: torch.Tensor, rank: int) -> torch.Tensor:
    return (counts.cumsum(0) < rank).sum()
