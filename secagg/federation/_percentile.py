"""A percentile of values spread over the nodes, from two securely summed histograms.

The first counts values by power of two. The second splits the power that holds the percentile
into 128 equal bins, whose middle is within 1/256 of any value in the bin, relative to that value.
"""

import math
from collections.abc import Callable, Sequence

import torch

from .._base.errors import RangeError
from ..training._tensors import Tensors
from ._round import NodeUpdate, Round

BINS = 128
SMALLEST_POWER = -64  # Values under 2^-64 count as 0, in the first bin; the last ends at 2^63.


def secure_percentiles(
    round: Round,
    magnitudes: Callable[[NodeUpdate, str], torch.Tensor],
    names: Sequence[str],
    percentile: float,
) -> dict[str, torch.Tensor]:
    """Per name, the least value that `percentile` percent of all nodes' values do not exceed."""
    like = {name: torch.zeros(BINS, dtype=torch.int64) for name in names}

    def count_powers(update: NodeUpdate) -> Tensors:
        powers = {name: _bins(magnitudes(update, name), name)[0] for name in names}
        return {name: each.bincount(minlength=BINS) for name, each in powers.items()}

    def count_fractions(update: NodeUpdate) -> Tensors:
        counts = {}
        for name in names:
            power, fraction = _bins(magnitudes(update, name), name)
            inside = (power == update.received[name]) & (power > 0)
            counts[name] = fraction[inside].bincount(minlength=BINS)
        return counts

    coarse = round.sum(count_powers, tag="powers", like=like)
    ranks = {name: math.ceil(percentile * int(coarse[name].sum()) / 100) for name in names}
    powers = {name: _bin_of_rank(coarse[name], ranks[name]) for name in names}
    fine = round.sum(count_fractions, tag="fractions", like=like, send=powers)
    found = {}
    for name, power in powers.items():
        fraction = _bin_of_rank(fine[name], ranks[name] - int(coarse[name][: int(power)].sum()))
        middle = math.ldexp(1 + (int(fraction) + 0.5) / BINS, int(power) + SMALLEST_POWER - 1)
        found[name] = torch.tensor(middle if power else 0.0, dtype=torch.float64)
    return found


def _bins(values: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    if not (values < 2.0 ** (SMALLEST_POWER + BINS - 1)).all():
        raise RangeError(f"{name!r} has diverged to NaN or beyond 2^63; lower the learning rate")
    mantissa, exponent = torch.frexp(values.ravel())  # The mantissa lies in [1/2, 1), or is 0.
    power = (exponent.long() - SMALLEST_POWER).clamp(min=0) * (mantissa > 0)
    return power, ((2 * mantissa - 1) * BINS).long()


def _bin_of_rank(counts: torch.Tensor, rank: int) -> torch.Tensor:
    return (counts.cumsum(0) < rank).sum()
